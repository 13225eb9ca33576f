"""Masks of allowed tokens, for requests with a grammar, `allowed_token_ids` or `bad_words`.

A worker process computes them, and a step waits for it only briefly. A request whose mask is late
gets one that allows nothing. Its sample is then void, its length stays, and its next step tries
again. So a slow grammar delays only its own request.

A piece with drafts has a mask for each sample, which follows the drafts before that sample. The
worker stops at a draft that is not allowed, or when it has spent too long. The samples from there
on are void too, so the piece ends before them.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from aserve.comm.tensor_group import TensorGroup
from aserve.core.steps import RowAdmission, StepPlan
from aserve.runner.device import download, upload
from aserve.runner.mask_client import MaskClient
from aserve.runner.mask_worker import MaskJob
from aserve.runner.pending import PendingStep

_WAIT = 0.005  # seconds that a step waits for masks, at most
_WAIT_ALONE = 0.02  # the same where it has nothing else to sample
_WORKER_DIED = "The process that computes token masks has died, perhaps for lack of memory."


@dataclass(slots=True)
class _MaskedRow:
    row: int
    ticket: int | None = None  # of the job that the worker has yet to answer
    slow: bool = False  # its last mask outlasted the wait, so no step waits for its next one
    failure: str | None = None
    sampled_in: tuple[PendingStep, int] | None = None  # a piece that the worker has yet to see
    drafts: Sequence[int] = ()  # of its last job
    masks: int = 0  # that the worker made for that job

    def masks_for(self, drafts: list[int]) -> int:
        """How many of them hold. A late job's drafts were an earlier step's, and may differ."""
        same = [old == new for old, new in zip(self.drafts, drafts, strict=False)]
        return min(self.masks, 1 + [*same, False].index(False))


class TokenMasks:
    """A stage's first rank `decides` which masks are ready. The others must sample alike."""

    def __init__(
        self, folder: str, vocabulary: int, allowed: Tensor, group: TensorGroup, *, decides: bool
    ) -> None:
        self._folder = folder
        self._vocabulary = vocabulary
        self._allowed = allowed
        self._group = group
        self._decides = decides
        self._rows: dict[int, _MaskedRow] = {}
        self._asked: dict[int, _MaskedRow] = {}  # by ticket
        self._tickets = count()
        self._worker: MaskClient | None = None  # started for the first request that needs it
        self._fetched: tuple[Tensor, torch.cuda.Event | None] | None = None

    def admit(self, admissions: list[RowAdmission]) -> None:
        jobs = []
        for admission in admissions:
            self._rows.pop(admission.row, None)
            if admission.sampling.masked:
                self._rows[admission.row] = masked = _MaskedRow(admission.row)
                if self._decides:
                    jobs.append(self._job(masked, admission.tokens[admission.prompt_length :], []))
                    jobs[-1].sampling = admission.sampling
        self._send(jobs)

    def need_drafts(self, plan: StepPlan) -> bool:
        return bool(plan.drafts) and self._decides and not self._rows.keys().isdisjoint(plan.rows)

    def fetch_drafts(self, ids: Tensor) -> None:
        """Queue a copy of the step's token ids, which `write` reads while the forward pass runs."""
        fetched = download(ids)
        self._fetched = fetched, torch.cuda.current_stream().record_event() if ids.is_cuda else None

    def write(self, plan: StepPlan, step: PendingStep) -> None:
        """Queue the masks of this step's samples.

        That needs the previous step's tokens, so call it once this step's forward pass is queued.
        """
        due = {}
        for piece, first in zip(plan.sampled, step.firsts, strict=True) if self._rows else ():
            if masked := self._rows.get(plan.rows[piece]):
                due[range(first, first + (plan.counts[piece] if plan.drafts else 1))] = masked
        if not due:
            return
        samples = np.array([sample for piece in due for sample in piece])
        words = np.zeros((len(samples), self._allowed.shape[1]), np.uint32)
        if self._decides:
            self._collect(due, self._step_ids(), step, words)
        masks = upload(words.view(np.int32), self._allowed.device)
        self._group.broadcast(masks)
        self._allowed.index_copy_(0, upload(samples, masks.device), masks)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def _step_ids(self) -> list[int]:
        """By sample, the token that it follows. A step with no drafts has fetched none."""
        if self._fetched is None:
            return []
        (ids, copied), self._fetched = self._fetched, None
        if copied is not None:
            copied.synchronize()
        return ids.tolist()

    def _collect(
        self, due: dict[range, _MaskedRow], ids: list[int], step: PendingStep, words: np.ndarray
    ) -> None:
        """`due` is keyed by each piece's samples, and `words` has a line for each of those."""
        jobs, drafts = [], [ids[piece.start + 1 : piece.stop] for piece in due]
        for masked, own in zip(due.values(), drafts, strict=True):
            if masked.sampled_in is not None and masked.failure is None:
                earlier, first = masked.sampled_in
                jobs.append(self._job(masked, earlier.tokens(first), own))
                masked.sampled_in = None
        self._send(jobs)
        self._await_masks([*due.values()], alone=len(due) == len(step.firsts))
        line = 0
        for (piece, masked), own in zip(due.items(), drafts, strict=True):
            if masked.failure is not None:
                step.failures[piece.start] = masked.failure
            elif masked.ticket is not None:
                step.deferred.add(piece.start)
            else:
                assert self._worker is not None
                ready = masked.masks_for(own)
                words[line : line + ready] = self._worker.masks[masked.row, :ready]
                masked.sampled_in = step, piece.start
            line += len(piece)

    def _await_masks(self, due: list[_MaskedRow], *, alone: bool) -> None:
        started, left = time.monotonic(), 0.0
        while self._worker is not None and left >= 0:
            self._receive(self._worker, left)
            late = [masked for masked in due if masked.ticket is not None]
            if alone and len(late) == len(due):
                left = started + _WAIT_ALONE - time.monotonic()
            elif any(not masked.slow for masked in late):
                left = started + _WAIT - time.monotonic()
            else:
                break
        for masked in due:
            masked.slow |= masked.ticket is not None

    def _receive(self, worker: MaskClient, seconds: float) -> None:
        try:
            for reply in worker.receive(seconds):
                masked = self._asked.pop(reply.ticket)
                masked.ticket, masked.masks, masked.failure = None, reply.masks, reply.failure
                masked.slow = reply.seconds > _WAIT / 2
        except EOFError:
            self.close()
            self._asked.clear()
            for masked in self._rows.values():
                masked.ticket, masked.failure = None, _WORKER_DIED

    def _job(self, masked: _MaskedRow, tokens: list[int], drafts: list[int]) -> MaskJob:
        masked.ticket, masked.drafts = next(self._tickets), drafts
        self._asked[masked.ticket] = masked
        return MaskJob(masked.ticket, masked.row, tokens, drafts)

    def _send(self, jobs: list[MaskJob]) -> None:
        if jobs:
            # The device's masks are indexed by sample, but there are as many as there are rows.
            rows = len(self._allowed)
            self._worker = self._worker or MaskClient(self._folder, self._vocabulary, rows)
            self._worker.send(jobs)
