"""A transformers model as one more `Model`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

import torch
from torch import Tensor

from aserve.core.model_config import ModelConfig
from aserve.core.placement import Placement
from aserve.kernels.batch import Batch, Overlay
from aserve.layers.loader import Loader
from aserve.layers.module import Module
from aserve.layers.partition import Partition
from aserve.layers.vocabulary import Embedding
from aserve.models.base import Carry, Model
from aserve.models.generic.attention import PagedAttention
from aserve.models.generic.definition import Definition, refusing
from aserve.models.generic.driver import Driver
from aserve.models.generic.fused import build_fused, join_runs
from aserve.models.generic.names import TensorNames
from aserve.models.generic.parts import (
    ExpertsPart,
    HeadPart,
    LinearPart,
    NormPart,
    OwnTensors,
    Part,
)
from aserve.models.generic.self_check import check_model
from aserve.models.generic.shares import derive_shares
from aserve.models.generic.survey import survey_model

# A rank declares the model up to three times: its share, the first rank's, and the whole.
_described = lru_cache(maxsize=1)(Definition)
_shares = lru_cache(maxsize=2)(derive_shares)


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """Examining a model takes many small operations. On a busy host, threads only hold them up."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


class Parts(Module):
    """One layer, or all that lies between the layers and the embedding or the LM head."""

    def __init__(self, parts: list[Module], tensors: OwnTensors) -> None:
        self._parts, self._tensors = parts, tensors


class GenericModel(Model):
    def __init__(self, config: ModelConfig, partition: Partition) -> None:
        self._text, self._model_type = config.json, config.model_type
        with refusing(self._model_type), _on_one_thread():
            self._declare(_described(self._text), partition)

    def _declare(self, definition: Definition, partition: Partition) -> None:
        self._survey = survey = survey_model(self._text)
        self._names = names = TensorNames(definition)
        wholly_fused = sum(not isinstance(form.mlp, str) for form in survey.forms.values())
        derives = partition.tp > 1 and wholly_fused < len(survey.layers)
        shares = _shares(self._text, partition) if derives else {}
        experts, head = definition.experts(), definition.head_name
        self.hidden_size = math.prod(survey.hidden_shape)
        self.carry = {"hidden": self.hidden_size}
        table, head_weight = (f"{name}.weight" for name in (definition.embedding_name, head))
        taken_over = {*survey.called, *survey.norms} - {head}
        left = [name for name in definition.stored if name.rpartition(".")[0] not in taken_over]
        left = [name for name in left if name not in (table, head_weight)]
        attentions = {n: s for layer in survey.layers for n, s in layer.attentions.items()}

        def gather(called: list[str], owns: Callable[[str], bool], partition: Partition) -> Parts:
            parts: list[Module] = []
            for name in dict.fromkeys(called):
                if name in attentions:
                    parts.append(PagedAttention(attentions[name], shares.get(name)))
                elif name in experts:
                    module = definition.modules[name]
                    parts.append(ExpertsPart(name, module, names.expert_projections, partition))
                else:
                    parts.append(LinearPart(name, definition, shares.get(name), partition))
            for name in filter(owns, survey.norms):
                size = len(definition.modules[name].weight)
                parts.append(NormPart(name, size, survey.norms[name]))
            return Parts(parts, OwnTensors([*filter(owns, left)], definition))

        def within(prefix: str) -> Callable[[str], bool]:
            return lambda name: name.startswith(f"{prefix}.")

        def outside(name: str) -> bool:
            return not within(definition.layers_name)(name)

        def parts_in(block: str) -> Parts:
            called = (name for layer in survey.layers for name in layer.calls)
            return gather([*filter(within(block), called)], within(block), partition)

        self._fused = fused = build_fused(survey, definition, partition, parts_in)
        vocabulary, width = definition.stored[table].shape
        embedding = Embedding(definition.embedding_name, vocabulary, width, partition)
        self._embedding: Embedding | None = embedding
        self.layers = [
            fused.get(index)
            or gather(layer.calls, within(f"{definition.layers_name}.{index}"), partition)
            for index, layer in enumerate(survey.layers)
        ]
        # These run in every call of the model's `forward`, so they must issue no collective.
        rest = sorted(survey.called.difference([head], *(layer.calls for layer in survey.layers)))
        self._rest = gather(rest, outside, replace(partition, shard_unpaired=False))
        ties = definition.model.all_tied_weights_keys
        tied = ties.get(head_weight) == table or ties.get(table) == head_weight
        if definition.stored[head_weight].shape != definition.stored[table].shape:
            raise ValueError("its LM head and its embedding differ in shape")
        self._head: HeadPart | None = HeadPart(definition, embedding, tied=tied)

    @property
    def path(self) -> dict[str, str]:
        mlps = sum(layer.partial_sums for layer in self._fused.values())
        return {"fused": f"{len(self._fused)} of {len(self.layers)} layers and {mlps} MLPs"}

    def declared_name(self, stored: str) -> str:
        return self._names.declared(stored)

    def ignores(self, tensor: str) -> bool:
        return self._names.ignored(tensor)

    def keep_stage(self, placement: Placement, layers: range) -> None:
        stages = range(layers.start), layers, range(layers.stop, len(self.layers))
        with refusing(self._model_type), _on_one_thread():
            check_model(self._text, tuple(filter(None, stages)))
        self.layers, self._held = self.layers[layers.start : layers.stop], layers
        self._fused = {index: layer for index, layer in self._fused.items() if index in layers}
        join_runs(self._fused, layers)
        if not placement.embeds:
            self._embedding = None
        if not placement.samples:
            self._head = None

    def load_stage(self, loader: Loader, on_layer: Callable[[int], None]) -> None:
        device, definition = (
            loader.checkpoint.device,
            Definition(self._text, loader.checkpoint.dtype),
        )
        for name in definition.stored:
            definition.withhold(name, device)
        for name in definition.buffers:
            definition.put(name, definition.model.get_buffer(name).to(device))
        for child in self.children():
            child.load(loader)
            for tensors in child.find(OwnTensors):
                tensors.install(definition, loader)
            if child in self.layers:
                on_layer(self.layers.index(child) + 1)
        for part in self.find(Part):  # type: ignore[type-abstract]
            part.install(definition)
        attentions = [[*layer.find(PagedAttention)] for layer in self.layers]
        held = dict(zip(self._held, attentions, strict=True))
        self._driver = Driver(definition, self._survey, dict(held), self._fused, self._embedding)

    def _compile_layers(self) -> None:
        self._driver.compile()

    def embed(self, ids: Tensor) -> Carry:
        """Embedding is a part of the model's own `forward`, which reads the batch's ids."""
        return {}

    def embed_with_images(self, ids: Tensor, overlay: Overlay) -> Carry:
        return {}

    def forward(self, carry: Carry, batch: Batch, out: Carry) -> None:
        out["hidden"].copy_(self._driver.run(self._held, batch, carry.get("hidden")))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._driver.logits(hidden)
