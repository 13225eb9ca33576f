"""Choose the experts' kernels and their dispatch, and say why faster ones were passed over."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from aserve.comm.all_reduce import ActivationSpec
from aserve.comm.expert_group import ExpertGroup, ExpertParallelGroup
from aserve.core.errors import StartupError
from aserve.core.messages import Load
from aserve.core.quantization import FP8_BLOCK
from aserve.kernels.activation.reference import SWIGLU
from aserve.kernels.suite import Kernels
from aserve.moe.block import MoEBlock
from aserve.moe.dispatch import Dispatch, FixedAllToAll, MegaDispatch, VariableAllToAll

if TYPE_CHECKING:
    from aserve.kernels.deep_gemm.mega import Mega

_HOPPER, _BLACKWELL = 9, 10  # compute capabilities
_MEGA_HIDDEN, _MEGA_INNER, _MEGA_MOST_INNER = 1024, 512, 4096  # its kernel's limits


def choose_backend(
    load: Load,
    block: MoEBlock | None,
    kernels: Kernels,
    group: ExpertGroup,
    largest: ActivationSpec,
    fp8_fits: Callable[[], bool],
) -> tuple[Kernels, str]:
    """The kernels with that back end in them, and its description. Every rank must call this.

    `block` is any of the model's MoE blocks, which all have the same sizes. `fp8_fits` says whether
    this rank has the memory to hold its experts in FP8.
    """
    asked, triton = load.options.moe_backend, kernels
    if largest.device.type != "cuda":
        _refuse(asked, "it needs a GPU", ("triton", "deep_gemm", "mega"))
        return kernels, "torch"
    if asked == "triton":
        return kernels, "triton"
    from aserve.kernels.deep_gemm import backend as deep

    library = _deep_obstacle(load, block, largest) or deep.import_deep_gemm()
    if obstacle := group.first_objection(library if isinstance(library, str) else None, "DeepGEMM"):
        _refuse(asked, obstacle, ("deep_gemm", "mega"))
        return kernels, f"triton ({obstacle})"
    hopper, packed = _generation(largest) == _HOPPER, _has_packed_experts(load)
    description = "triton"
    if hopper:
        gemms: Any = deep.DeepGemmKernels(library)
        compiled = load.options.compile
        multiply = torch.compiler.disable(gemms.multiply) if compiled else gemms.multiply
        kernels = replace(
            kernels,
            multiply=multiply,
            mix_experts=gemms.mix_experts,
            choose_entries=gemms.choose_entries,
            needs_tile_scales=True,
        )
        description = "deep_gemm, with triton for small steps" + " and MXFP4 experts" * packed
    else:
        _refuse(asked, "on Blackwell, aserve uses only DeepGEMM's Mega MoE", ("deep_gemm",))
    if asked == "deep_gemm":
        return kernels, description
    obstacle = _mega_obstacle(load, block, library) or group.memory_obstacle()
    if asked == "auto" and load.options.ep == 1:
        obstacle = "without ep it speeds up batches, but slows a single stream"
    if not obstacle and hopper and packed:
        crowded = None if fp8_fits() else "in FP8, the experts would leave too little memory"
        obstacle = group.first_objection(crowded, "sizing its experts")
    if not obstacle:
        assert block is not None
        mega = _open_mega(library, triton, block, group, largest, packed=packed)
        if not isinstance(mega, str):
            kernels = replace(kernels, mix_experts=mega.mix_experts, arrange_mega=mega.arrange)
            return kernels, "mega" + ", with MXFP4 experts widened to FP8" * (hopper and packed)
        obstacle = mega
    _refuse(asked, obstacle, ("mega",))
    return kernels, f"{description} (not mega: {obstacle})"


def choose_dispatch(
    load: Load,
    block: MoEBlock,
    kernels: Kernels,
    group: ExpertParallelGroup,
    largest: ActivationSpec,
) -> Dispatch:
    """`kernels` are those of `choose_backend`. Every rank must call this."""
    options, share = load.options, block.share
    if largest.device.type != "cuda":
        return VariableAllToAll(group, share)
    if kernels.arrange_mega is not None:
        return MegaDispatch(group, share)
    peer: Dispatch | str
    if options.dp == 1:
        peer = "only data-parallel groups dispatch through peer memory"
    elif options.allreduce == "nccl":
        peer = "allreduce=nccl turns peer memory off"
    else:
        from aserve.moe.peer_dispatch import open_peer_dispatch

        rows = share.slice_length(largest.tokens)
        form = torch.empty(rows, block.hidden, dtype=largest.dtype, device="meta")
        peer = open_peer_dispatch(group, share, block.routing, form, options.stall_timeout / 2)
    if isinstance(peer, Dispatch):
        return peer
    fixed = FixedAllToAll(group, share)
    fixed.description += f" ({peer})"
    return fixed


def _open_mega(
    library: Any,
    triton: Kernels,
    block: MoEBlock,
    group: ExpertGroup,
    largest: ActivationSpec,
    *,
    packed: bool,
) -> "Mega | str":
    """Or why it cannot be used."""
    from aserve.kernels.deep_gemm.mega import BlackwellMega, HopperMega, MegaSizes
    from aserve.moe.mega_check import open_checked

    routing, share, shared = block.routing, block.share, block.fused_shared
    sizes = MegaSizes(
        len(share.spread), routing.count + shared, share.slice_length(largest.tokens),
        routing.per_token + shared, largest.width, block.inner,
    )  # fmt: skip
    kind = HopperMega if _generation(largest) == _HOPPER else BlackwellMega
    open_mega = partial(
        kind, library, lambda size: group.shared((size,), torch.int8), share.ep_rank, sizes
    )
    if packed or block.activation != SWIGLU:  # no test has run these on a GPU
        return open_checked(open_mega, triton, block, group, largest.dtype)
    return open_mega()


def _generation(largest: ActivationSpec) -> int:
    return torch.cuda.get_device_capability(largest.device)[0]


def _has_packed_experts(load: Load) -> bool:
    return (stored := load.config.quantization) is not None and stored.experts == "mxfp4"


def _deep_obstacle(load: Load, block: MoEBlock | None, largest: ActivationSpec) -> str | None:
    from aserve.kernels.deep_gemm.backend import is_swiglu

    config, options = load.config, load.options
    if (stored := config.quantization) is not None:
        if "block fp8" not in stored.formats or not stored.fp8_inputs:
            return f"DeepGEMM takes block FP8 with FP8 activations, and this is {stored.name}"
    elif options.quantization is None or block is None:
        return "DeepGEMM takes a block FP8 checkpoint, or experts with quantization=fp8"
    if block is not None:
        if not is_swiglu(block.activation):
            return f"DeepGEMM's experts are swiglu, and these are {block.activation.kind}"
        # Experts that are quantized at load are sharded first, with no regard for FP8 blocks.
        grain = FP8_BLOCK * (1 if stored else options.tp // block.share.senders)
        if block.hidden % FP8_BLOCK or block.inner % grain:
            return f"a rank's experts are not whole blocks of {FP8_BLOCK}, as DeepGEMM's are"
    if largest.dtype != torch.bfloat16:
        return "DeepGEMM computes in bfloat16 only"
    generations = (_HOPPER, _BLACKWELL) if _has_packed_experts(load) else (_HOPPER,)
    if _generation(largest) not in generations:
        return "aserve uses DeepGEMM on Hopper GPUs only, and for MXFP4 experts on Blackwell"
    return None


def _mega_obstacle(load: Load, block: MoEBlock | None, library: Any) -> str | None:
    options = load.options
    if block is None:
        return "the model has no experts"
    if not hasattr(library, "fp8_mega_moe"):
        return "this build of DeepGEMM lacks the Mega MoE that sgl-deep-gemm has"
    if options.ep < options.tp or block.routing.count % options.ep:
        return f"ep must be at least tp, and divide the {block.routing.count} experts"
    inner = block.inner
    if block.hidden % _MEGA_HIDDEN or inner % _MEGA_INNER or inner > _MEGA_MOST_INNER:
        return (
            f"the hidden size must be a multiple of {_MEGA_HIDDEN}, and an expert's a multiple of "
            f"{_MEGA_INNER} up to {_MEGA_MOST_INNER}"
        )
    return None


def _refuse(asked: str, obstacle: str, affected: tuple[str, ...]) -> None:
    if asked in affected:
        raise StartupError(f"moe_backend={asked} cannot run: {obstacle}. Use auto.")
