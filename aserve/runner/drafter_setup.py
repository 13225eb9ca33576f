"""Load a drafter's weights, and estimate what its drafts cost."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from aserve.core.capacity import DrafterSpec
from aserve.core.drafter_source import DrafterSource
from aserve.kernels.suite import Kernels
from aserve.layers.checkpoint import Checkpoint
from aserve.layers.loader import Loader
from aserve.models.drafters.base import Drafter, DraftVocabulary
from aserve.models.sharded import ShardedModel


class _Costs(NamedTuple):
    """Times are given as the number of weights that could be read instead."""

    linear: float  # beside reading its weights, with the small kernels around it
    verifying: float  # what each linear adds where a step has drafts, and so fewer fused kernels
    drafting: float  # a pass's inputs and its sampling
    token: float  # the share of a small step that each further token adds


_COSTS = {"cuda": _Costs(4.3e6, 1.7e6, 15e6, 0.007), "cpu": _Costs(0.5e6, 0, 0, 0.12)}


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
    """Costs follow from the weights that a token reads, and from the kernels that it launches."""
    if (work := sharded.draft_work) is None:
        return None
    costs = _COSTS[device.type]
    step = work.target.weights + costs.linear * work.target.linears
    return DrafterSpec(
        block=work.block,
        pass_cost=(work.drafter.weights + costs.linear * work.drafter.linears + costs.drafting)
        / step,
        token_cost=costs.token + work.target.routed / step,
        verify_cost=costs.verifying * work.target.linears / step,
    )
