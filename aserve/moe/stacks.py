"""A rank's experts of one layer, as two stacks of matrices: gates above ups, and downs."""

from collections.abc import Container, Iterator
from typing import NamedTuple

import torch

from aserve.core.errors import StartupError
from aserve.core.sharding import Shard, shifted
from aserve.kernels.activation.reference import Activation
from aserve.kernels.gemm.reference import Matrix
from aserve.layers.loader import Loader, join
from aserve.layers.mlp import usual_projections
from aserve.layers.module import Module, Weight

_CODES = "weight", "weight_packed", "qweight"  # compressed-tensors', and AWQ's and GPTQ's


class ExpertNames(NamedTuple):
    """Where a family's checkpoints keep an MoE block's tensors, under the block's own name."""

    router: str = "gate"
    projections: tuple[str, ...] = ()  # each expert's gate, up and down, if not as in an MLP
    stacks: tuple[str, str] | None = None  # instead, two linears that stack all experts


class ExpertSizes(NamedTuple):
    hidden: int
    inner: int
    own_inner: range
    total: int  # routed experts
    own: range
    fused_shared: int  # shared experts, which follow the routed ones in the stacks


class ExpertStacks(Module):
    def __init__(
        self, name: str, names: ExpertNames, activation: Activation, sizes: ExpertSizes
    ) -> None:
        self._name, self._sizes, self._gated = name, sizes, activation.gated
        self._projections = names.projections or usual_projections(activation)
        self._stacks = [f"{name}.{each}.weight" for each in names.stacks or ()]

    def weights(self) -> Iterator[Weight]:
        for stack in self._declare():
            yield from stack

    def follow_layout(self, stored: Container[str]) -> None:
        """Declare the experts as these tensors store them, if that is not as the makers do."""
        experts = f"{self._name}.experts"
        # transformers' own layout, in which some makers publish: two tensors for all experts.
        if (first := f"{experts}.{'gate_up' if self._gated else 'up'}_proj") in stored:
            self._stacks = [first, f"{experts}.down_proj"]
        # Quantization tools take stacks apart, since they work on one linear at a time.
        elif any(f"{experts}.0.{self._projections[0]}.{end}" in stored for end in _CODES):
            self._stacks = []

    def load(self, loader: Loader) -> None:
        self.follow_layout(loader.checkpoint)
        gate_up, down = (loader.finish(self._read(loader, stack)) for stack in self._declare())
        formats = {gate_up.format, down.format}
        if "mxfp4" in formats and (len(formats) > 1 or not self._gated):
            raise StartupError(
                f"The experts of {self._name} are in {' and '.join(sorted(formats))}. MXFP4 is "
                "supported only for gated experts that have all their projections in it."
            )
        # The first GEMM quantizes its output for the second, so both take FP8 or neither does.
        if gate_up.fp8_inputs != down.fp8_inputs:
            gate_up, down = (m._replace(fp8_inputs=False, tiles=None) for m in (gate_up, down))
        untiled = gate_up.tiles is None or down.tiles is None
        packed = "mxfp4" in formats and loader.declared and loader.declared.experts
        if loader.kernels.needs_tile_scales and untiled and not packed:
            raise StartupError(
                f"DeepGEMM cannot take the experts of {self._name}, which are not all in block "
                "FP8. Use moe_backend=triton."
            )
        arrange = loader.kernels.arrange_mega
        self.gate_up, self.down = arrange(gate_up, down) if arrange else (gate_up, down)

    def _read(self, loader: Loader, weights: list[Weight]) -> Matrix:
        experts = len(self._sizes.own) + self._sizes.fused_shared
        if loader.declared is None and not self._stacks:  # straight into place, and perhaps later
            return loader.read_fused(weights).apply(lambda part: part.unflatten(0, (experts, -1)))
        parts = [loader.read_matrix(weight) for weight in weights]
        if len(parts) == 1 and self._stacks:
            return parts[0]
        if self._stacks:  # shared experts follow
            parts[0] = parts[0].apply(lambda part: part.flatten(0, 1))
        if any(part.order is not None for part in parts):  # each expert sorts its own inputs
            each = len(parts) // experts
            fused = [join(parts[at : at + each], torch.cat) for at in range(0, len(parts), each)]
            return join(fused, torch.stack)
        return join(parts, torch.cat).apply(lambda part: part.unflatten(0, (experts, -1)))

    def _declare(self) -> tuple[list[Weight], list[Weight]]:
        """The weights of each stack, in its order. There can be thousands, so none is kept."""
        hidden, inner, span, count, own, shared = self._sizes
        gate_ups, downs, experts = [], [], []
        if self._stacks:
            spans = (span, shifted(span, inner)) if self._gated else (span,)
            first = Shard((count, len(spans) * inner, hidden), 1, spans, own)
            second = Shard((count, hidden, inner), 2, (span,), own)
            gate_ups.append(Weight(self._stacks[0], first, True))
            downs.append(Weight(self._stacks[1], second, True))
        else:
            experts = [(f"{self._name}.experts.{index}", inner, span) for index in own]
        # A checkpoint stores its shared experts as one MLP that is as wide as all of them.
        experts += [
            (f"{self._name}.shared_experts", shared * inner, shifted(span, index * inner))
            for index in range(shared)
        ]
        for stem, width, part in experts:
            *halves, last = (f"{stem}.{each}.weight" for each in self._projections)
            gate_ups += [Weight(half, Shard((width, hidden), 0, (part,)), True) for half in halves]
            downs.append(Weight(last, Shard((hidden, width), 1, (part,)), True))
        return gate_ups, downs
