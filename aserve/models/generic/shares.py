"""Derive a rank's share of each layer from the model's trace.

A rank computes only the outputs of a linear that its own work reads. They keep their places among
zeros, so the model's code needs to know nothing about sharding, and fused or interleaved weights
need no rule. Working back from a layer's output:

- A linear is row-parallel if the model's `tp_plan` says so or, where that is silent, if it reads
  only other linears or attention, and not the residual stream.
- Attention runs the heads that such a linear's share reads.
- A linear is column-parallel if these shares read only some of its outputs.
"""

from collections import Counter
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aserve.core.sharding import scaled, split_heads
from aserve.layers.partition import Partition
from aserve.models.generic.definition import Definition
from aserve.models.generic.tracing import Call, Trace


class Share(NamedTuple):
    kind: Literal["columns", "rows", "heads"]
    spans: tuple[range, ...]  # for heads, those of the queries and those of the keys


def derive_shares(text: str, partition: Partition) -> dict[str, Share]:
    """This rank's share of each call, by the call's name. A call with none is replicated."""
    trace, shares = Trace(text), dict[str, Share]()
    calls = [call for layer in trace.layers for call in layer.calls]
    repeated = {name for name, n in Counter(call.name for call in calls).items() if n > 1}
    for layer in trace.layers:
        shares |= _divide_layer(layer.calls, partition, repeated, trace.definition)
    # Gradients miss what depends on a value only through a comparison, so this proves the result.
    kept = {call.name: _own_outputs(call, shares.get(call.name)) for call in calls}
    again = [call for layer in Trace(text, kept).layers for call in layer.calls]
    for call, sharded in zip(calls, again, strict=True):
        share = shares.get(call.name)
        if not all(map(torch.allclose, _reads(call, share), _reads(sharded, share))):
            raise ValueError(f"under tp, {call.name} would get another input. Use pp")
    return shares


def _divide_layer(
    calls: list[Call], partition: Partition, repeated: set[str], definition: Definition
) -> dict[str, Share]:
    layer, shares = calls[0], dict[str, Share]()
    whole, needed = set(_sources(layer.inputs, calls)), dict[Call, Tensor]()
    for call in reversed(calls[1:]):
        share, need = None, None if call in whole else needed.get(call)
        if call.kind == "attention" and need is not None:
            share = _own_heads(call, need, partition)
        elif call.kind == "linear" and call.name not in repeated:
            style = definition.tp_style(call.name)
            share = _own_rows(call, calls, partition, style) if need is None else _own_columns(need)
        sources = _sources(_reads(call, share), calls)
        if share is None or share.kind == "columns":
            whole |= sources.keys()
        else:
            needed |= {each: read | needed.get(each, False) for each, read in sources.items()}
        if share is not None:
            shares[call.name] = share
    return shares


def _own_heads(call: Call, need: Tensor, partition: Partition) -> Share | None:
    heads, kv_heads = (each.shape[1] for each in call.inputs[:2])
    own = split_heads(heads, kv_heads, partition.tp)[partition.rank]
    return Share("heads", own) if all(head in own[0] for head in _true(need)) else None


def _own_columns(need: Tensor) -> Share | None:
    edges = _true(F.pad(need, (1, 1)).diff())
    return None if need.all() else Share("columns", tuple(map(range, edges[::2], edges[1::2])))


def _own_rows(
    call: Call, calls: list[Call], partition: Partition, style: str | None
) -> Share | None:
    sources, inputs = _sources(call.inputs, calls), call.inputs[0].shape[-1]
    paired = sources and all(each.kind not in ("layer", "experts") for each in sources)
    if not ("rowwise" in style if style else paired):
        return None
    for each in sources:
        if each.kind == "attention" and inputs % (heads := each.inputs[0].shape[1]) == 0:
            own, _ = split_heads(heads, each.inputs[1].shape[1], partition.tp)[partition.rank]
            return Share("rows", (scaled(own, inputs // heads),))
    return Share("rows", (partition.intermediate(inputs),))


def _reads(call: Call, share: Share | None) -> list[Tensor]:
    """The parts of a call's inputs that this share of it reads."""
    if share is None or share.kind == "columns":
        return call.inputs
    axis, spans = (
        (1, (*share.spans, share.spans[1])) if share.kind == "heads" else (-1, share.spans)
    )
    return [x.narrow(axis, s.start, len(s)) for x, s in zip(call.inputs, spans, strict=True)]


def _sources(tensors: list[Tensor], calls: list[Call]) -> dict[Call, Tensor]:
    """The calls that these tensors come from, and which of each one's columns or heads."""
    generator, found = torch.Generator().manual_seed(0), {}
    if not (tensors := [each for each in tensors if each.requires_grad]):
        return {}
    weights = [torch.randn(each.shape, generator=generator) for each in tensors]
    leaves = [call.output for call in calls]
    gradients = torch.autograd.grad(tensors, leaves, weights, retain_graph=True, allow_unused=True)
    for call, gradient in zip(calls, gradients, strict=True):
        if gradient is not None and gradient.any():
            read = gradient.any(-1) if call.kind == "attention" else gradient != 0
            found[call] = read.reshape(-1, read.shape[-1]).any(0)
    return found


def _own_outputs(call: Call, share: Share | None) -> Tensor:
    """1 where this rank computes the call's result, and 0 elsewhere."""
    if share is None or share.kind == "rows":
        return torch.ones(())
    heads = share.kind == "heads"
    own = torch.zeros(call.output.shape[-2 if heads else -1])
    for span in share.spans[:1] if heads else share.spans:
        own[span.start : span.stop] = 1
    return own[:, None] if heads else own


def _true(flags: Tensor) -> list[int]:
    return flags.nonzero().flatten().tolist()
