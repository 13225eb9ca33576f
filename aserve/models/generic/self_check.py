"""Hold a packed, chunked and cached run of a model against its own plain forward pass.

Some models run without error and are wrong, because they keep state outside attention, ignore the
positions that they are given, or do not pass on all that their attention depends on.
"""

from functools import lru_cache, partial
from itertools import accumulate, chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from aserve.kernels.batch import AttentionMetadata, Batch, Piece
from aserve.layers.mixer import PagedCache
from aserve.layers.module import Module
from aserve.layers.partition import Partition
from aserve.models.generic.attention import PagedAttention
from aserve.models.generic.driver import Driver
from aserve.models.generic.fused import build_fused, join_runs
from aserve.models.generic.survey import survey_model
from aserve.models.generic.synthetic import TOKEN_IDS, synthetic_loader, synthetic_model

_LENGTH = 11
# Each step has a piece of each of two texts: a chunk of a prompt, or a decode.
_STEPS = (range(0, 6), range(0, 2)), (range(6, 7), range(2, 10)), (range(7, 11), range(10, 11))
_TOLERANCE = 1e-3  # of the logits' spread
_DRAWS = 3  # of texts. Rounding may tip a router's choice in one, but a fault shows in all
_HOST_READS = {
    "item", "tolist", "numpy", "nonzero", "argwhere", "masked_select", "unique", "equal",
    "allclose", "__bool__", "__int__", "__float__", "__index__", "__contains__",
}  # fmt: skip


class _NoHostReads(TorchFunctionMode):
    """They cannot be part of a CUDA graph, and they let one request's values steer a whole step."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _HOST_READS:
            raise ValueError("its forward pass reads a tensor's values on the host")
        return func(*args, **kwargs or {})


@lru_cache(maxsize=4)
@torch.no_grad()
def check_model(text: str, stages: tuple[range, ...]) -> None:
    if not any(_agrees(text, stages, draw) for draw in range(_DRAWS)):
        if len(stages) > 1:
            check_model(text, (range(stages[-1].stop),))
            raise ValueError("its layers pass on more than hidden states, so pp cannot divide them")
        raise ValueError(
            "with a paged cache, its logits are not those of its own forward pass. It keeps state "
            "outside attention, or does not take its positions as given"
        )


def _agrees(text: str, stages: tuple[range, ...], draw: int) -> bool:
    survey, definition = survey_model(text), synthetic_model(text)
    ids = min(TOKEN_IDS, definition.config.vocab_size)
    texts = torch.randint(ids, (2, _LENGTH), generator=torch.Generator().manual_seed(draw))
    wanted = torch.cat([definition.model(input_ids=each[None]).logits for each in texts])
    if wanted.shape[2] != definition.config.vocab_size:
        raise ValueError("it has another number of logits than its vocab_size")
    look_up = partial(F.embedding, weight=definition.modules[definition.embedding_name].weight)
    taken_over = {*survey.called, definition.embedding_name}
    for name in definition.stored:
        if name.rpartition(".")[0] in taken_over:
            definition.withhold(name, wanted.device)
    fused = build_fused(survey, definition, Partition(), lambda name: Module())
    loader = synthetic_loader(definition)
    for stage in stages:
        join_runs(fused, stage)
    attentions = {
        index: [] if index in fused else [*map(PagedAttention, layer.attentions.values())]
        for index, layer in enumerate(survey.layers)
    }
    for module in chain(fused.values(), *attentions.values()):
        module.load(loader)
        for each in module.find(PagedCache):
            each.attach(torch.zeros(2 * _LENGTH, *each.cache_spec.slot), 0, _LENGTH)
    driver = Driver(definition, survey, dict(attentions), fused, look_up)
    got = torch.empty_like(wanted)
    for step in _STEPS:
        batch, hidden = _batch(texts, step), None
        with _NoHostReads():
            for layers in stages:
                hidden = driver.run(layers, batch, hidden)
            assert hidden is not None
            logits = driver.logits(hidden)
        got.flatten(0, 1)[batch.groups[0].slots] = logits
    return bool((got - wanted).abs().max() <= _TOLERANCE * wanted.std())


def _batch(texts: Tensor, step: tuple[range, ...]) -> Batch:
    """Each text has one page."""
    pages, ends = torch.arange(texts.numel()).view_as(texts), accumulate(map(len, step))
    pieces = [
        Piece(slice(end - len(span), end), page[: span.stop])
        for page, span, end in zip(pages, step, ends, strict=True)
    ]
    slots = torch.cat([page[list(span)] for page, span in zip(pages, step, strict=True)])
    positions, table = slots % _LENGTH, torch.arange(len(texts))[:, None]
    metadata = AttentionMetadata(positions, positions, slots, table, _LENGTH, pieces)
    return Batch([metadata], texts.flatten()[slots])
