"""Constants that the Triton kernels of several operations use."""

import math

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)  # the interpreter runs no inline PTX
LOG2_E = tl.constexpr(math.log2(math.e))  # the hardware's exponential is in base 2
