"""Run a model once, and record what enters and leaves its layers, linears, attention and experts.

Each of those returns a fresh random tensor in place of its result. Autograd can then tell which
parts of which results any other tensor was computed from, whatever code lies in between.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from aserve.models.generic.config import context_length
from aserve.models.generic.definition import SERVING, attend_by_module
from aserve.models.generic.synthetic import synthetic_model

_TRACING = "aserve-tracing"
_TOKENS = 13  # a number that no size of a model is likely to equal
# Tensors among attention's arguments that aserve either uses or has no need of.
_KNOWN_ARGUMENTS = "s_aux", "position_ids", "cache_position", "position_embeddings"


@dataclass(eq=False)
class Call:
    kind: Literal["layer", "block", "linear", "attention", "experts"]
    name: str
    inputs: list[Tensor]
    output: Tensor  # for a layer, this stands in for its input
    window: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)  # attention's keyword arguments


@dataclass
class LayerTrace:
    calls: list[Call] = field(default_factory=list)  # first the layer's own, and then those inside
    results: int | None = None  # how many it returns, if it returns a sequence
    follows: bool = False  # whether its input is the very tensor that the previous layer returned
    blocks: list[Call] = field(default_factory=list)  # its children that map a tensor to another


class Trace(TorchFunctionMode):
    """`kept` has, by a call's name, a factor for its result.

    A `stressed` run has positions up to the context's end, and values from tiny to huge, so that
    clamps and late changes of scale show. It has no masks, and so finds no windows.
    """

    def __init__(
        self, text: str, kept: dict[str, Tensor] | None = None, *, stressed: bool = False
    ) -> None:
        super().__init__()
        self.definition = definition = synthetic_model(text)
        self.layers: list[LayerTrace] = []
        self.outside: list[Call] = []  # before and after the layers
        self._calls, self._kept, self._stressed = self.outside, kept or {}, stressed
        self._generator = torch.Generator().manual_seed(0)
        for name, (_, outputs) in definition.linears().items():
            definition.modules[name].forward = partial(self._linear, name, outputs)
        for name in definition.experts():
            definition.modules[name].forward = partial(self._experts, name)
        for index, layer in enumerate(definition.layers):
            layer.forward = partial(self._layer, index, layer.forward)
            for name, child in layer.named_children() if stressed else ():
                child.register_forward_hook(partial(self._block, name), with_kwargs=True)
        definition.attend_with(SERVING if stressed else _TRACING, self._attention)
        self.positions = ids = torch.arange(_TOKENS)
        if stressed:
            self.positions = (context_length(definition.config) - 1) >> 2 * ids.flip(0)
        with self, torch.set_grad_enabled(not stressed):
            definition.model(
                input_ids=ids[None] + 3, position_ids=self.positions[None], use_cache=False
            )
        if len(self.layers) != len(definition.layers):
            raise ValueError("it does not run every layer")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # Such counts scale attention only far into a text, where no short check would see it.
        if func is torch.arange and len(result) == _TOKENS and self._calls is not self.outside:
            raise ValueError("its layers count positions themselves, and do not take them as given")
        return result

    def _record(self, call: Call) -> Tensor:
        """Half the tokens get only positive values, so that no ReLU can hide a dependency."""
        values = call.output.uniform_(-0.9, 0.9, generator=self._generator)
        by_token = values[0] if len(values) == 1 else values
        by_token[::2].abs_()
        if self._stressed:
            by_token.movedim(0, -1).mul_(torch.logspace(-2, 4, len(by_token)))
        self._calls.append(call)
        return values.requires_grad_() * self._kept.get(call.name, 1)

    def _layer(self, index: int, forward: Callable[..., Any], x: Tensor, *a: Any, **k: Any) -> Any:
        if index != len(self.layers):
            raise ValueError("it does not run each layer once and in order")
        follows = index > 0 and x is self.layers[-1].calls[0].inputs[0]
        self.layers.append(layer := LayerTrace(follows=follows))
        self._calls = layer.calls
        own = Call("layer", f"{self.definition.layers_name}.{index}", [], torch.empty(x.shape))
        result = forward(self._record(own), *a, **k)
        layer.results = None if isinstance(result, Tensor) else len(result)
        own.inputs, self._calls = [result if layer.results is None else result[0]], self.outside
        if own.inputs[0].shape != x.shape or x.shape[:2] != (1, _TOKENS):
            raise ValueError("its layers do not map a hidden state for each token to another")
        return result

    def _block(self, name: str, module: Any, inputs: Any, settings: Any, output: Any) -> None:
        if not settings and len(inputs) == 1 and isinstance(output, Tensor):
            layer = self.layers[-1]
            layer.blocks.append(Call("block", f"{layer.calls[0].name}.{name}", [*inputs], output))

    def _linear(self, name: str, outputs: int, x: Tensor) -> Tensor:
        return self._record(Call("linear", name, [x], torch.empty(*x.shape[:-1], outputs)))

    def _experts(self, name: str, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return self._record(Call("experts", name, [x, weights, chosen], torch.empty(x.shape)))

    def _attention(
        self, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None = None, **settings: Any
    ) -> Tensor:
        if self._calls is self.outside or q.shape[2] != _TOKENS or k.shape[2] != _TOKENS:
            raise ValueError("it attends to something other than its tokens")
        if attention_mask is not None and not hasattr(attention_mask, "window"):
            raise ValueError("it makes an attention mask of its own")
        for key, value in settings.items():
            if isinstance(value, Tensor) and key not in _KNOWN_ARGUMENTS:
                raise ValueError(f"its attention takes a tensor {key}")
        name = f"{self._calls[0].name} attention {len(self._calls)}"
        output = torch.empty(1, _TOKENS, q.shape[1], v.shape[3])
        window = getattr(attention_mask, "window", None)
        return self._record(Call("attention", name, [q, k, v], output, window, settings))


def _mask_with_window(*, mask_function: Callable[..., Tensor], config: Any, **_: Any) -> Tensor:
    """A window is longer than any short run, so the mask's rule is tried far into a text."""
    keys = torch.arange(context := context_length(config))
    seen = {
        query: mask_function(keys[0], keys[0], keys[query], keys)
        for query in (context - 1, context // 2 + 1, context // 3, 0)
    }
    window = int(seen[context - 1].sum())
    for query, visible in seen.items():
        if not torch.equal(visible, (keys <= query) & (keys > query - window)):
            raise ValueError("its attention is neither causal nor a sliding window")
    mask = torch.zeros(1, 1, _TOKENS, _TOKENS)
    vars(mask)["window"] = window if window < context else None
    return mask


AttentionInterface.register(_TRACING, attend_by_module)
AttentionMaskInterface.register(_TRACING, _mask_with_window)
