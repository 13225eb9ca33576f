"""A stage's forward pass, run eagerly or as a CUDA graph. It ends in buffers at fixed addresses."""

from functools import partial

from aserve.models.base import Carry
from aserve.models.sharded import ShardedModel
from aserve.runner.adapters import Adapters
from aserve.runner.graphs import Graphs
from aserve.runner.inputs import StepInputs
from aserve.runner.shapes import Shape, Shapes

_TRIMMED_FROM = 512  # tokens; a smaller step takes little longer than reading the weights


class Forward:
    """In a large step, the model's last MLP is *trimmed*: it runs only for sampled tokens."""

    def __init__(
        self,
        sharded: ShardedModel,
        inputs: StepInputs,
        carry: Carry,
        shapes: Shapes,
        graphs: Graphs | None,
        adapters: Adapters,
        *,
        compiled: bool,
    ) -> None:
        self._model = sharded.model
        self._embeds = sharded.placement.embeds
        self._inputs = inputs
        self._carry = carry
        self._graphs = graphs
        self._adapters = adapters
        self._most_samples = shapes.samples.largest
        # Groups that share experts must all bring an MoE block the same shape in the same graph,
        # and a drafter may read every token's last hidden state.
        read = sharded.drafter is not None and sharded.drafter.reads_output
        tapped = f"tap {sharded.layers.stop}" in carry
        alone = sharded.placement.mesh.dp == 1 and not (read or tapped)
        self._trims = sharded.placement.samples and not compiled and alone

    def __call__(self, shape: Shape, *, every_token: bool) -> None:
        """Prompt logprobs need `every_token`'s hidden state, which a trimmed graph lacks."""
        if self._graphs is None or (every_token and self._is_trimmed(shape)):
            self.run_eagerly(shape, every_token=every_token)
        else:
            self._graphs.replay(shape)

    def capture(self, shape: Shape) -> None:
        assert self._graphs is not None
        self._graphs.capture(shape, partial(self.run_eagerly, shape))

    def run_eagerly(self, shape: Shape, *, every_token: bool = False) -> None:
        batch = self._inputs.lay_out(shape)
        if self._is_trimmed(shape) and not every_token:
            batch.needed = self._inputs.samples(self._most_samples).tokens
        carry = out = {name: buffer[: shape.tokens] for name, buffer in self._carry.items()}
        with self._adapters.applied(shape):
            if batch.overlay is not None:
                carry = self._model.embed_with_images(batch.ids, batch.overlay)
            elif self._embeds:
                carry = self._model.embed(self._inputs.ids[: shape.tokens])
            self._model.forward(carry, batch, out)

    def _is_trimmed(self, shape: Shape) -> bool:
        large = shape.tokens >= max(2 * self._most_samples, _TRIMMED_FROM)
        return self._trims and large and not shape.adapted  # adapters' work lists name all tokens
