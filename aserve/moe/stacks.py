"""A rank's experts of one layer, as two stacks of matrices."""

import torch

from aserve.core.errors import StartupError
from aserve.core.expert_config import ExpertConfig
from aserve.core.rank_plan import ExpertShare
from aserve.core.sharding import Shard
from aserve.kernels.gemm.reference import Matrix
from aserve.layers.matrices import join
from aserve.layers.parts import Parts


def read_stacks(
    parts: Parts, name: str, rule: ExpertConfig, share: ExpertShare
) -> tuple[Matrix, Matrix]:
    """Gates above ups, and downs. Folded shared experts come last."""
    matrices = parts.matrices

    def expert(index: int, projection: str) -> Matrix:
        if index < rule.count:
            return matrices.read(f"{name}.experts.{index}.{projection}")
        shared = f"{name}.shared_experts.{projection}"
        cut = parts.weights.cuts[f"{shared}.weight"]
        return matrices.read(shared, Shard(cut.shape, cut.axis, (cut.spans[index - rule.count],)))

    def stack(projections: tuple[str, ...], stacked: str) -> Matrix:
        if not projections:
            return matrices.keep(matrices.read_stack(f"{name}.{stacked}"))
        indices = [*share.own, *range(rule.count, rule.count + share.folded)]
        lines = join([expert(n, each) for n in indices for each in projections], torch.cat)
        return matrices.keep(lines.apply(lambda part: part.unflatten(0, (len(indices), -1))))

    gate_up = stack(rule.projections[:2], "input_linear")
    down = stack(rule.projections[2:], "output_linear")
    if gate_up.fp8_inputs != down.fp8_inputs:  # the first product quantizes for the second
        gate_up, down = (each._replace(fp8_inputs=False, tiles=None) for each in (gate_up, down))
    if parts.kernels.tiled and (gate_up.tiles is None or down.tiles is None):
        raise StartupError(
            f"DeepGEMM cannot take the experts of {name}, which are not all in block FP8. Use "
            "moe_backend=triton."
        )
    arrange = parts.kernels.arrange_mega
    return arrange(gate_up, down) if arrange else (gate_up, down)
