"""Run step plans against one cache. On a GPU nothing here waits for the device."""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from aserve.core.messages import Load
from aserve.core.steps import Admission, Capacity, StepPlan
from aserve.layers.parts import Parts
from aserve.models.stage import ModelStage
from aserve.runner.device import download, untouched, upload
from aserve.runner.grammar import Grammars
from aserve.runner.graphs import Buckets, Graphs
from aserve.runner.inputs import Shape, StepInputs, count_decodes
from aserve.runner.link import StageLink
from aserve.runner.logprobs import rank_tokens, score_prompt
from aserve.runner.pending import PendingStep
from aserve.runner.tables import Tables

_TRIMMED_FROM = 512  # tokens; fewer take little longer than reading the weights


class Executor:
    """A step has two parts, each a graph: the body runs the layers, and the tail samples."""

    def __init__(self, load: Load, parts: Parts, model: ModelStage, capacity: Capacity) -> None:
        device, dtype = parts.weights.device, parts.weights.dtype
        self._device = device
        self._model = model
        self._group = parts.group
        self._sample = parts.kernels.sample
        self._compiled = load.options.compile
        self._vocabulary = min(load.tokenizer_size, load.config.vocab_size) if model.head else 0
        slots = (capacity.pages + 1) * capacity.page_size
        caches = [
            untouched(slots, *s.slot, dtype=s.dtype, device=device) for s in model.cache_specs
        ]
        model.attach(caches, capacity.max_model_len)
        self._tables = Tables(capacity, self._vocabulary, device)
        latent = dtype if load.config.latent else None
        self._inputs = StepInputs(capacity, self._tables, caches[0].shape[2], device, latent=latent)
        self._grammars = Grammars(
            Path(load.folder), self._vocabulary, self._tables.sampling.allowed
        )
        self._reporting: dict[int, Admission] = {}  # the rows that want more than one logprob
        tokens, rows = capacity.step_tokens, min(capacity.rows, capacity.step_tokens)
        self._hidden = untouched(tokens, load.config.hidden_size, dtype=dtype, device=device)
        self._picks = untouched(2, rows, dtype=torch.int32, device=device)
        graphed = device.type == "cuda" and not load.options.enforce_eager
        self.graphs = Graphs() if graphed else None
        padded = device.type == "cuda"  # with graphs or not, kernels are compiled for a step's size
        self._eager_sizes = padded and not graphed
        self._row_buckets = Buckets(1, rows, 8, padded=padded)
        self._token_buckets = Buckets(16, tokens, 64, padded=padded)

    def rehearse(self, *, largest: bool) -> None:
        """Run every kernel on padding alone, so that the first request finds them loaded."""
        tokens, rows = self._token_buckets.sizes[-1], self._row_buckets.sizes[-1]
        if not largest:
            tokens, rows = min(tokens, 4), 1
        for shape in Shape(tokens, True), Shape(1, False):
            self._pad(shape.tokens)
            with self._group.checked():
                self._body(shape, whole=True)
                if self._model.head is not None:
                    self._tail(rows)
        for shape in self._shapes() if self._eager_sizes and not largest else ():
            self._pad(shape.tokens)
            self._body(shape)
            if self._model.head is not None and not shape.prefills:
                self._tail(shape.tokens)

    def capture(self, progress: Callable[[int, int], None]) -> None:
        assert self.graphs is not None
        shapes = self._shapes()
        # The largest first, so that the others fit in the memory that it leaves.
        for done, shape in enumerate(sorted(shapes, reverse=True)):
            if self._compiled:  # a new size may compile, which must not happen during a capture
                self._pad(shape.tokens)
                self._body(shape)
            self.graphs.capture(shape, partial(self._body, shape))
            if self._model.head is not None and not shape.prefills:
                self.graphs.capture(shape.tokens, partial(self._tail, shape.tokens))
            progress(done + 1, len(shapes))

    def launch(self, plan: StepPlan, link: StageLink | None) -> PendingStep:
        model, step = self._model, PendingStep(plan.number)
        tokens = sum(plan.counts)
        prefills = count_decodes(plan) < len(plan.counts)
        shape = Shape(
            (self._token_buckets if prefills else self._row_buckets).fit(tokens), prefills
        )
        self._tables.apply(plan)
        self._inputs.write(plan, shape.tokens)
        if link is not None and model.embedding is None:
            link.receive(self._hidden[:tokens])
        if self.graphs is None or (plan.scored and self._trims(shape)):
            self._body(shape, whole=bool(plan.scored))
        else:
            self.graphs.replay(shape)
        if model.head is not None:
            self._admit(plan.admissions)
            self._score_prompts(plan, step)
            self._sample_tokens(plan, step)
        elif link is not None:
            link.send(self._hidden[:tokens])
        if self._device.type == "cuda":
            step.fault = self._group.watch()
            step.done = torch.cuda.Event()
            step.done.record()
        return step

    def _shapes(self) -> list[Shape]:
        shapes = [Shape(size, True) for size in self._token_buckets.sizes]
        return shapes + [Shape(size, False) for size in self._row_buckets.sizes]

    def _admit(self, admissions: list[Admission]) -> None:
        for admission in admissions:
            self._grammars.admit(admission)
            self._reporting.pop(admission.row, None)
            if admission.sampling.top_logprobs or admission.sampling.prompt_logprobs is not None:
                self._reporting[admission.row] = admission

    def _sample_tokens(self, plan: StepPlan, step: PendingStep) -> None:
        if not (samples := self._row_buckets.fit(len(plan.sampled))):
            return
        self._grammars.constrain(plan, step)
        for index, piece in enumerate(plan.sampled if self._reporting else ()):
            admission = self._reporting.get(plan.rows[piece])
            if admission is not None and admission.sampling.top_logprobs:
                step.wanted[index] = admission.sampling.top_logprobs
        if step.wanted:  # the logits do not outlive a graph
            chosen = upload(np.array(list(step.wanted)), self._device)
            logits = self._tail(samples).index_select(0, chosen)
            step.ranking = rank_tokens(logits, max(step.wanted.values()), self._vocabulary)
        elif self.graphs is None:
            self._tail(samples)
        else:
            self.graphs.replay(samples)
        step.picks, step.samples = download(self._picks), len(plan.sampled)

    def _score_prompts(self, plan: StepPlan, step: PendingStep) -> None:
        assert self._model.head is not None
        firsts = [0, *accumulate(plan.counts)] if plan.scored else []
        for piece in plan.scored:
            row, start = plan.rows[piece], plan.starts[piece] + 1
            admission = self._reporting[row]
            count = min(plan.counts[piece], admission.prompt_length - start)
            hidden = self._hidden[firsts[piece] :][:count]
            successors = self._tables.tokens[row, start : start + count]
            wanted = admission.sampling.prompt_logprobs or 0
            step.scored.append(
                score_prompt(self._model.head, hidden, successors, start, wanted, self._vocabulary)
            )

    def _trims(self, shape: Shape) -> bool:
        """Whether the step is so large that the model's last MLP takes sampled tokens alone."""
        large = shape.tokens >= max(2 * self._row_buckets.sizes[-1], _TRIMMED_FROM)
        return large and self._model.head is not None and not self._compiled

    def _body(self, shape: Shape, *, whole: bool = False) -> None:
        batch = self._inputs.batch(shape)
        x = hidden = self._hidden[: shape.tokens]
        if self._model.embedding is not None:
            x = self._model.embedding(self._tables.tokens[batch.rows, batch.positions])
        kept = None
        if self._trims(shape) and not whole:
            kept, _, _ = self._inputs.sampled(self._row_buckets.sizes[-1])
        self._model.run_layers(x, batch, hidden, kept)

    def _tail(self, samples: int) -> Tensor:
        assert self._model.head is not None
        indices, rows, positions = self._inputs.sampled(samples)
        logits = self._model.head(self._hidden.index_select(0, indices))
        self._sample(logits, rows, positions, self._tables.sampling, self._picks)
        return logits

    def _pad(self, tokens: int) -> None:
        rows = [self._tables.spare_row]
        count = 1 if self._device.type == "cuda" else tokens  # the reference knows no padding
        plan = StepPlan(number=-1, rows=rows, starts=[0], counts=[count])
        self._inputs.write(plan, tokens)
