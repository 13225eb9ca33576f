"""An exponential that LLVM can vectorize. The C library's takes one number at a time."""

import numba
import numpy as np

_F = np.float32
_LOWEST, _HIGHEST = _F(-88), _F(88)  # the lower gives an exponent field of 0, and so a result of 0


@numba.njit(inline="always")
def exp(x):
    """Of a float32, with a relative error under 1e-5. It stays finite: large inputs count as 88."""
    x = _LOWEST if x < _LOWEST else _HIGHEST if x > _HIGHEST else x  # a NaN passes both
    doublings = np.rint(x * _F(1 / np.log(2)))
    rest, series = x - doublings * _F(np.log(2)), _F(1)
    for term in range(6, 0, -1):
        series = _F(1) + series * rest * _F(1 / term)
    return series * np.int32((np.int32(doublings) + 127) << 23).view(_F)
