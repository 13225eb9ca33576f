"""What the runner needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

from aserve.core.placement import Placement
from aserve.core.safetensors_files import in_draft_layers
from aserve.kernels.batch import Batch, Overlay
from aserve.layers.loader import Loader
from aserve.layers.module import Module
from aserve.layers.partition import Partition

Carry = dict[str, Tensor]  # what passes from layer to layer between stages, each [tokens, width]


class Model(Module, ABC):
    """A family builds its whole model, and `keep_stage` then drops what other stages hold."""

    Config: ClassVar[type]  # the struct that config.json is read into
    hidden_size: int
    carry: dict[str, int]  # the width of each tensor of a `Carry`. The head reads "hidden"
    layers: list[Any]  # the modules that pipeline stages divide
    _head: Module | None  # on the last stage
    last_together = 1  # how many of the last layers share a cache, and so must share a stage

    @abstractmethod
    def __init__(self, config: Any, partition: Partition) -> None: ...

    def head_cost(self) -> float:
        """The LM head's weights, in units of an average layer's."""
        assert self._head is not None
        layers = sum(layer.active_parameters() for layer in self.layers)
        return float(self._head.active_parameters() * len(self.layers) / layers)

    @property
    def path(self) -> dict[str, str]:
        """What the status should say of how this stage runs."""
        return {}

    def declared_name(self, stored: str) -> str:
        """The name that the modules give to a stored tensor, for makers that use several."""
        return stored

    @property
    def built_in_drafter(self) -> Literal["mtp", "dspark"] | None:
        """The kind of the draft layers that the config describes."""
        return None

    def is_draft_tensor(self, tensor: str) -> bool:
        return in_draft_layers(tensor)

    def ignores(self, tensor: str) -> bool:
        """Whether the family's checkpoints hold this tensor although nothing reads it."""
        return False

    @abstractmethod
    def keep_stage(self, placement: Placement, layers: range) -> None: ...

    @abstractmethod
    def load_stage(self, loader: Loader, on_layer: Callable[[int], None]) -> None:
        """Read the weights, and tell `on_layer` how many layers are done."""

    def compile(self) -> None:
        for module in self.find(Module):
            if hasattr(module, "uncompiled"):
                module.uncompiled = torch.compiler.disable(module.uncompiled)
        self._compile_layers()

    @abstractmethod
    def _compile_layers(self) -> None: ...

    @abstractmethod
    def embed(self, ids: Tensor) -> Carry:
        """On the first stage."""

    def embed_with_images(self, ids: Tensor, overlay: Overlay) -> Carry:
        return {"hidden": overlay.over(self.embed(ids)["hidden"])}

    @abstractmethod
    def forward(self, carry: Carry, batch: Batch, out: Carry) -> None:
        """Run this stage's layers into `out`, which may be `carry` itself."""

    @abstractmethod
    def logits(self, hidden: Tensor) -> Tensor:
        """On the last stage."""
