"""Proposers make draft tokens on the device, at the end of a tail."""

from typing import Protocol

import numpy as np
from torch import Tensor

from aserve.core.steps import RowAdmission
from aserve.kernels.drafts.reference import LONGEST_DRAFT, NGRAM_STATE, Samples
from aserve.kernels.step_layout.reference import RowTables
from aserve.kernels.suite import Kernels
from aserve.runner.device import upload


class Proposer(Protocol):
    # At each piece's first sample: how many drafts are worth verifying, and then the drafts.
    proposals: Tensor

    def admit(self, admissions: list[RowAdmission]) -> None:
        """Forget the requests that had these rows."""

    def propose(self, samples: Samples, accepted: Tensor) -> None:
        """Write drafts to `proposals`, and to the token table after each row's last token."""


class NgramProposer:
    def __init__(self, kernels: Kernels, tables: RowTables, most_samples: int) -> None:
        self._propose_ngrams = kernels.propose_ngrams
        self._tables = tables
        self._state = tables.tokens.new_zeros(len(tables.tokens), NGRAM_STATE)
        self.proposals = tables.tokens.new_zeros(most_samples, 1 + LONGEST_DRAFT)

    def admit(self, admissions: list[RowAdmission]) -> None:
        rows = np.array([admission.row for admission in admissions])
        self._state.index_fill_(0, upload(rows, self._state.device), 0)

    def propose(self, samples: Samples, accepted: Tensor) -> None:
        self._propose_ngrams(samples, accepted, self._tables, self._state, self.proposals)
