"""Each token's streams decide, through one small linear, how they are mixed.

Its outputs are each stream's gate into the block, its gate out of it, and a matrix from the old
streams to the new. Sinkhorn's iteration makes that matrix's rows and columns each add up to 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from aserve.kernels.norm.reference import Norm, Normed, add_norm


class Mixing(NamedTuple):
    """In float32. The model's last one only collapses, and has just the first gates."""

    weight: Tensor  # [outputs, streams * hidden]
    bias: Tensor
    scales: Tensor  # one for each of the three kinds of output
    iterations: int
    floor: float  # added to gates and to Sinkhorn's sums
    eps: float  # of the RMSNorm before the linear


class Streams(NamedTuple):
    """A block's output waits beside the streams, and the next collapse mixes it into them."""

    values: Tensor  # [tokens, streams * hidden]
    weights: Tensor | None = None  # [tokens, 1 + streams, streams]: of the output, then the values
    output: Tensor | None = None


def collapse_streams(streams: Streams, mixing: Mixing, norm: Norm) -> tuple[Normed, Streams]:
    """The block's normed input, and the streams that lack only its output."""
    weight, bias, scales, iterations, floor, eps = mixing
    values = expand_streams(streams)
    wide, count = values.float(), values.shape[1] // len(norm.weight)
    logits = wide @ weight.T * torch.rsqrt(wide.square().mean(1, keepdim=True) + eps)
    logits, bias = logits.unflatten(1, (-1, count)), bias.view(-1, count)
    gates = (logits[:, :1] * scales[0] + bias[0]).sigmoid() + floor
    collapsed = (gates @ wide.unflatten(1, (count, -1)))[:, 0].to(values.dtype)
    normed = add_norm(collapsed, None, norm)
    if len(bias) == 1:
        return normed, Streams(values)
    matrix = (logits[:, 2:] * scales[2] + bias[2:]).softmax(2) + floor
    for axis in [1] + [2, 1] * (iterations - 1):
        matrix = matrix / (matrix.sum(axis, keepdim=True) + floor)
    output_gates = 2 * (logits[:, 1:2] * scales[1] + bias[1]).sigmoid()
    return normed, Streams(values, torch.cat([output_gates, matrix], dim=1))


def expand_streams(streams: Streams) -> Tensor:
    """Each new stream is a weighted sum of the block's output and the old streams."""
    values, weights, output = streams
    if weights is None or output is None:
        return values
    sources = torch.cat([output, values], dim=1).float().view(*weights.shape[:2], -1)
    return (weights.mT @ sources).flatten(1).to(values.dtype)
