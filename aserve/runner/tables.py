"""The running requests' state on the device: one row each."""

from collections.abc import Sequence

import numpy as np
import torch

from aserve.core.capacity import Capacity
from aserve.core.steps import RowAdmission, StepPlan
from aserve.kernels.sampling import reference as columns
from aserve.kernels.sampling.reference import SamplingState
from aserve.kernels.step_layout.reference import RowTables
from aserve.runner.device import lazy_zeros, upload
from aserve.runner.image_layout import ImageLayout

_COLDEST = 1e-5  # a lower temperature is greedy, which it would be but for overflow


class Tables:
    """One more row and one more page than the capacity: padding tokens use those."""

    def __init__(
        self, capacity: Capacity, vocabulary: int, device: torch.device, packs: Sequence[int] = ()
    ) -> None:
        """A stage that does not sample has a `vocabulary` of 0. `packs` is `CacheLayout.packs`."""
        self._device = device
        self.spare_row = capacity.rows
        self.images: ImageLayout | None = None  # set for a model that takes them
        rows, groups = capacity.rows + 1, capacity.page_tables
        # A row's tokens, page tables, settings and length lie side by side in one tensor, so that
        # a plan's changes are a single scatter.
        self._pages_at = _aligned(capacity.max_model_len)
        self._row_pages = _aligned(self._pages_at // capacity.page_size + 1)
        self._settings_at = self._pages_at + groups * self._row_pages
        self._length_at = self._settings_at + _aligned(columns.SETTINGS)
        self._width = _aligned(self._length_at + 1)
        self._cells = cells = lazy_zeros(
            rows, self._width, dtype=torch.int32, device=device, sparse=True
        )
        self.rows = RowTables(
            lengths=cells[:, self._length_at],
            tokens=cells[:, : self._pages_at],
            pages=cells[:, self._pages_at : self._settings_at].unflatten(1, (groups, -1)),
            page_size=capacity.page_size,
        )
        # A packed layer sees every page of the pool as several, of which it uses the first.
        self._page_scales = np.array([*packs] + [1] * (groups - len(packs)))
        for group, scale in enumerate(self._page_scales[: len(capacity.windows)]):
            self.rows.pages[self.spare_row, group] = capacity.pages * int(scale)
        width = max(vocabulary, 1)
        self.sampling = SamplingState(
            tokens=self.rows.tokens,
            settings=cells[:, self._settings_at :][:, : columns.SETTINGS],
            history=lazy_zeros(rows, width, dtype=torch.int32, device=device),
            bias=lazy_zeros(rows, width, dtype=torch.float32, device=device),
            allowed=lazy_zeros(rows, -(-width // 32), dtype=torch.int32, device=device),
            vocabulary=vocabulary,
        )

    def apply(self, plan: StepPlan) -> None:
        places, values = [], []
        for admission in plan.admissions:
            start = admission.row * self._width
            places.append(start + np.arange(len(admission.tokens)))
            values.append(np.array(admission.tokens))
            if self.sampling.vocabulary:
                places.append(start + self._settings_at + np.arange(columns.SETTINGS))
                values.append(self._prepare_sampling(admission))
        for writes, first, strides in (
            (plan.page_writes, self._pages_at, (self._width, self._row_pages, 1)),
            (plan.token_writes, 0, (self._width, 1)),
            (plan.length_writes, self._length_at, (self._width,)),
        ):
            if writes:  # each is its indices, and then its value
                table = np.array(writes)
                places.append(first + table[:, :-1] @ strides)
                scale = self._page_scales[table[:, 1]] if writes is plan.page_writes else 1
                values.append(table[:, -1] * scale)
        if places:
            both = upload(np.concatenate(places + values, dtype=np.int64), self._device).view(2, -1)
            self._cells.view(-1).index_copy_(0, both[0], both[1].int())

    def _prepare_sampling(self, admission: RowAdmission) -> np.ndarray:
        """Fill the row's history and bias if it needs them, and return its settings."""
        sampling, vocabulary = admission.sampling, self.sampling.vocabulary
        temperature = sampling.temperature if sampling.temperature >= _COLDEST else 0.0
        top_k = sampling.top_k if 0 < sampling.top_k < vocabulary else 0
        flags = columns.MASKED if sampling.masked else 0
        if temperature and (top_k or sampling.top_p < 1 or sampling.min_p):
            flags |= columns.FILTERED
        if sampling.penalized or sampling.min_tokens:
            flags |= columns.TRACKED
            history = upload(_history(admission, vocabulary), self._device)
            self.sampling.history[admission.row] = history
        if sampling.logit_bias:
            flags |= columns.BIASED
            bias = np.zeros(vocabulary, np.float32)
            biased = {id: value for id, value in sampling.logit_bias.items() if id < vocabulary}
            bias[list(biased)] = list(biased.values())
            self.sampling.bias[admission.row] = upload(bias, self._device)
        stops_from = admission.prompt_length + sampling.min_tokens
        seed = sampling.seed & 0xFFFFFFFF, sampling.seed >> 32
        whole = [flags, *seed, top_k, stops_from, len(admission.tokens)]
        real = [
            temperature, sampling.top_p, sampling.min_p, sampling.presence_penalty,
            sampling.frequency_penalty, max(sampling.repetition_penalty, 1 / columns.LARGEST_SCORE),
        ]  # fmt: skip
        bits = np.clip(real, -columns.LARGEST_SCORE, columns.LARGEST_SCORE).astype(np.float32)
        return np.concatenate([np.array(whole, np.uint32).view(np.int32), bits.view(np.int32)])


def _aligned(count: int) -> int:
    """Triton compiles anew for another alignment, so every context length gets the same one."""
    return -(-count // 16) * 16


def _history(admission: RowAdmission, vocabulary: int) -> np.ndarray:
    def counts(ids: list[int] | tuple[int, ...]) -> np.ndarray:
        return np.bincount(np.array(ids, np.int64), minlength=vocabulary)[:vocabulary]

    history: np.ndarray = counts(admission.tokens[admission.prompt_length :]) * columns.REPLIED
    history += (counts(admission.tokens[: admission.prompt_length]) > 0) * columns.PROMPTED
    history += (counts(admission.sampling.stop_token_ids) > 0) * columns.STOPS
    return history.astype(np.int32)
