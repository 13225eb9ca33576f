"""Which tokens each constrained request may sample next, by llguidance."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from aserve.core.steps import Admission, StepPlan
from aserve.runner.device import upload
from aserve.runner.pending import PendingStep

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_UNSAMPLED = "<|never sampled|>"


@dataclass(slots=True)
class _Constraint:
    matcher: "LLMatcher"
    stops: tuple[int, ...]
    sampled_in: tuple[PendingStep, int] | None = None  # a token that the matcher has yet to see


class Grammars:
    def __init__(self, folder: Path, vocabulary: int, allowed: Tensor) -> None:
        self._folder = folder
        self._vocabulary = vocabulary
        self._allowed = allowed
        self._constraints: dict[int, _Constraint] = {}  # by row

    def admit(self, admission: Admission) -> None:
        sampling = admission.sampling
        self._constraints.pop(admission.row, None)
        if sampling.grammar is not None:
            from llguidance import LLMatcher

            matcher = LLMatcher(self._tokenizer, sampling.grammar, log_level=0)
            matcher.consume_tokens(admission.tokens[admission.prompt_length :])
            self._constraints[admission.row] = _Constraint(matcher, sampling.stop_token_ids)

    def constrain(self, plan: StepPlan, step: PendingStep) -> None:
        """Write the masks for this step's samples.

        That waits for the step before, so call it with this step's layers already queued.
        """
        if not self._constraints:
            return
        rows, masks = [], []
        for index, piece in enumerate(plan.sampled):
            if constraint := self._constraints.get(plan.rows[piece]):
                rows.append(plan.rows[piece])
                masks.append(self._next_mask(constraint))
                constraint.sampled_in = step, index
                if constraint.matcher.is_error():
                    reason = constraint.matcher.get_error().partition("\n")[0]
                    step.failures[index] = f"The grammar could not be followed: {reason[:300]}"
        if rows:
            device = self._allowed.device
            words = upload(np.stack(masks).view(np.int32), device)
            self._allowed.index_copy_(0, upload(np.array(rows), device), words)

    def _next_mask(self, constraint: _Constraint) -> np.ndarray:
        matcher = constraint.matcher
        if constraint.sampled_in is not None:
            step, index = constraint.sampled_in
            if (token := step.token(index)) not in constraint.stops:
                matcher.consume_token(token)
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint32)[: self._allowed.shape[1]].copy()
        for stop in constraint.stops:  # where the reply is whole, and nowhere else
            if stop < self._vocabulary:
                bit = np.uint32(1 << stop % 32)
                word = mask[stop // 32]
                mask[stop // 32] = word | bit if matcher.is_accepting() else word & ~bit
        return mask

    @cached_property
    def _tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer
        from tokenizers import Tokenizer

        # Each request has its own stop tokens, so llguidance's is one that is never sampled.
        tokenizer = Tokenizer.from_str((self._folder / "tokenizer.json").read_text("utf-8-sig"))
        tokenizer.add_special_tokens([_UNSAMPLED])
        unsampled = tokenizer.token_to_id(_UNSAMPLED)
        assert unsampled is not None
        size = max(self._vocabulary, unsampled + 1)
        return LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=unsampled)
