"""Masks of allowed tokens, for requests with a grammar, `allowed_token_ids` or `bad_words`.

A worker process computes them, and a step waits for it only briefly. A request whose mask is late
gets one that allows nothing. Its sample is then void, its length stays, and its next step tries
again. So a slow grammar delays only its own request.
"""

import time
from dataclasses import dataclass
from itertools import count

import numpy as np
from torch import Tensor

from aserve.comm.tensor_group import TensorGroup
from aserve.core.steps import RowAdmission, StepPlan
from aserve.runner.device import upload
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
    sampled_in: tuple[PendingStep, int] | None = None  # a token that the worker has yet to see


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

    def admit(self, admissions: list[RowAdmission]) -> None:
        jobs = []
        for admission in admissions:
            self._rows.pop(admission.row, None)
            if admission.sampling.masked:
                self._rows[admission.row] = masked = _MaskedRow(admission.row)
                if self._decides:
                    jobs.append(self._job(masked, admission.tokens[admission.prompt_length :]))
                    jobs[-1].sampling = admission.sampling
        self._send(jobs)

    def write(self, plan: StepPlan, step: PendingStep) -> None:
        """Queue the masks of this step's samples.

        That needs the previous step's tokens, so call it once this step's forward pass is queued.
        """
        pieces = zip(plan.sampled, step.firsts, strict=True) if self._rows else ()
        due = {first: m for piece, first in pieces if (m := self._rows.get(plan.rows[piece]))}
        if not due:
            return
        words = np.zeros((len(due), self._allowed.shape[1]), np.uint32)
        if self._decides:
            self._collect(due, step, words)
        masks = upload(words.view(np.int32), self._allowed.device)
        self._group.broadcast(masks)
        rows = np.array([masked.row for masked in due.values()])
        self._allowed.index_copy_(0, upload(rows, masks.device), masks)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()
            self._worker = None

    def _collect(self, due: dict[int, _MaskedRow], step: PendingStep, words: np.ndarray) -> None:
        jobs = []
        for masked in due.values():
            if masked.sampled_in is not None and masked.failure is None:
                earlier, sample = masked.sampled_in
                jobs.append(self._job(masked, [earlier.token(sample)]))
                masked.sampled_in = None
        self._send(jobs)
        self._await_masks([*due.values()], alone=len(due) == len(step.firsts))
        for line, (sample, masked) in zip(words, due.items(), strict=True):
            if masked.failure is not None:
                step.failures[sample] = masked.failure
            elif masked.ticket is not None:
                step.deferred.add(sample)
            else:
                assert self._worker is not None
                line[:] = self._worker.masks[masked.row]
                masked.sampled_in = step, sample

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
                masked.ticket, masked.failure = None, reply.failure
                masked.slow = reply.seconds > _WAIT / 2
        except EOFError:
            self.close()
            self._asked.clear()
            for masked in self._rows.values():
                masked.ticket, masked.failure = None, _WORKER_DIED

    def _job(self, masked: _MaskedRow, tokens: list[int]) -> MaskJob:
        masked.ticket = next(self._tickets)
        self._asked[masked.ticket] = masked
        return MaskJob(masked.ticket, masked.row, tokens)

    def _send(self, jobs: list[MaskJob]) -> None:
        if jobs:
            rows = len(self._allowed)
            self._worker = self._worker or MaskClient(self._folder, self._vocabulary, rows)
            self._worker.send(jobs)
