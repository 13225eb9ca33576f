"""Replace a model's weights where they lie, so that its CUDA graphs stay valid.

The new checkpoint goes through the ordinary loader, into a second tree of modules. So it is
sharded, fused, quantized and repacked as at start-up. Each layer is copied into its twin and freed.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from aserve.core.errors import StartupError
from aserve.core.messages import Load
from aserve.layers.checkpoint import Checkpoint
from aserve.layers.linear import Linear
from aserve.layers.loader import Loader
from aserve.layers.module import Module
from aserve.layers.parallel_checkpoint import ParallelCheckpoint
from aserve.models.sharded import ShardedModel
from aserve.moe.stacks import ExpertStacks


def load_again(
    load: Load,
    serving: ShardedModel,
    loader: Loader,
    folder: Path,
    store: Callable[[Tensor, Tensor], object] | None,
    on_layer: Callable[[], None],
) -> None:
    """`store` gets each serving tensor and its new values. Without it, only the fit is checked."""
    model = ShardedModel(load.config, load.options, serving.placement.rank).model
    device, dtype = loader.checkpoint.device, loader.checkpoint.dtype
    checkpoint = ParallelCheckpoint(folder, device, dtype, model.declared_name)
    if store is None:
        _refuse_added_tensors(serving, loader.checkpoint, checkpoint)
        checkpoint.unread = {weight.name for weight in model.weights() if weight.quantizable}

    def transfer(new: Module, old: Module) -> None:
        given: dict[int, Tensor] = {}
        for name, source, target in _twins(new, old, "the model", set()):
            if given.setdefault(id(target), source) is not source:
                raise _misfit(name, "is tied to another tensor in the served model alone")
            if store is not None:
                store(target, source)

    def take_layer(done: int) -> None:
        transfer(layer := model.layers[done - 1], serving.model.layers[done - 1])
        for bulky in [*layer.find(Linear), *layer.find(ExpertStacks)]:
            vars(bulky).clear()
        on_layer()

    try:
        with torch.no_grad():
            fresh = replace(loader, checkpoint=checkpoint, bytes_by_format=Counter())
            model.load_stage(fresh, take_layer)
            transfer(model, serving.model)
    finally:
        checkpoint.close_files()


def _refuse_added_tensors(serving: ShardedModel, served: Checkpoint, new: Checkpoint) -> None:
    """Ignoring a layer's new bias would change replies. A trainer's value head does no harm."""
    if added := {name for name in new if ".layers." in name and name not in served}:
        for name in sorted(added.intersection(serving.unused_tensors(new))):
            raise StartupError(f"The new weights have {name}, which the served model lacks.")


def _twins(
    new: Any, old: Any, name: str, seen: set[tuple[int, int]]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The tensors at equal places of two trees. What a graph has baked in must be equal in both."""
    if new is old or (id(new), id(old)) in seen:
        return
    seen.add((id(new), id(old)))
    pairs: list[tuple[Any, Any]] = []
    if isinstance(new, Tensor) or isinstance(old, Tensor):
        if _form(new) != _form(old):
            raise _misfit(name, f"is {_form(new)} there, and {_form(old)} in the served model")
        yield name, new, old
    elif isinstance(new, Module):
        if vars(new) and isinstance(new, Linear | ExpertStacks):
            name = next(new.weights()).stem
        own = vars(new).items()  # the serving twin has more, such as its cache
        pairs = [(value, vars(old).get(key)) for key, value in own if value is not None]
    elif isinstance(new, dict) and isinstance(old, dict):
        pairs = [(value, old.get(key)) for key, value in new.items()]
    elif isinstance(new, list | tuple) and isinstance(old, list | tuple):
        pairs = [*zip(new, old, strict=False)]
    for value, served in pairs:
        baked = int | float | str if hasattr(new, "_fields") else float
        if isinstance(value, baked) and value != served:
            raise _misfit(name, f"has {value} there, and {served} in the served model")
        yield from _twins(value, served, name, seen)


def _form(tensor: object) -> str:
    return f"{tensor.dtype} {[*tensor.shape]}" if isinstance(tensor, Tensor) else "absent"


def _misfit(name: str, how: str) -> StartupError:
    return StartupError(f"The new weights are stored in another way: a part of {name} {how}.")
