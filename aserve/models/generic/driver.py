"""Run some of a model's layers, or only its head, through the model's own `forward`.

Every token is passed as a sequence of its own, with its position. So nothing but attention, which
is aserve's, can carry anything from one token to another, or from one request to another.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from aserve.kernels.batch import Batch
from aserve.models.generic.attention import PagedAttention
from aserve.models.generic.definition import SERVING, Definition
from aserve.models.generic.fused import FusedLayer, OwnBlock
from aserve.models.generic.survey import Survey


class _StageEnds(Exception):
    """Leaves the model's `forward` with a layer's output."""


class Driver:
    def __init__(
        self,
        definition: Definition,
        survey: Survey,
        attentions: dict[int, Sequence[PagedAttention]],  # by layer, in the order of their calls
        fused: dict[int, FusedLayer],  # these run in the places of the model's own
        look_up: Callable[[Tensor], Tensor] | None,  # from ids to embeddings, on the first stage
    ) -> None:
        self._definition, self._survey = definition, survey
        self._attentions, self._look_up = attentions, look_up
        self._forwards = [layer.forward for layer in definition.layers]
        self._fused = {index: layer.__call__ for index, layer in fused.items()}
        self._hidden: Tensor | None = None
        self._residual: Tensor | None = None  # between the layers of a fused run
        self._layers = range(0)
        self._waiting: Iterator[Callable[..., Tensor]] = iter(())
        for index, layer in enumerate(definition.layers):
            layer.forward = partial(self._layer, index)
        for block in (block for layer in fused.values() for block in layer.find(OwnBlock)):
            block.module = definition.modules[block.name]
        embedding = definition.modules[definition.embedding_name]
        embedding.forward = partial(self._embed, embedding, embedding.forward)
        embedding.padding_idx = None
        definition.attend_with(SERVING, self._attend)
        definition.skip_host_reads()

    def run(self, layers: range, batch: Batch, hidden: Tensor | None) -> Tensor:
        """Without `hidden`, the first layer gets the embeddings."""
        self._waiting = (partial(each, batch) for n in layers for each in self._attentions[n])
        self._batch, self._residual = batch, None
        try:
            self._call(layers, hidden, batch.ids, batch.groups[0].rotary_positions)
        except _StageEnds as ended:
            return ended.args[0].flatten(1)  # type: ignore[no-any-return]
        raise ValueError("it does not run every layer")

    def logits(self, hidden: Tensor) -> Tensor:
        zeros = hidden.new_zeros(len(hidden), dtype=torch.int64)
        return self._call(range(0), hidden, zeros, zeros)[:, 0]

    def compile(self) -> None:
        self._forwards = [torch.compile(each, dynamic=True) for each in self._forwards]
        self._fused = {n: torch.compile(each, dynamic=True) for n, each in self._fused.items()}
        self._definition.attend_with(SERVING, torch.compiler.disable(self._attend))

    def _call(self, layers: range, hidden: Tensor | None, ids: Tensor, positions: Tensor) -> Tensor:
        self._layers = layers
        self._hidden = None if hidden is None else hidden.view(-1, 1, *self._survey.hidden_shape)
        ids, positions = ids.long()[:, None], positions.long()[:, None]
        output = self._definition.model(
            input_ids=ids, position_ids=positions, use_cache=False, return_dict=True
        )
        return output.logits  # type: ignore[no-any-return]

    def _embed(self, module: Any, forward: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        if self._hidden is not None:
            return self._hidden.new_zeros(*ids.shape, module.embedding_dim)
        vectors, overlay = self._vectors(module, forward, ids), self._batch.overlay
        return vectors if overlay is None else overlay.over(vectors[:, 0])[:, None]

    def _vectors(self, module: Any, forward: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        """A subclass may scale them, so it looks them up again in a table of just these."""
        assert self._look_up is not None
        if type(module).forward is torch.nn.Embedding.forward and module.max_norm is None:
            return self._look_up(ids.flatten())[:, None]
        table = module._parameters["weight"]
        module._parameters["weight"] = self._look_up(ids.flatten())
        try:
            return forward(torch.arange(len(ids), device=ids.device)[:, None])
        finally:
            module._parameters["weight"] = table

    def _layer(self, index: int, x: Tensor, *arguments: Any, **settings: Any) -> Any:
        results, last = self._survey.layers[index].results, index + 1 == self._layers.stop
        if self._hidden is not None and index not in self._layers[1:]:
            x = self._hidden
        if index in self._layers and index not in self._fused:
            result = self._forwards[index](x, *arguments, **settings)
            if not last:
                return result
            x = result if results is None else result[0]
        elif index in self._layers:
            needed = self._batch.needed if last else None
            x, self._residual = self._fused[index](x[:, 0], self._residual, self._batch, needed)
            x = x[:, None]
        if last:
            raise _StageEnds(x)
        return x if results is None else (x, *[None] * (results - 1))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, *mask: Any, **settings: Any) -> Tensor:
        return next(self._waiting)(q, k, v, settings)
