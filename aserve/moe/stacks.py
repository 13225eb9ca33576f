"""A rank's experts of one layer, as two stacks of matrices."""

import torch

from aserve.core.expert_config import ExpertConfig
from aserve.core.rank_plan import ExpertShare
from aserve.core.sharding import Cut
from aserve.kernels.matrix import Matrix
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
        return matrices.read(shared, Cut(cut.shape, cut.axis, (cut.spans[index - rule.count],)))

    def stack(projections: tuple[str, ...], stacked: str) -> Matrix:
        if not projections:
            return matrices.keep(matrices.plain(parts.weights.read(f"{name}.{stacked}.weight")))
        indices = [*share.own, *range(rule.count, rule.count + share.folded)]
        lines = join([expert(n, each) for n in indices for each in projections], torch.cat)
        return matrices.keep(lines.apply(lambda part: part.unflatten(0, (len(indices), -1))))

    return stack(rule.projections[:2], "input_linear"), stack(rule.projections[2:], "output_linear")
