"""Load a drafter's weights, and estimate what its drafts cost."""

from dataclasses import replace
from pathlib import Path

import torch

from aserve.core.capacity import DrafterSpec
from aserve.core.drafter_source import DrafterSource
from aserve.kernels.suite import Kernels
from aserve.layers.checkpoint import Checkpoint
from aserve.layers.loader import Loader
from aserve.models.drafters.base import Drafter, DraftVocabulary
from aserve.models.sharded import ShardedModel

# What a linear takes beside reading its weights, as a number of weights.
_LAUNCH_WEIGHTS = {"cuda": 7e6, "cpu": 0.5e6}
# What each further token adds to a small step, as a share of it.
_TOKEN_COST = {"cuda": 0.007, "cpu": 0.12}


def load_drafter(drafter: Drafter, source: DrafterSource, target: Loader, kernels: Kernels) -> None:
    """`kernels` are those without the back end that was chosen for the target's experts."""
    loader = replace(target, kernels=kernels)
    if source.folder is not None:
        device, dtype = target.checkpoint.device, target.checkpoint.dtype
        checkpoint = Checkpoint(
            Path(source.folder), device, dtype, drafter.declared_name, pickled=True
        )
        loader = replace(loader, checkpoint=checkpoint, declared=source.config.quantization)
    for vocabulary in drafter.find(DraftVocabulary):
        vocabulary.borrow(target)
    try:
        drafter.load(loader)
    finally:
        loader.checkpoint.close_files()
        target.checkpoint.close_files()


def describe_drafter(sharded: ShardedModel, device: torch.device) -> DrafterSpec | None:
    """Costs follow from the weights that a token reads, since small steps wait for memory."""
    if (work := sharded.draft_work) is None:
        return None
    launch = _LAUNCH_WEIGHTS[device.type]
    step = work.target.weights + launch * work.target.linears
    return DrafterSpec(
        block=work.block,
        pass_cost=(work.drafter.weights + launch * work.drafter.linears) / step,
        token_cost=_TOKEN_COST[device.type] + work.target.routed / step,
    )
