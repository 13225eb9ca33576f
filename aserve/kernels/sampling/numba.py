"""Gumbel-max that takes logarithms only for the few tokens that could win."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from aserve.kernels.cpu.launch import FLOAT32, INT32, kernel, own_share
from aserve.kernels.sampling import reference
from aserve.kernels.sampling.reference import MIX_A, MIX_B, MIX_C

_WORD = np.uint32


@kernel(FLOAT32, FLOAT32, INT32, INT32, FLOAT32, INT32, int, int)
def _choose(arguments):
    scores, temperatures, offsets, keys, bests, tokens, rows, count = arguments[0]
    words, bounds = np.empty(count, _WORD), np.empty(count, np.float32)
    for row in own_share(rows):
        temperature, offset, key = temperatures[row], _WORD(offsets[row]), _WORD(keys[row])
        for token in range(count):
            word = _WORD((_WORD(token) + offset) * MIX_C)
            word = _WORD((word ^ (word >> 16) ^ key) * MIX_A)
            word = _WORD((word ^ (word >> 13)) * MIX_B)
            words[token] = word = _WORD(word ^ (word >> 16))
            # The noise is below -log(fraction), which the exponent of a float bounds in turn.
            exponent = np.float32(np.float32(word) + np.float32(0.5)).view(np.int32) >> 23
            bounds[token] = np.float32(0.6932) * np.float32(127 + 32 - exponent) + np.float32(0.01)
        best, chosen = np.float32(-np.inf), 0
        for token in range(count):
            score = scores[row * count + token]
            score = score / temperature if temperature > 0 else score
            if not score + bounds[token] <= best:
                if temperature > 0:
                    fraction = (np.float32(words[token]) + np.float32(0.5)) * np.float32(2.0**-32)
                    score -= np.log(-np.log1p(-min(fraction, np.float32(1 - 2.0**-24))))
                if score > best or (math.isnan(score) and not math.isnan(best)):
                    best, chosen = score, token
        bests[row], tokens[row] = best, chosen


def choose(scores: Tensor, temperatures: Tensor, *keys: Tensor) -> tuple[Tensor, Tensor]:
    rows, count = scores.shape
    words = (torch.from_numpy(each.view(np.int32)) for each in reference.noise_keys(*keys))
    best, tokens = torch.empty(rows), torch.empty(rows, dtype=INT32)
    _choose(scores.contiguous(), temperatures.contiguous(), *words, best, tokens, rows, count)
    return best, tokens.long()


sample = partial(reference.sample, choose=choose, numbers_at_once=1 << 18)
