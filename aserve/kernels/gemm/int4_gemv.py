"""GEMV with INT4 or NVFP4 weights, for one token. Like `gemv`, it loads weights before it waits.

Memory delivers some 25 weights a clock to each multiprocessor, so even one float instruction to
unpack a weight and one to multiply it would hold it up. Instead a thread rounds its 32 inputs to
16-bit integers, which errs far less than the output's own rounding, and multiplies them by masked
bytes with `dp2a`. The step and the zero point, which those inputs share, are applied to the sum.
Twice an FP4 value is an integer too, which a byte permutation looks up.
"""

import triton
import triton.language as tl
from torch import Tensor

from aserve.kernels.activation.reference import Activation
from aserve.kernels.activation.triton import activated
from aserve.kernels.constants import INTERPRETED
from aserve.kernels.dependent_launch import await_previous, dependent_launch
from aserve.kernels.gemm.reference import Matrix
from aserve.kernels.gemm.unpack import Codes

LINES, WARPS = 8, 8  # of a program. Gates and ups count alike, and a warp takes 1,024 inputs
_LARGEST = tl.constexpr(32767.0)


@triton.jit
def _dot4(lows, highs, codes, total):
    """Add four bytes times four 16-bit integers, of which two words hold two each."""
    if INTERPRETED:
        total += (lows << 16 >> 16) * (codes & 255) + (lows >> 16) * (codes >> 8 & 255)
        total += (highs << 16 >> 16) * (codes >> 16 & 255) + (highs >> 16) * (codes >> 24)
    else:
        total = tl.inline_asm_elementwise(
            "{.reg .b32 t; dp2a.lo.s32.u32 t, $1, $3, $4; dp2a.hi.s32.u32 $0, $2, $3, t;}",
            "=r,r,r,r,r", [lows, highs, codes, total], tl.int32, True, 1,
        )  # fmt: skip
    return total


@triton.jit
def _fp4_bytes(words, HALF: tl.constexpr):
    """A byte for each of a word's four codes in this half of 32 inputs: twice its value plus 12."""
    if INTERPRETED:
        found = tl.zeros_like(words)
        for byte in tl.static_range(4):
            code = words >> 8 * HALF + byte // 2 * 16 + byte % 2 * 4
            size = tl.where(code & 4 == 0, code & 3, 2 + (code & 1) << (code >> 1 & 3) - 1)
            found |= 12 + tl.where(code & 8 == 0, size, -size) << 8 * byte
    else:
        # A selector with its top bit set gives 0, so each look-up finds the codes of one sign.
        found = tl.inline_asm_elementwise(
            "{.reg .b32 c, p, n; prmt.b32 c, $1, 0, $2; prmt.b32 p, 0x03020100, 0x0C080604, c; "
            "xor.b32 c, c, 0x8888; prmt.b32 n, 0x03020100, 0x0C080604, c; "
            "sub.s32 p, p, n; add.s32 $0, p, 0x0C0C0C0C;}",
            "=r,r,r", [words, tl.full((), 0x20 + 0x11 * HALF, tl.int32)], tl.int32, True, 1,
        )  # fmt: skip
    return found


@triton.jit
def _round_pairs(first, second, factor):
    """Words of an integer from each, for even inputs and for odd ones, and their sum."""
    # Adding 1.5 * 2 ** 23 rounds, and leaves the integer in the last bits.
    first = (first * factor + 12582912.0).to(tl.int32, bitcast=True)
    second = (second * factor + 12582912.0).to(tl.int32, bitcast=True)
    even, odd = (first & 0xFFFF | second << 16).reshape(first.shape[0], 1, 4, 2).split()
    return even, odd, tl.sum(first + second, 2) << 10 >> 10


@triton.jit
def _multiply_fp4(first, second, factor, words, blocks, HALF: tl.constexpr):
    even, odd, inputs = _round_pairs(first, second, factor)
    sums = _dot4(even, odd, _fp4_bytes(words, HALF), tl.zeros_like(words))
    step = (blocks >> 8 * HALF & 255) * (1 << 20) + (95 << 23)  # half of it, as a float32
    return (tl.sum(sums, 2) - 12 * inputs).to(tl.float32) * step.to(tl.float32, bitcast=True)


@triton.jit
def _multiply_chunk(x, first, words, blocks, K: tl.constexpr, FP4: tl.constexpr):
    """Each thread's sums over its 32 inputs from `first` on, [threads, lines]."""
    at = first[:, :, None] + tl.arange(0, 8)
    a = tl.load(x + at, at < K, 0.0).to(tl.float32)
    b = tl.load(x + at + 8, at + 8 < K, 0.0).to(tl.float32)
    c = tl.load(x + at + 16, at + 16 < K, 0.0).to(tl.float32)
    d = tl.load(x + at + 24, at + 24 < K, 0.0).to(tl.float32)
    peaks = tl.maximum(tl.maximum(tl.abs(a), tl.abs(b)), tl.maximum(tl.abs(c), tl.abs(d)))
    unit = tl.maximum(tl.max(peaks, 2), 1e-30) * (1 / _LARGEST)
    factor = (1 / unit)[:, :, None]
    if FP4:
        blocks >>= first // 32 % 2 * 16
        total = _multiply_fp4(a, b, factor, words, blocks, 0)
        total += _multiply_fp4(c, d, factor, words, blocks, 1)
    else:
        even, odd, inputs = _round_pairs(a, c, factor)
        sums = _dot4(even, odd, words & 0x0F0F0F0F, tl.zeros_like(words))
        even, odd, more = _round_pairs(b, d, factor)
        sums = _dot4(even, odd, words >> 4 & 0x0F0F0F0F, sums)
        centred = tl.sum(sums, 2) - (blocks & 15) * (inputs + more)
        # As the last bits of the step, the zero point does no harm.
        total = centred.to(tl.float32) * blocks.to(tl.float32, bitcast=True)
    return total * unit


@triton.jit
def _int4_gemv(
    x, weights, scales, blocks, bias, out, N: tl.constexpr, K: tl.constexpr, PADDED: tl.constexpr,
    CODES: tl.constexpr, LINES: tl.constexpr, THREADS: tl.constexpr, ACTIVATION: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """N counts outputs. With a gated ACTIVATION, N gates lie above N ups."""
    halves: tl.constexpr = 2 if ACTIVATION is not None and ACTIVATION.gated else 1
    width: tl.constexpr = LINES // halves
    chunks: tl.constexpr = (PADDED + 32 * THREADS - 1) // (32 * THREADS)
    words: tl.constexpr = PADDED // 8  # of a line
    steps: tl.constexpr = PADDED // CODES.covered
    start = tl.program_id(0) * width
    each = tl.arange(0, LINES)
    lines = each // width * N + each % width  # from `start`; as constants, they cost no arithmetic
    if N % width != 0:
        lines -= tl.maximum(start + each % width - (N - 1), 0)
    scale = tl.load(scales + start + lines)
    # Triton spreads a load's first axis over the threads, so each holds its inputs of all lines.
    total = tl.zeros((THREADS, LINES), tl.float32)
    for chunk in tl.static_range(chunks):
        first = 32 * (chunk * THREADS + tl.arange(0, THREADS))[:, None]
        held = tl.minimum(first, PADDED - 32)
        at = weights + (start * words + held // 32 * 4) + lines[None, :] * words
        tile = tl.load(at[:, :, None] + tl.arange(0, 4), eviction_policy="evict_first")
        packed = tl.load(blocks + (start * steps + held // CODES.covered) + lines[None, :] * steps)
        if chunk == 0:
            await_previous(PDL)
        total += _multiply_chunk(x, first, tile, packed, K, CODES.fp4)
    result = tl.sum(total, 0) * scale
    if bias is not None:
        result += tl.load(bias + start + lines).to(tl.float32)
    if halves == 2:
        gate, up = result.reshape(2, width).T.split()
        result = activated(gate, up, ACTIVATION)
    elif ACTIVATION is not None:
        result = activated(result, result, ACTIVATION)
    columns = start + tl.arange(0, width)
    tl.store(out + columns, result, columns < N)


def int4_gemv(
    x: Tensor, matrix: Matrix, bias: Tensor | None, activation: Activation | None
) -> Tensor:
    lines, padded = len(matrix.values), 8 * matrix.values.shape[1]
    most = WARPS // 2 if matrix.format == "nvfp4" else WARPS  # its look-ups take more registers
    warps = min(most, triton.next_power_of_2(triton.cdiv(padded, 1024)))
    out = x.new_empty(1, lines // 2 if activation and activation.gated else lines)
    _int4_gemv[(triton.cdiv(lines, LINES),)](
        x, matrix.values, matrix.scales, matrix.blocks, bias, out, out.shape[1], x.shape[1],
        padded, Codes.of(matrix), LINES, 32 * warps, activation, num_warps=warps,
        **dependent_launch(x),
    )  # fmt: skip
    return out
