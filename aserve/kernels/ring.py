"""The barriers of a ring of shared-memory stages, for warp-specialized kernels in Gluon.

One partition of the warps fills the stages and the others read them. Each side numbers the blocks
that pass through the ring from 0, and a block's number gives its stage and its barriers' phase.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


def swizzled(tensor: Tensor, block: list[int]) -> TensorDescriptor:
    """For TMA loads of such blocks into stages that tensor cores can read."""
    size = tensor.element_size()
    layout = gl.NVMMASharedLayout(min(block[-1] * size, 128), 8 * size, len(block))
    return TensorDescriptor.from_tensor(tensor, block, layout)


@gluon.jit
def make_ring(
    STAGES: gl.constexpr,
    READERS: gl.constexpr,
    COPIERS: gl.constexpr = 0,
    LOADERS: gl.constexpr = 1,
):
    """READERS and LOADERS count partitions, and COPIERS the threads that fill with `cp.async`."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), LOADERS + COPIERS)
        mbarrier.init(free.index(stage), READERS)
    return full, free


@gluon.jit
def claim_stage(ring, number, BYTES: gl.constexpr):
    """Wait until the block's stage is free. Returns it, and the barrier for TMA loads of BYTES."""
    full, free = ring
    stage = number % full.shape[0]
    # A new barrier counts as having completed an odd phase, so the first lap does not wait.
    mbarrier.wait(free.index(stage), (number // full.shape[0] + 1) & 1)
    mbarrier.expect(full.index(stage), BYTES)
    return stage, full.index(stage)


@gluon.jit
def await_stage(ring, number):
    """Wait until the block has arrived, and return its stage."""
    full, _ = ring
    stage = number % full.shape[0]
    mbarrier.wait(full.index(stage), (number // full.shape[0]) & 1)
    return stage


@gluon.jit
def release_stage(ring, number, applies=True):
    """One thread arrives for its partition, after a barrier that the compiler puts before it."""
    _, free = ring
    mbarrier.arrive(free.index(number % free.shape[0]), pred=applies)
