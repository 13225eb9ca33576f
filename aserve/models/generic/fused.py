"""A recognized layer, built from the blocks of aserve's families and so with their kernels."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from aserve.core.collective import Collective
from aserve.core.sharding import scaled, shifted, split_heads
from aserve.kernels.batch import Batch
from aserve.kernels.gemm.reference import GemmInput
from aserve.kernels.norm.reference import InputForm
from aserve.layers.attention import Attention
from aserve.layers.linear import ColumnParallelLinear, Outputs, RowParallelLinear
from aserve.layers.loader import Loader
from aserve.layers.mlp import MLP
from aserve.layers.module import Module
from aserve.layers.norm import ResidualNorm, RMSNorm
from aserve.layers.partition import Partition
from aserve.layers.rotary import Rotary
from aserve.models.generic.attention import AttentionSizes
from aserve.models.generic.definition import Definition
from aserve.models.generic.recognition import Angles, AttentionForm, LayerForm
from aserve.models.generic.survey import Survey


class _ModelRotary(Rotary):
    def __init__(self, angles: Angles) -> None:
        self._angles, self.size, self._table = angles, 2 * len(angles.rates), torch.empty(0)

    def table(self, positions: int, device: torch.device) -> Tensor:
        if len(self._table) != positions:
            self._table = self._angles.at(torch.arange(positions, device=device))
        return self._table


class _NamedAttention(Attention):
    """With the model's own names for its weights."""

    def __init__(
        self,
        form: AttentionForm,
        sizes: AttentionSizes,
        rotary: Rotary | None,
        definition: Definition,
        partition: Partition,
    ) -> None:
        heads, kv_heads, size, window = sizes
        first, output = definition.modules[form.qkv[0]], definition.modules[form.output]
        hidden = first.in_features
        super().__init__(
            "", partition, rotary, hidden, heads, kv_heads,
            head_size=size, window=window, scale=form.scale, soft_cap=form.soft_cap,
        )  # fmt: skip
        own, own_kv = split_heads(heads, kv_heads, partition.tp)[partition.rank]
        spans = [scaled(each, size) for each in (own, own_kv, own_kv)]
        widths = [count * size for count in (heads, kv_heads, kv_heads)]
        if len(form.qkv) == 1:
            placed = (shifted(span, sum(widths[:index])) for index, span in enumerate(spans))
            outputs = [Outputs(form.qkv[0], sum(widths), tuple(placed))]
        else:
            outputs = [*map(Outputs, form.qkv, widths, zip(spans))]
        self._qkv = ColumnParallelLinear(hidden, outputs, bias=first.bias is not None)
        self._qk_norms = [RMSNorm(name, size, *config) for name, config in form.head_norms]
        bias = output.bias is not None
        self._output = RowParallelLinear(form.output, widths[0], spans[0], hidden, bias=bias)


class OwnBlock(Module):
    """The model's own module in the place of an MLP. Its output is whole on every rank."""

    takes: InputForm = "plain"
    module: Callable[[Tensor], Tensor]

    def __init__(self, name: str, parts: Module) -> None:
        self.name, self._parts = name, parts

    def __call__(self, x: GemmInput) -> Tensor:
        assert x.plain is not None
        return self.module(x.plain[:, None])[:, 0]


class FusedLayer(Module):
    """In a run of these, each leaves its all-reduce and its residual add to the next one's norm."""

    ends_run = True

    def __init__(
        self, form: LayerForm, hidden: int, attention: Attention, mlp: MLP | OwnBlock
    ) -> None:
        self._name, self._hidden, self.follows = form.name, hidden, form.follows
        first, second = form.attention_norm, form.mlp_norm
        self.attention_norm = ResidualNorm(first.name, hidden, *first.config)
        self.attention_norm.starts_stage = True
        self._attention = attention
        self._mlp_norm = ResidualNorm(second.name, hidden, *second.config)
        self._mlp, self.partial_sums = mlp, isinstance(mlp, MLP)

    def collectives(self) -> Iterator[Collective]:
        yield from super().collectives()
        if self.ends_run and self.partial_sums:
            yield Collective("all-reduce", self._name, self._hidden)

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._group, self._dtype = loader.group, loader.checkpoint.dtype

    def __call__(
        self, hidden: Tensor, residual: Tensor | None, batch: Batch, needed: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """As a family's layer, but the end of a run gives the whole sum and no residual."""
        x = hidden.to(self._dtype).contiguous()
        normed, residual = self.attention_norm(x, residual, self._attention.takes)
        x = self._attention(normed, batch)
        if needed is not None:
            x, residual = x[needed], residual[needed]
        normed, residual = self._mlp_norm(x, residual, self._mlp.takes)
        x = self._mlp(normed)
        if not self.ends_run:
            return x, residual
        x = (self.uncompiled(x) if self.partial_sums else x) + residual
        if needed is not None:
            x = x.new_empty(hidden.shape).index_put_((needed,), x)
        return x, None

    def uncompiled(self, x: Tensor) -> Tensor:
        return self._group.reduce(x, self._name)


def build_fused(
    survey: Survey,
    definition: Definition,
    partition: Partition,
    parts_in: Callable[[str], Module],  # what aserve takes over within a module of this name
) -> dict[int, FusedLayer]:
    """The fused layers, by layer index. Each stands alone until `join_runs` links neighbours."""
    layers, used = {}, {form.attention.angles for form in survey.forms.values()}
    rotaries = {angles: _ModelRotary(angles) for angles in used if angles}
    for index, form in survey.forms.items():
        (sizes,), (hidden,) = survey.layers[index].attentions.values(), survey.hidden_shape
        rotary = rotaries[form.attention.angles] if form.attention.angles else None
        attention = _NamedAttention(form.attention, sizes, rotary, definition, partition)
        mlp: MLP | OwnBlock
        if isinstance(form.mlp, str):
            mlp = OwnBlock(form.mlp, parts_in(form.mlp))
        else:
            down = definition.modules[form.mlp.projections[-1]]
            names = tuple(each.removeprefix(f"{form.name}.") for each in form.mlp.projections)
            mlp = MLP(
                form.name, hidden, down.in_features, partition,
                bias=down.bias is not None, activation=form.mlp.activation, projections=names,
            )  # fmt: skip
        layers[index] = FusedLayer(form, hidden, attention, mlp)
    return layers


def join_runs(fused: dict[int, FusedLayer], stage: range) -> None:
    for index in stage[1:]:
        earlier, later = fused.get(index - 1), fused.get(index)
        if earlier and later and earlier.partial_sums and later.follows:
            earlier.ends_run = later.attention_norm.starts_stage = False
