"""Build transformers' model with no weights, and load all of it but its language model."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, NemotronH_Omni_Reasoning_V3
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Chunk, WeightConverter, rename_source_key

from aserve.core.checkpoint import read_settings
from aserve.core.errors import StartupError
from aserve.core.images import ImageSupport
from aserve.core.sharding import Shard
from aserve.layers.checkpoint import Checkpoint
from aserve.layers.loader import Loader
from aserve.layers.module import Weight
from aserve.vision.config import OMNI, read_config
from aserve.vision.tower import Tower
from aserve.vision.towers import TOWERS
from aserve.vision.whole_tower import WholeTower

_NOT_FOR_IMAGES = re.compile("audio|video")
_FROM_THE_CONFIG = r"summary_idxs$", r"layer_scale\d\.lambda1$"  # RADIO's checkpoints omit them
_INT4_ENDINGS = "qweight", "weight_packed"
_REMEDY = """limit_mm_per_prompt='{"image": 0}' serves the model for text alone."""


def build_tower(folder: Path, weights: Path, support: ImageSupport, loader: Loader) -> Tower:
    """`weights` is another folder than the model's after an update."""
    device, dtype = loader.checkpoint.device, loader.checkpoint.dtype
    model = define_model(folder, dtype)
    tensors = read_tower(model, weights, loader, device)
    wanted = tower_tensors(model)
    buffers = {name: each for name, each in model.named_buffers() if _in_tower(model, name)}
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    for name, blank in (buffers | wanted).items():
        if (tensor := tensors.get(name)) is None:
            tensor = torch.zeros_like(blank, device=device)
        tensor._is_hf_initialized = name in tensors  # type: ignore[attr-defined]
        owner, _, own = name.rpartition(".")
        module = model.get_submodule(owner)
        (module._parameters if own in module._parameters else module._buffers)[own] = tensor
    model.initialize_weights()  # of those that follow from the config
    return TOWERS.get(support.model_type, WholeTower)(model, support, device)


def define_model(folder: Path, dtype: torch.dtype) -> Any:
    config = read_config(read_settings(folder / "config.json"))
    omni = config.model_type == OMNI
    build = (
        NemotronH_Omni_Reasoning_V3._from_config
        if omni
        else AutoModelForImageTextToText.from_config
    )
    with torch.device("meta"):
        model = build(config, dtype=dtype).eval()
    model.config.dtype = dtype
    return model


def tower_tensors(model: Any) -> dict[str, Tensor]:
    return {name: each for name, each in model.state_dict().items() if _in_tower(model, name)}


def read_tower(model: Any, folder: Path, loader: Loader, device: torch.device) -> dict[str, Tensor]:
    """By transformers' names. Quantized weights are widened."""
    wanted, tensors = tower_tensors(model), dict[str, Tensor]()
    checkpoint = Checkpoint(folder, device, loader.checkpoint.dtype, towers=True)
    loader, sources = replace(loader, checkpoint=checkpoint), _sources(model, checkpoint)
    try:
        for stored, names in sources.items():
            if (first := wanted.get(names[0])) is None:
                continue
            shape = (len(names) * len(first), *first.shape[1:]) if first.ndim else ()
            if first.ndim == 2 and stored.endswith(".weight"):
                whole = loader.read_dequantized(Weight(stored, Shard(shape)))
            elif first.ndim:
                whole = checkpoint.read_as(stored, Shard(shape), first.dtype)
            else:
                whole = checkpoint.peek(stored).to(device, first.dtype)
            parts = whole.data.chunk(len(names)) if names[1:] else [whole.data]
            tensors.update(zip(names, parts, strict=True))
    finally:
        checkpoint.close_files()
    for name in sorted(wanted.keys() - tensors.keys()):
        if not any(re.search(each, name) for each in _FROM_THE_CONFIG):
            cause = f"lacks the tensor {name}"
            packed = {name.removesuffix("weight") + ending for ending in _INT4_ENDINGS}
            if any(packed.intersection(names) for names in sources.values()):
                cause = f"has {name} in INT4, which aserve does not read in a vision tower"
            raise StartupError(f"The checkpoint in {folder} {cause}. {_REMEDY}")
    return tensors


def _sources(model: Any, checkpoint: Checkpoint) -> dict[str, list[str]]:
    """For each stored tensor, the ones that transformers makes of it by renaming or cutting."""
    transforms, expected = get_model_conversion_mapping(model), model.state_dict()
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings: Any = [each for each in transforms if each not in converters]
    sources = {}
    for stored in checkpoint:
        if ".experts." in stored:  # a language model may have a hundred thousand
            continue
        prefix = model.base_model_prefix
        name, pattern = rename_source_key(stored, renamings, converters, prefix, expected)
        converter = next((each for each in converters if pattern in each.source_patterns), None)
        if converter is None:
            sources[stored] = [name]
        elif [(type(op), getattr(op, "dim", None)) for op in converter.operations] == [(Chunk, 0)]:
            targets = converter.target_patterns
            sources[stored] = [name.replace(targets[0], each) for each in targets]
    return sources


def _in_tower(model: Any, name: str) -> bool:
    owner, language = model, (model.get_decoder(), model.get_output_embeddings())
    for step in name.split(".")[:-1]:
        if (owner := getattr(owner, step)) in language or step == "language_model":
            return False
    return not _NOT_FOR_IMAGES.search(name)
