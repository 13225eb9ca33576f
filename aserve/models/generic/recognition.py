"""Find the layers that compute what aserve's own blocks compute, whatever their code and names.

A stressed trace gives every linear's input and output. A layer is recognized if each input follows
from the earlier outputs as in h = x + attention(norm(x)), then h + mlp(norm(h)).
"""

import re
from collections.abc import Iterable, Iterator
from itertools import permutations, product
from typing import NamedTuple

import torch
from torch import Tensor

from aserve.kernels.activation.reference import GEGLU, SQUARED_RELU, SWIGLU, Activation, activate
from aserve.kernels.norm.reference import rms_norm
from aserve.kernels.rope.reference import rotate
from aserve.layers.norm import NormConfig
from aserve.models.generic.definition import Definition
from aserve.models.generic.tracing import Call, LayerTrace, Trace

_TOLERANCE = 1e-5  # of a token's largest number


class Angles(NamedTuple):
    """A rotary embedding that pairs the two halves of the first part of each head."""

    rates: tuple[float, ...]
    amplitude: float

    def at(self, positions: Tensor) -> Tensor:
        angles = positions[:, None] * torch.tensor(self.rates, device=positions.device)
        return torch.cat([angles.cos(), angles.sin()], dim=1) * self.amplitude


class NamedNorm(NamedTuple):
    name: str
    config: NormConfig


class AttentionForm(NamedTuple):
    qkv: tuple[str, ...]  # three linears, or one that holds the three in turn
    output: str
    head_norms: tuple[NamedNorm, ...]  # the queries' and the keys', or none
    angles: Angles | None
    scale: float | None
    soft_cap: float | None


class MLPForm(NamedTuple):
    projections: tuple[str, ...]
    activation: Activation


class LayerForm(NamedTuple):
    name: str
    attention_norm: NamedNorm
    attention: AttentionForm
    mlp_norm: NamedNorm
    mlp: MLPForm | str  # or the name of the model's own module, such as an MoE block
    follows: bool  # whether its input is the previous layer's output


def may_be_recognized(layer: LayerTrace, norms: Iterable[str]) -> bool:
    kinds = "".join(call.kind[0] for call in layer.calls[1:])
    normed = any(name.startswith(f"{layer.calls[0].name}.") for name in norms)
    return normed and bool(re.fullmatch("(l|lll)al[le]+", kinds))


def recognize_layers(text: str, norms: dict[str, NormConfig]) -> dict[int, LayerForm]:
    """The form of each recognized layer, by layer index. `norms` are the model's RMSNorms."""
    trace = Trace(text, stressed=True)
    with torch.no_grad():
        recognizer = _Recognizer(trace, norms)
        forms = [may_be_recognized(each, norms) and recognizer.layer(each) for each in trace.layers]
    return {index: form for index, form in enumerate(forms) if isinstance(form, LayerForm)}


class _Recognizer:
    def __init__(self, trace: Trace, norms: dict[str, NormConfig]) -> None:
        self._definition, self._norms = trace.definition, norms
        self._tables = {each: each.at(trace.positions) for each in _angles(trace.definition)}

    def layer(self, layer: LayerTrace) -> LayerForm | None:
        own, *calls = layer.calls
        middle = next(index for index, call in enumerate(calls) if call.kind == "attention")
        qkv, (attend, output, *rest) = calls[:middle], calls[middle:]
        if own.output.shape != output.output.shape or own.output.ndim != 3:
            return None
        first = self._norm(own.name, own.output, qkv)
        attention, h = self._attention(own.name, qkv, attend, output), own.output + output.output
        if not (first and attention):
            return None
        for mlp, readers, last in _second_blocks(rest, layer.blocks):
            adds = last.output.shape == h.shape and _same(h + last.output, own.inputs[0])
            if adds and (second := self._norm(own.name, h, readers)):
                form = LayerForm(own.name, first, attention, second, mlp, layer.follows)
                if self._holds_all_weights(form):
                    return form
        return None

    def _holds_all_weights(self, form: LayerForm) -> bool:
        """Each of its own once and no other, in linears whose biases allow them to be fused."""
        attention, mlp, modules = form.attention, form.mlp, self._definition.modules
        stored = [name for name in self._definition.stored if name.startswith(f"{form.name}.")]
        groups = [attention.qkv, (attention.output,)]
        if isinstance(mlp, str):
            stored = [name for name in stored if not name.startswith(f"{mlp}.")]
        else:
            groups.append(mlp.projections)
        linears = [name for names in groups for name in names]
        norms = [form.attention_norm, form.mlp_norm, *attention.head_norms]
        owners = {name.rpartition(".")[0] for name in stored}
        return (
            sorted(owners) == sorted([*linears, *(norm.name for norm in norms)])
            and all(isinstance(modules[name], torch.nn.Linear) for name in linears)
            and all(len({modules[name].bias is None for name in names}) == 1 for names in groups)
        )

    def _normed(self, layer: str, x: Tensor) -> dict[NamedNorm, Tensor]:
        """What each of the layer's norms makes of `x`."""
        results = {}
        for name, config in self._norms.items():
            weight = self._definition.modules[name].weight
            if name.startswith(f"{layer}.") and len(weight) == x.shape[-1]:
                results[NamedNorm(name, config)] = rms_norm(x, weight + config.adds_one, config.eps)
        return results

    def _norm(self, layer: str, x: Tensor, readers: list[Call]) -> NamedNorm | None:
        for norm, normed in self._normed(layer, x).items():
            if all(_same(normed, call.inputs[0]) for call in readers):
                return norm
        return None

    def _attention(
        self, layer: str, qkv: list[Call], attend: Call, output: Call
    ) -> AttentionForm | None:
        q, k, v = (each.transpose(1, 2) for each in attend.inputs)
        settings, widths = attend.settings, [each[0, 0].numel() for each in (q, k, v)]
        plain = settings.get("s_aux") is None and q.shape[3] == v.shape[3]
        if not (plain and _same(attend.output.flatten(2), output.inputs[0])):
            return None
        for order in permutations(qkv):
            if [call.output.shape[-1] for call in order] not in (widths, [sum(widths)]):
                continue
            parts = torch.cat([call.output for call in order], -1).split(widths, -1)
            queries, keys, values = (each.unflatten(-1, (-1, v.shape[3])) for each in parts)
            if not _same(values, v):
                continue
            options = self._preparations(layer, queries, q), self._preparations(layer, keys, k)
            for (query_norm, angles), (key_norm, key_angles) in product(*options):
                norms = tuple(each for each in (query_norm, key_norm) if each)
                alike = not norms or (len(norms) == 2 and norms[0].config == norms[1].config)
                if alike and angles == key_angles:
                    scale, cap = settings.get("scaling"), settings.get("softcap")
                    names = tuple(call.name for call in order)
                    return AttentionForm(names, output.name, norms, angles, scale, cap)
        return None

    def _preparations(
        self, layer: str, heads: Tensor, wanted: Tensor
    ) -> list[tuple[NamedNorm | None, Angles | None]]:
        """The pairs of a norm and a rotation that turn a projection's heads into attention's."""
        found: list[tuple[NamedNorm | None, Angles | None]] = []
        for norm, x in [(None, heads), *self._normed(layer, heads).items()]:
            if _same(x, wanted):
                found.append((norm, None))
            for angles, table in self._tables.items():
                if table.shape[1] <= x.shape[-1] and _same(rotate(x[0], table)[None], wanted):
                    found.append((norm, angles))
        return found


def _second_blocks(
    calls: list[Call], blocks: list[Call]
) -> Iterator[tuple[MLPForm | str, list[Call], Call]]:
    """What may account for these calls, with those that read its input and give its output."""
    *ups, down = calls
    if len(ups) <= 2 and all(each.kind == "linear" for each in calls) and (mlp := _mlp(ups, down)):
        yield mlp, ups, down
    for block in blocks:
        if all(call.name.startswith(f"{block.name}.") for call in calls):
            yield block.name, [block], block


def _mlp(ups: list[Call], down: Call) -> MLPForm | None:
    for order, activation in product(permutations(ups), (SWIGLU, GEGLU, SQUARED_RELU)):
        inner, widths = down.inputs[0].shape[-1], [call.output.shape[-1] for call in order]
        if widths in (([inner, inner], [2 * inner]) if activation.gated else ([inner],)):
            x = torch.cat([call.output for call in order], -1)
            if _same(activate(x, activation), down.inputs[0]):
                return MLPForm(tuple(call.name for call in (*order, down)), activation)
    return None


def _angles(definition: Definition) -> Iterable[Angles]:
    """Candidates, from the buffers of transformers' rotary modules."""
    for name in definition.buffers:
        owner, _, own = name.rpartition(".")
        if own.endswith("inv_freq") and (rates := definition.model.get_buffer(name)).ndim == 1:
            key = own.replace("inv_freq", "attention_scaling")
            yield Angles(tuple(rates.tolist()), float(getattr(definition.modules[owner], key, 1)))


def _same(got: Tensor, wanted: Tensor) -> bool:
    """Both are [1, tokens, ...]."""
    if got.shape != wanted.shape or wanted.ndim < 3:
        return False
    errors, peaks = (each.flatten(2).abs().amax(2) for each in (got - wanted, wanted))
    return bool((errors <= _TOLERANCE * peaks).all())
