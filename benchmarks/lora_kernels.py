"""Microseconds of LoRA's shrink and expansion in a CUDA graph, for the linears of an 8B model.

python -m benchmarks.lora_kernels [RANKS,DEPTH,SPLITS,STAGES,COLUMNS,WARPS]...

Each argument is a `Tiling` to try beside the present ones. There are eight adapters of rank 16.
"""

import sys

import numpy as np
import torch
from triton.testing import do_bench_cudagraph

from aserve.kernels.activation.reference import SWIGLU
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.lora import triton as kernels
from aserve.kernels.lora.reference import LoraStacks, LoraWork
from aserve.kernels.lora.work_lists import list_tiles, tile_height

LINEARS = {
    "qkv": (4096, (4096, 5120, 6144), None),
    "o": (4096, (4096,), None),
    "gate_up": (4096, (14336, 28672), SWIGLU),
    "down": (14336, (4096,), None),
}
LAYERS = 8  # each with weights of its own, which together do not stay in the L2 cache


def small(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16) / 100


def microseconds(tokens, inputs, ends, activation):
    lists = list_tiles(np.arange(tokens) * 8 // tokens, height := tile_height(tokens), 8)
    work = LoraWork(*(torch.from_numpy(each).int().cuda() for each in lists), height)
    x, out = GemmInput(small(tokens, inputs)), small(tokens, ends[-1])
    layers = [
        LoraStacks(small(8, len(ends), 16, inputs), small(8, ends[-1], 16), ends)
        for _ in range(LAYERS)
    ]
    shrunk = kernels.lora_shrink(x, layers[0], work)
    runs = (
        lambda: [kernels.lora_shrink(x, each, work) for each in layers],
        lambda: [kernels.lora_expand(out, shrunk, each, work, activation) for each in layers],
    )
    return [1e3 * do_bench_cudagraph(run, rep=5) / LAYERS for run in runs]


if __name__ == "__main__":
    tried = [kernels.Tiling(*map(int, each.split(","))) for each in sys.argv[1:]]
    for tokens in 64, 1536:
        for tiling in kernels.TILINGS[tile_height(tokens)], *tried:
            kernels.TILINGS[tile_height(tokens)] = tiling
            times = {name: microseconds(tokens, *sizes) for name, sizes in LINEARS.items()}
            each = ", ".join(f"{name} {a:.1f} + {b:.1f}" for name, (a, b) in times.items())
            print(
                f"{tokens} tokens, {tuple(tiling)}: {each}; a layer {np.sum([*times.values()]):.0f}"
            )
