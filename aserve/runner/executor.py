"""Run step plans against one KV cache: inputs, a forward pass, and on the last stage a tail."""

from collections.abc import Callable

import torch

from aserve.comm.expert_group import ExpertGroup
from aserve.core.capacity import Capacity
from aserve.core.messages import Load
from aserve.core.steps import StepPlan
from aserve.layers.loader import Loader
from aserve.layers.recurrent import RecurrentMixer
from aserve.models.sharded import ShardedModel
from aserve.runner.adapters import Adapters
from aserve.runner.cache import allocate_cache
from aserve.runner.deferred_graphs import DeferredGraphs
from aserve.runner.device import choose_cache_dtype, lazy_zeros
from aserve.runner.draft_rounds import DraftRounds
from aserve.runner.drafter_proposer import DrafterProposer
from aserve.runner.forward import Forward
from aserve.runner.graphs import Graphs
from aserve.runner.image_encoder import ImageEncoder
from aserve.runner.image_layout import ImageLayout
from aserve.runner.inputs import StepInputs
from aserve.runner.link import StageLink
from aserve.runner.masks import TokenMasks
from aserve.runner.ngram_proposer import NgramProposer
from aserve.runner.pending import PendingStep
from aserve.runner.proposer import Proposer
from aserve.runner.shapes import Shape, Shapes
from aserve.runner.states import RecurrentStates
from aserve.runner.tables import Tables
from aserve.runner.tail import SamplingTail
from aserve.vision.tower import Tower


class Executor:
    def __init__(
        self,
        load: Load,
        sharded: ShardedModel,
        loader: Loader,
        capacity: Capacity,
        experts: ExpertGroup,
        adapters: Adapters,
        link: StageLink | None = None,
        tower: Tower | None = None,  # on the first stage of a model that takes images
    ) -> None:
        options, model, placement = load.options, sharded.model, sharded.placement
        device, dtype = loader.checkpoint.device, loader.checkpoint.dtype
        self.asynchronous = device.type == "cuda"  # then `launch` only queues the step
        self._link, self._embeds = link, placement.embeds
        self._sharded, self._group, self._experts = sharded, loader.group, experts
        self._compiled = options.compile
        self._deep_gemm = loader.kernels.needs_tile_scales or bool(loader.kernels.arrange_mega)
        spare = ImageLayout.spare_positions(load.images, capacity)
        self.adapters, cached = adapters, choose_cache_dtype(options, dtype)
        self.caches = allocate_cache(sharded, capacity, cached, device, spare)
        vocabulary = min(load.tokenizer_size, load.config.vocab_size) if placement.samples else 0
        self._tables = tables = Tables(capacity, vocabulary, device, sharded.cache_layout.packs)
        if load.images is not None:
            tables.images = ImageLayout(load.images, sharded, capacity, dtype, device)
        mixers = [*model.find(RecurrentMixer)]
        self._states = states = RecurrentStates(mixers, capacity, dtype, device) if mixers else None
        self.caches += states.caches if states else []
        self._inputs = inputs = StepInputs(capacity, sharded.cache_layout, tables, loader, states)
        self._carry = carry = {
            name: lazy_zeros(capacity.step_tokens, width, dtype=dtype, device=device)
            for name, width in model.carry.items()
        }
        # Even without graphs, a GPU's kernels are compiled for a step's size, so steps are padded.
        self._shapes = shapes = Shapes(
            capacity, padded=self.asynchronous, verifies=options.speculates
        )
        # A capture must depend on no host state but its shape, and must keep no peer waiting.
        deferred = load.hurried and options.ranks == 1 and not (sharded.drafter or tower)
        kind = DeferredGraphs if deferred else Graphs
        self.graphs = graphs = kind() if self.asynchronous and not options.enforce_eager else None
        self._encoder = None if tower is None else ImageEncoder(tower, graphs)
        self._forward = Forward(
            sharded, inputs, carry, shapes, graphs, adapters, compiled=options.compile
        )
        self._masks = masks = TokenMasks(
            load.tokenizer or load.folder,
            vocabulary,
            tables.sampling.allowed,
            loader.group,
            decides=placement.reports,
        )
        self._tail = None
        self._proposer: Proposer | None = None
        if placement.samples:
            self._tail = SamplingTail(
                model, loader.kernels, carry["hidden"], tables, inputs, masks, shapes, graphs
            )
            accepted = self._tail.accepted
            if sharded.drafter is not None:
                rounds = DraftRounds(
                    capacity, sharded.cache_layout, tables, loader, shapes, accepted
                )
                self._proposer = DrafterProposer(
                    sharded.drafter, carry, inputs, self._tail.tokens, rounds, shapes, graphs,
                    relayed=not placement.embeds,
                )  # fmt: skip
            elif options.speculates:
                self._proposer = NgramProposer(
                    loader.kernels, tables.rows, inputs, accepted, shapes
                )

    @property
    def other_compiler(self) -> str | None:
        """What compiles kernels for this model beside Triton."""
        if self._compiled:
            return "torch.compile"
        return "DeepGEMM" if self._deep_gemm else None

    @torch.no_grad()
    def launch(self, plan: StepPlan) -> PendingStep:
        step = PendingStep(plan.number)
        if self._tables.images is None:
            self._run(plan, step)
        else:
            self._run_with_images(self._tables.images, plan, step)
        if self.asynchronous:
            step.fault = self._watch()
            step.done = torch.cuda.Event()
            step.done.record()
        return step

    @torch.no_grad()
    def run_dummy_steps(self, *, largest: bool) -> None:
        """Run every kind of kernel on padding, and check the collectives against the model's."""
        tokens, samples = self._shapes.tokens.largest, self._shapes.samples.largest
        if not largest:
            tokens, samples = min(tokens, 4), 1
        if self._encoder is not None:
            self._encoder.run_dummy_image()
        for shape in Shape(tokens, "prefill"), Shape(1, "decode"):
            self.run_dummy_step(shape, samples)

    @torch.no_grad()
    def run_dummy_step(self, shape: Shape, samples: int) -> None:
        self._pad(shape)
        with self._group.checked(), self._experts.checked():
            self._forward.run_eagerly(shape, every_token=True)
            if self._tail is not None:
                self._tail.run_eagerly(samples)
        if self._proposer is not None:
            self._proposer.run_dummy_step(shape)

    def rehearse(self, progress: Callable[[str, int, int], None]) -> None:
        """Run all that a start-up runs or captures. Afterwards this executor can keep no graph."""
        if self.graphs is not None:
            self.graphs.runs_instead = True
        for largest in True, False:
            self.run_dummy_steps(largest=largest)
        self.prepare_shapes(progress)

    @torch.no_grad()
    def prepare_shapes(self, progress: Callable[[str, int, int], None]) -> None:
        """Compile the GPU's kernels for every padded size, and capture its graphs if it has any."""
        shapes, graphed = self._shapes.all(), self.graphs is not None
        if graphed and self._deep_gemm:  # it runs nvcc and loads a module at a shape's first call
            for done, shape in enumerate(shapes, 1):
                self._pad(shape)
                self._forward.run_eagerly(shape)
                progress("kernels", done, len(shapes))
            torch.cuda.empty_cache()  # the graphs' pool cannot use what these runs have cached
        # The largest graph comes first, so that the others fit in the memory that it leaves.
        for done, shape in enumerate(sorted(shapes, reverse=True), 1):
            tail = self._tail if shape.kind == "decode" else None
            if self._compiled or not graphed:  # torch.compile must not run during a capture
                self._pad(shape)
                self._forward.run_eagerly(shape)
            if graphed:
                self._forward.capture(shape)
                progress("graphs", done, len(shapes))
            if tail is not None:
                (tail.capture if graphed else tail.run_eagerly)(shape.tokens)
            if self._proposer is not None:
                self._proposer.prepare(shape)
        if self._encoder is not None and graphed:
            self._encoder.capture(progress)
        self.capture_adapted(progress)

    @torch.no_grad()
    def capture_adapted(self, progress: Callable[[str, int, int], None]) -> None:
        """Steps with adapters have graphs of their own, so that the others lose no speed."""
        shapes = self._shapes.all() if self.graphs is not None and self.adapters.stacks else []
        for done, shape in enumerate(sorted(shapes, reverse=True), 1):
            self._forward.capture(shape._replace(adapted=True))
            progress("graphs", done, len(shapes))
        self.adapters.has_graphs = True

    def close(self) -> None:
        self._masks.close()

    def _run_with_images(self, layout: ImageLayout, plan: StepPlan, step: PendingStep) -> None:
        embeddings = {} if self._encoder is None else self._encoder.run(plan.encodings)
        layout.admit(plan)
        layout.write(plan, embeddings)
        for digest in plan.evicted_images:
            embeddings.pop(digest, None)
        if not plan.rows:  # its request may be admitted, and wait for the encoder
            self._update_tables(plan)
        self._run(plan, step)

    def _run(self, plan: StepPlan, step: PendingStep) -> None:
        if plan.rows:
            self._run_as(self._shapes.of(plan), plan, step)

    def _update_tables(self, plan: StepPlan) -> None:
        self._tables.apply(plan)
        self.adapters.admit(plan.admissions)
        if self._states is not None and plan.state_restores:
            self._states.restore(plan.state_restores)
        if self._tail is not None and plan.admissions:
            self._tail.admit(plan.admissions)

    def _run_as(
        self, shape: Shape, plan: StepPlan, step: PendingStep, *, eager: bool = False
    ) -> None:
        link = self._link
        self._update_tables(plan)
        self._inputs.write(plan, shape)
        if self._tail is not None:
            self._tail.prepare(plan)
        if link is not None and not self._embeds:
            for buffer in self._carry.values():
                link.receive(buffer[: sum(plan.counts)])
        forward = self._forward.run_eagerly if eager else self._forward
        forward(self.adapters.write(plan, shape), every_token=bool(plan.scored))
        if self._tail is not None:
            self._tail(plan, step)
            if self._proposer is not None:
                self._proposer(plan, shape, step)
        elif link is not None:
            for buffer in self._carry.values():
                link.send(buffer[: sum(plan.counts)])

    def _watch(self) -> Callable[[], None] | None:
        return self._group.watch()

    def _pad(self, shape: Shape) -> Shape:
        count = 1 if self._shapes.padded else shape.tokens  # the torch kernels take no padding
        plan = StepPlan(number=-1, rows=[self._tables.spare_row], starts=[0], counts=[count])
        self._inputs.write(plan, shape)
        return self.adapters.write(plan, shape)
