"""MXFP4 weights, rearranged at load so that few instructions expand them for the tensor cores.

A block is 32 inputs: four words of eight FP4 codes, and an exponent. A tensor core takes inputs
8j + 2t and 8j + 2t + 1 from thread t of four, so word t holds those, in its nibbles j and j + 4.

A code's bits, moved to their places in a BF16, are its value over 2 ** 126, and its block's scale
has to undo that. To leave room, each output's largest exponent is split off into a scale of its
own. What remains of four blocks' exponents makes one word.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

_BIAS = 127
_TOP = _BIAS + 126  # the stored exponent of an output's largest block


def arrange(codes: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A `Matrix`'s values, scales and blocks, from a checkpoint's [..., blocks, 16] bytes."""
    first, second = codes.unflatten(-1, (2, 2, 4)).unbind(-2)  # even j and odd j
    low, high = first & 15 | second << 4, first >> 4 | second & 240
    words = torch.cat([low.mT, high.mT], dim=-1).flatten(-3).contiguous().view(torch.int32)
    largest = exponents.amax(-1, keepdim=True).int()
    rest = (exponents - largest + _TOP).clamp(min=0).to(torch.uint8)
    blocks = F.pad(rest, (0, -rest.shape[-1] % 4)).view(torch.int32)
    return words, torch.exp2(largest[..., 0].float() - _BIAS), blocks


def restore(words: Tensor, blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The codes in the order of their inputs, and each block's factor in float32."""
    shifts = 4 * torch.arange(8, device=words.device).view(2, 4).T[:, None]
    codes = words.unflatten(-1, (-1, 1, 4, 1)) >> shifts & 15
    return codes.flatten(-4), torch.exp2(blocks.view(torch.uint8).float() - _TOP)
