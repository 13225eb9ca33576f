"""What images change in a step: some tokens' embeddings, rotary positions and attention."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from aserve.core.capacity import Capacity
from aserve.core.images import ImageSpan, ImageSupport
from aserve.core.steps import StepPlan
from aserve.kernels.batch import Batch, Lookahead, Overlay
from aserve.layers.mixer import PagedCache
from aserve.models.sharded import ShardedModel
from aserve.runner.device import lazy_zeros, upload
from aserve.runner.shapes import Shape


class ImageLayout:
    """Everything is written before the step's graph, into buffers that the graph reads.

    With three-axis positions an image takes fewer positions than tokens, so the text after it is
    rotated for its index plus a negative *shift*. An image's own tokens are sent to spare rows at
    the end of the table of angles, which are filled in for each step. So no kernel knows of axes.
    """

    def __init__(
        self,
        support: ImageSupport,
        sharded: ShardedModel,
        capacity: Capacity,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._support, self._device, self._first_spare = support, device, capacity.max_model_len
        self._spans: dict[int, list[ImageSpan]] = {}  # by row
        tokens = capacity.step_tokens
        # By token: whether it is an image's, how far it sees ahead, and what it adds to its row's
        # shift. Each list is aligned, or Triton would compile anew.
        self._by_token = torch.zeros(3, -(-tokens // 16) * 16, dtype=torch.int32, device=device)
        self._written = False
        self._row_shifts = torch.zeros(capacity.rows + 1, dtype=torch.int32, device=device)
        self._vectors = None
        if sharded.placement.embeds:
            width = sharded.model.hidden_size * (1 + support.added_layers)
            self._vectors = lazy_zeros(tokens, width, dtype=dtype, device=device)
        owners = (each for module in sharded.modules for each in module.find(PagedCache))
        tables = {id(each.angles): each.angles for each in owners if support.rotary_axes}
        self._angles = [(each, self._axes_of(each)) for each in tables.values() if each is not None]

    @staticmethod
    def spare_positions(support: ImageSupport | None, capacity: Capacity) -> int:
        return capacity.step_tokens if support and support.rotary_axes else 0

    def admit(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            shift = self._shift(admission.image_spans)
            if shift != self._shift(self._spans.get(admission.row, [])):
                self._row_shifts[admission.row].fill_(shift)
            self._spans[admission.row] = admission.image_spans

    def write(self, plan: StepPlan, embeddings: Mapping[str, Tensor]) -> None:
        if not plan.has_images:
            if self._written:  # even a decode may run in a prefill's graph, beside another group
                self._by_token.zero_()
                self._written = False
            return
        lists = np.zeros(self._by_token.shape, np.int32)
        is_image, ahead, shifts = lists
        axes = np.zeros((3, sum(plan.counts)), np.int64)
        for row, start, token, count in self._pieces(plan):
            spans, positions = self._spans[row], np.arange(start, start + count)
            before, final = 0, self._shift(spans)
            shifts[token : token + count] = -final
            for span in spans:
                low, high = max(span.start, start), min(span.end, start + count)
                origin, before = span.start + before, before + self._shift([span])
                shifts[token : token + count][positions >= span.end] = before - final
                if low >= high:
                    continue
                at, within = np.arange(low, high) + token - start, np.arange(low, high) - span.start
                is_image[at], ahead[at] = 1, span.end - span.start - 1 - within
                if self._vectors is not None:
                    own = embeddings[span.digest].narrow(0, span.offset + within[0], len(at))
                    self._vectors.narrow(0, at[0], len(at)).copy_(own)
                if span.columns:
                    axes[:, at] = origin + np.stack([0 * within, *divmod(within, span.columns)])
                    shifts[at] = self._first_spare + at - (span.start + within) - final
        self._by_token.copy_(upload(lists, self._device))
        self._written = True
        for table, axis_by_column in self._angles:
            positions_by_column = upload(axes, self._device)[axis_by_column].T
            table[self._first_spare :][: axes.shape[1]] = table.gather(0, positions_by_column)

    def annotate(self, batch: Batch, shape: Shape, rows: Tensor) -> None:
        """A part of the forward pass's graph. Only a prefill's has images' tokens."""
        _, ahead, shifts = self._by_token[:, : shape.tokens]
        prefill, two_way = shape.kind == "prefill", self._support.two_way
        if self._support.rotary_axes:
            rotary = batch.groups[0].rotary_positions + self._row_shifts.index_select(0, rows)
            rotary = rotary + shifts if prefill else rotary
            for group in batch.groups:
                group.rotary_positions = rotary
        if prefill and two_way:
            for group in batch.groups:
                group.lookahead = Lookahead(ahead, windowed_only=two_way == "windowed")

    def overlay(self, shape: Shape) -> Overlay | None:
        """For the model alone. A drafter has embeddings of its own."""
        if shape.kind != "prefill" or self._vectors is None:
            return None
        first, *added = self._vectors[: shape.tokens].chunk(1 + self._support.added_layers, 1)
        return Overlay(self._by_token[0, : shape.tokens].bool(), first, tuple(added))

    def _pieces(self, plan: StepPlan) -> Iterator[tuple[int, int, int, int]]:
        """Those that begin before their last image ends: (row, start, first token, count)."""
        firsts = accumulate(plan.counts, initial=0)
        for row, start, token, count in zip(
            plan.rows, plan.starts, firsts, plan.counts, strict=False
        ):
            if (spans := self._spans[row]) and start < spans[-1].end:
                yield row, start, token, count

    def _shift(self, spans: list[ImageSpan]) -> int:
        """An image takes as many positions as its longer side has tokens."""
        sizes = ((span.end - span.start, span.columns) for span in spans if span.columns)
        return sum(max(columns, count // columns) - count for count, columns in sizes)

    def _axes_of(self, angles: Tensor) -> Tensor:
        """A table holds cosines and then sines. A drafter's may have another width."""
        axes = np.resize(self._support.rotary_axes, angles.shape[1] // 2)
        return upload(np.tile(axes, 2), self._device)
