"""The running requests' state on the device: a row each, changed only by step plans."""

import numpy as np
import torch

from aserve.core.sampling import Sampling
from aserve.core.steps import Admission, Capacity, StepPlan
from aserve.kernels.sampling import reference as columns
from aserve.kernels.sampling.reference import SamplingState
from aserve.runner.device import untouched, upload

_COLDEST = 1e-5  # a lower temperature is greedy, which it would be but for overflow


class Tables:
    """One more row and one more page than the capacity: padding tokens use those."""

    def __init__(self, capacity: Capacity, vocabulary: int, device: torch.device) -> None:
        """A stage that does not sample has a `vocabulary` of 0."""
        self._device = device
        self.spare_row = capacity.rows
        rows = capacity.rows + 1
        # Tokens, pages and settings lie side by side, so that a plan is a single scatter.
        self._pages_at = _aligned(capacity.max_model_len)
        self._settings_at = self._pages_at + _aligned(self._pages_at // capacity.page_size + 1)
        self._width = self._settings_at + _aligned(columns.SETTINGS)
        self._cells = untouched(rows, self._width, dtype=torch.int32, device=device)
        self.tokens = self._cells[:, : self._pages_at]
        self.pages = self._cells[:, self._pages_at : self._settings_at]
        self.pages[self.spare_row, 0] = capacity.pages
        width = max(vocabulary, 1)
        self.sampling = SamplingState(
            tokens=self.tokens,
            settings=self._cells[:, self._settings_at :][:, : columns.SETTINGS],
            history=untouched(rows, width, dtype=torch.int32, device=device),
            bias=untouched(rows, width, dtype=torch.float32, device=device),
            allowed=untouched(rows, -(-width // 32), dtype=torch.int32, device=device),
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
        for offset, writes in ((self._pages_at, plan.page_writes), (0, plan.token_writes)):
            if writes:
                rows, indices, written = np.array(writes).T
                places.append(rows * self._width + offset + indices)
                values.append(written)
        if places:
            both = upload(np.concatenate(places + values, dtype=np.int64), self._device).view(2, -1)
            self._cells.view(-1).index_copy_(0, both[0], both[1].int())

    def _prepare_sampling(self, admission: Admission) -> np.ndarray:
        """Fill the row's history and bias if it needs them, and return its settings."""
        sampling, vocabulary = admission.sampling, self.sampling.vocabulary
        temperature = sampling.temperature if sampling.temperature >= _COLDEST else 0.0
        top_k = sampling.top_k if 0 < sampling.top_k < vocabulary else 0
        flags = columns.MASKED if sampling.grammar is not None else 0
        if temperature and (top_k or sampling.top_p < 1 or sampling.min_p):
            flags |= columns.FILTERED
        if _needs_history(sampling):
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
        whole = [flags, sampling.seed & 0xFFFFFFFF, sampling.seed >> 32, top_k, stops_from]
        real = [
            temperature, sampling.top_p, sampling.min_p, sampling.presence_penalty,
            sampling.frequency_penalty, max(sampling.repetition_penalty, 1 / columns.LARGEST_SCORE),
        ]  # fmt: skip
        bits = np.clip(real, -columns.LARGEST_SCORE, columns.LARGEST_SCORE).astype(np.float32)
        return np.concatenate([np.array(whole, np.uint32).view(np.int32), bits.view(np.int32)])


def _aligned(count: int) -> int:
    """Triton compiles anew for another alignment, so every window gets the same."""
    return -(-count // 16) * 16


def _needs_history(sampling: Sampling) -> bool:
    penalized = sampling.presence_penalty or sampling.frequency_penalty
    return bool(penalized or sampling.repetition_penalty != 1 or sampling.min_tokens)


def _history(admission: Admission, vocabulary: int) -> np.ndarray:
    def counts(ids: list[int] | tuple[int, ...]) -> np.ndarray:
        return np.bincount(np.array(ids, np.int64), minlength=vocabulary)[:vocabulary]

    history: np.ndarray = counts(admission.tokens[admission.prompt_length :]) * columns.REPLIED
    history += (counts(admission.tokens[: admission.prompt_length]) > 0) * columns.PROMPTED
    history += (counts(admission.sampling.stop_token_ids) > 0) * columns.STOPS
    return history.astype(np.int32)
