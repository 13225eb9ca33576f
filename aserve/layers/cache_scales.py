"""The scales that a checkpoint was calibrated with for an FP8 cache."""

import torch
from torch import Tensor

from aserve.core.errors import StartupError
from aserve.layers.checkpoint import Checkpoint

# Under an attention block's name: by compressed-tensors, by ModelOpt, and two older ways.
_NAMES = "{x}_scale", "{x}_proj.{x}_scale", "{x}_proj.output_scale", "kv_scale"


def read_cache_scales(checkpoint: Checkpoint, block: str) -> Tensor | None:
    """What keys and values are divided by as they are cached, if the checkpoint says.

    Of scales by head it takes the largest, at which no head saturates.
    """
    scales: list[float | None] = []
    for x in "kv":
        names = (f"{block}.{name.format(x=x)}" for name in _NAMES)
        if name := next((name for name in names if name in checkpoint), None):
            stored = checkpoint.peek(name)
            if not (stored.numel() and stored.isfinite().all() and stored.min() > 0):
                raise StartupError(
                    f"The cache scale {name} is not a positive number. Calibrate the checkpoint "
                    "again, or use kv_cache_dtype=auto."
                )
            scales.append(float(stored.max()))
        else:
            scales.append(None)
    if scales == [None, None]:
        return None
    return torch.tensor([each or 1.0 for each in scales], device=checkpoint.device)
