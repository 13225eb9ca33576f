"""From MXFP4 words to a tensor core's left operand, for kernels in Triton and in Gluon."""

import triton
import triton.language as tl


@triton.jit
def _pair(words, exponents, NIBBLE: tl.constexpr, DTYPE: tl.constexpr, NATIVE: tl.constexpr):
    """The two weights in each word's nibbles NIBBLE and NIBBLE + 4, along a new last axis."""
    # The product holds each code twice: once with its sign in place, and once with its magnitude.
    shift: tl.constexpr = 4 * (NIBBLE % 2)
    bits = (words >> 8 * (NIBBLE // 2) & 0x000F000F << shift) * (0x1040 >> shift) & 0x81C081C0
    if NATIVE:
        low, high = tl.inline_asm_elementwise(
            "{.reg .b32 z, p; mov.b32 z, 0x80008000; fma.rn.bf16x2 p, $2, $3, z; "
            "mov.b32 {$0, $1}, p;}",
            "=h,=h,r,r", [bits, exponents * 0x00800080], (tl.bfloat16, tl.bfloat16), True, 1,
        )  # fmt: skip
    else:
        step = (exponents << 23).to(tl.float32, bitcast=True)
        low = ((bits << 16).to(tl.float32, bitcast=True) * step).to(DTYPE)
        high = ((bits & 0xFFFF0000).to(tl.float32, bitcast=True) * step).to(DTYPE)
    return tl.join(low, high)


@triton.jit
def unpack(words, exponents, DTYPE: tl.constexpr, NATIVE: tl.constexpr):
    """[lines, inputs] from [lines, blocks, 4] words, against which the exponents broadcast."""
    bits, steps = words.to(tl.uint32, bitcast=True), exponents.to(tl.uint32, bitcast=True)
    even = tl.join(_pair(bits, steps, 0, DTYPE, NATIVE), _pair(bits, steps, 2, DTYPE, NATIVE))
    odd = tl.join(_pair(bits, steps, 1, DTYPE, NATIVE), _pair(bits, steps, 3, DTYPE, NATIVE))
    return tl.join(even, odd).permute(0, 1, 4, 5, 2, 3).reshape(words.shape[0], 32 * words.shape[1])
