"""What a model's trace shows of it, whichever rank asks."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch

from aserve.kernels.norm.reference import rms_norm
from aserve.layers.norm import NormConfig
from aserve.models.generic.attention import AttentionSizes
from aserve.models.generic.recognition import LayerForm, may_be_recognized, recognize_layers
from aserve.models.generic.tracing import Call, LayerTrace, Trace


class LayerSurvey(NamedTuple):
    calls: list[str]  # the names of its linears, attention and experts, in the order of their calls
    attentions: dict[str, AttentionSizes]
    results: int | None


class Survey(NamedTuple):
    layers: list[LayerSurvey]
    called: set[str]  # a linear that is never called may still have its weight read
    norms: dict[str, NormConfig]  # the modules that compute an RMSNorm, and nothing else
    hidden_shape: tuple[int, ...]  # of one token, between layers
    forms: dict[int, LayerForm]  # by index, the layers that aserve's own blocks can compute


@lru_cache(maxsize=1)
def survey_model(text: str) -> Survey:
    trace = Trace(text)
    layers = [*map(_survey_layer, trace.layers)]
    if not any(layer.attentions for layer in layers):
        raise ValueError("no layer attends through transformers' attention interface")
    called = {call.name for call in trace.outside}.union(*(layer.calls for layer in layers))
    modules = trace.definition.modules.items()
    norms = {name: norm for name, each in modules if (norm := _as_rms_norm(each))}
    likely = any(may_be_recognized(layer, norms) for layer in trace.layers)
    forms = recognize_layers(text, norms) if likely else {}
    return Survey(layers, called, norms, tuple(trace.layers[0].calls[0].output.shape[2:]), forms)


def _survey_layer(layer: LayerTrace) -> LayerSurvey:
    attentions = {each.name: _sizes(each) for each in layer.calls if each.kind == "attention"}
    return LayerSurvey([each.name for each in layer.calls[1:]], attentions, layer.results)


def _sizes(call: Call) -> AttentionSizes:
    q, k, v = call.inputs
    if q.shape[1] % k.shape[1] or k.shape[1] != v.shape[1]:
        raise ValueError("its query heads are not equal groups for each key and value head")
    return AttentionSizes(q.shape[1], k.shape[1], max(k.shape[3], v.shape[3]), call.window)


@torch.no_grad()
def _as_rms_norm(module: Any) -> NormConfig | None:
    """By its results, on inputs of which some are small enough to show the epsilon."""
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not isinstance(eps, float) or [*module.state_dict()] != ["weight"]:
        return None
    if module.weight.ndim != 1 or module.forward.__code__.co_argcount != 2:
        return None
    x = torch.randn(1, 2, len(module.weight), generator=torch.Generator().manual_seed(0)) + 1
    x[0, 0] *= eps**0.5
    for adds_one in False, True:
        if torch.allclose(module(x), rms_norm(x, module.weight + adds_one, eps), atol=1e-5):
            return NormConfig(eps, adds_one)
    return None
