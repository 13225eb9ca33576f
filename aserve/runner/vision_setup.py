"""Load a rank's vision tower, and account for it."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from aserve.core.capacity import Capacity
from aserve.core.errors import StartupError
from aserve.core.image_options import read_image_limit
from aserve.core.messages import Load
from aserve.core.model_config import ModelConfig
from aserve.core.options import Options
from aserve.layers.loader import Loader
from aserve.models.sharded import ShardedModel
from aserve.vision.tower import Tower


def load_tower(load: Load, sharded: ShardedModel, loader: Loader) -> Tower | None:
    """Every rank of the first stage holds all of it, and encodes every image."""
    if load.images is None or not sharded.placement.embeds:
        return None
    if len(sharded.layers) <= (added := load.images.added_layers):
        raise StartupError(f"Images need more than {added} layers on the first stage. Lower pp.")
    from aserve.vision.loading import build_tower  # transformers takes seconds to import

    return build_tower(Path(load.folder), Path(load.weights or load.folder), load.images, loader)


def load_tower_again(
    tower: Tower | None,
    loader: Loader,
    folder: Path,
    store: Callable[[Tensor, Tensor], object] | None,
) -> None:
    """As `load_again` does for the language model. The new weights pass through host memory."""
    if tower is not None:
        from aserve.vision.loading import read_tower, tower_tensors

        serving = tower_tensors(tower.model)
        for name, values in read_tower(tower.model, folder, loader, torch.device("cpu")).items():
            if store is not None:
                store(serving[name], values)


def tower_size(config: ModelConfig, options: Options) -> int:
    """How many weights the first stage's ranks each hold for images, by config.json alone."""
    if not config.has_vision or not read_image_limit(options.limit_mm_per_prompt):
        return 0
    from aserve.vision.loading import define_model, tower_tensors

    try:
        model = define_model(Path(config.path).parent, torch.float32)
    except StartupError:  # it is served for text alone
        return 0
    return sum(each.numel() for each in tower_tensors(model).values())


def embedding_bytes(capacity: Capacity, sharded: ShardedModel, tower: Tower | None) -> int:
    """Of the embeddings that are kept. A step may add an image before it evicts any."""
    if tower is None or capacity.encoder is None:
        return 0
    tokens = capacity.encoder.cache_tokens + tower.support.largest.tokens
    width = sharded.model.hidden_size * (1 + tower.support.added_layers)
    return int(tokens * width * tower.dtype.itemsize)
