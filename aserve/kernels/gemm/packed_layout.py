"""The one layout of INT4 and NVFP4 weights, into which every checkpoint's own is repacked at load.

`values` are words of eight codes, and each output's inputs are padded to a multiple of 128. Four
words hold 32 inputs. A tensor core takes inputs 8j + 2t and 8j + 2t + 1 from thread t of four, so
word t holds those, in its nibbles j and j + 4: one mask then leaves a pair of 16-bit numbers.

`blocks` are words too. In INT4 a word is the float32 step of 32, 64 or 128 inputs, with their zero
point in its last four bits. In NVFP4 each byte is the step of 16 inputs, as an unsigned E5M3. Steps
are below 1, so that the kernels can shift their exponents, and `scales` has each output's rest.

If the inputs of a group are not neighbours, as in GPTQ's activation order, they are sorted. `order`
then says which input each column takes, or -1 for padding.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.core.quantization import FP4_BLOCK, INT4_BLOCK

PADDED_TO = 128
_E5M3_SHIFT = 7  # from the bits of a float16


def pack_codes(codes: Tensor) -> Tensor:
    """Words, from a byte for each code."""
    padded = F.pad(codes, (0, -codes.shape[-1] % PADDED_TO))
    even, odd = padded.unflatten(-1, (-1, 2, 2, 4, 2)).unbind(-3)  # by j
    pairs: Tensor = even | odd << 4
    return pairs.movedim(-3, -1).flatten(-4).contiguous().view(torch.int32)


def unpack_codes(words: Tensor) -> Tensor:
    pairs = words.view(torch.uint8).unflatten(-1, (-1, 4, 2, 2)).movedim(-1, -3)
    return torch.stack([pairs & 15, pairs >> 4], dim=-3).flatten(-5)


def split_bytes(pairs: Tensor) -> Tensor:
    """The two codes of each byte, low bits first."""
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def arrange_nvfp4(codes: Tensor, steps: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A `Matrix`'s values, scales and blocks, from a byte for each code and steps in E4M3."""
    # The sign's bit goes to the exponent, so that no step is subnormal.
    unsigned = ((steps.half() * 2**7).view(torch.int16) >> _E5M3_SHIFT).to(torch.uint8)
    padded = F.pad(unsigned, (0, -unsigned.shape[-1] % (PADDED_TO // FP4_BLOCK)))
    return pack_codes(codes), scales * 2**9, padded.contiguous().view(torch.int32)


def nvfp4_steps(blocks: Tensor) -> Tensor:
    return (blocks.view(torch.uint8).short() << _E5M3_SHIFT).view(torch.float16).float() * 2**-16


def arrange_int4(
    codes: Tensor, steps: Tensor, zeros: Tensor, groups: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """A `Matrix`'s values, scales, blocks and order. `groups`, on the host, has each input's."""
    order = None
    if (owners := _whole_blocks(groups)) is None:
        order, groups = _sort_by_group(groups)
        owners, order = _whole_blocks(groups), order.to(codes.device)
        codes = codes.index_select(-1, order.clamp(min=0))
        order = F.pad(order, (0, -len(order) % PADDED_TO), value=-1)
    assert owners is not None
    steps, zeros = (each.index_select(-1, owners.to(codes.device)) for each in (steps, zeros))
    scales = torch.exp2(steps.abs().amax(-1).frexp().exponent.float())
    blocks = (steps / scales[..., None]).view(torch.int32) & -16 | zeros
    return pack_codes(codes), scales, blocks, order


def int4_steps_and_zeros(blocks: Tensor) -> tuple[Tensor, Tensor]:
    return (blocks & -16).view(torch.float32), blocks & 15


def _whole_blocks(groups: Tensor) -> Tensor | None:
    """The group of each block, for the largest size at which no block has two."""
    padded = torch.cat([groups, groups[-1:].expand(-len(groups) % PADDED_TO)])
    for size in PADDED_TO, PADDED_TO // 2, INT4_BLOCK:
        blocks = padded.view(-1, size)
        if (blocks == blocks[:, :1]).all():
            return blocks[:, 0]
    return None


def _sort_by_group(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's input and group. A rank may hold any part of a group, so each is padded."""
    counts = groups.bincount()
    widths = counts + -counts % INT4_BLOCK
    owners = torch.arange(len(counts)).repeat_interleave(widths)
    real = torch.arange(len(owners)) - (widths.cumsum(0) - widths)[owners] < counts[owners]
    order = torch.full_like(owners, -1).masked_scatter(real, groups.argsort(stable=True))
    return order.int(), owners
