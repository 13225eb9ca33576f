"""What a device has, where a kernel's choice of tiles depends on it."""

from functools import cache
from typing import Any, NamedTuple

import torch

HOPPER = (9, 0)  # compute capability. All tiles were tuned there
FP8_SINCE = (8, 9)
GLUON_RELEASE = "3.6"  # of Triton. Gluon is experimental, and changes with every release
_TENSOR_MEMORY = 512  # columns, in which Blackwell's tensor cores accumulate


class Card(NamedTuple):
    capability: tuple[int, int]
    shared_memory: int  # bytes for one program
    multiprocessors: int

    def fits(self, compiled: Any) -> bool:
        needs = compiled.metadata
        return bool(needs.shared <= self.shared_memory and (needs.tmem_size or 0) <= _TENSOR_MEMORY)


@cache  # each launch asks, and torch takes microseconds to answer
def card_of(device: torch.device) -> Card | None:
    """None in the interpreter, which takes Hopper's tiles."""
    if device.type != "cuda":
        return None
    has: Any = torch.cuda.get_device_properties(device)
    return Card(
        (has.major, has.minor), has.shared_memory_per_block_optin, has.multi_processor_count
    )


def capability(device: torch.device) -> tuple[int, int]:
    return card.capability if (card := card_of(device)) else (0, 0)


def runs_gluon(device: torch.device) -> bool:
    """Whether Hopper's own kernels run. Otherwise the Triton kernels that every card has do."""
    if capability(device) != HOPPER:
        return False
    import triton  # a CPU's installation has none

    return bool(triton.__version__.startswith(f"{GLUON_RELEASE}."))


def fits_large_tiles(device: torch.device) -> bool:
    """Whether a program gets as much shared memory as on Hopper."""
    return (card := card_of(device)) is None or card.shared_memory >= 227 * 1024


def unpacked_strip(device: torch.device, lines: int, warps: int) -> tuple[int, int]:
    """These for weights that are unpacked in registers: Triton 3.6 limits them on Blackwell."""
    return (64, 4) if capability(device) >= (10, 0) else (lines, warps)


def multiprocessors(device: torch.device) -> int:
    """The interpreter stands for a device with two."""
    return card.multiprocessors if (card := card_of(device)) else 2


def fitted(kernel: Any, grid: tuple[int, ...], device: torch.device) -> Any:
    """`kernel[grid]`, but on other cards than Hopper with only as many `num_stages` as fit.

    A stage is one more copy of the tiles in shared memory, and only the compiler knows their size.
    Triton keeps what it has compiled, so later launches merely look the attempts up.
    """
    if (card := card_of(device)) is None or card.capability == HOPPER:
        return kernel[grid]

    def launch(*arguments: Any, num_stages: int, **options: Any) -> None:
        while num_stages > 1 and not card.fits(
            kernel.warmup(*arguments, grid=grid, num_stages=num_stages, **options)
        ):
            num_stages -= 1
        kernel[grid](*arguments, num_stages=num_stages, **options)

    return launch
