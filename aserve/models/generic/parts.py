"""aserve's layers in the places of a transformers model's modules."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from aserve.core.collective import Collective
from aserve.core.sharding import Shard
from aserve.kernels.activation.reference import GEGLU, SQUARED_RELU, SWIGLU, Activation, activate
from aserve.kernels.experts.reference import Choices
from aserve.kernels.gemm.reference import GemmInput
from aserve.layers.linear import (
    ColumnParallelLinear,
    Linear,
    Outputs,
    RowParallelLinear,
    UnpairedLinear,
)
from aserve.layers.loader import Loader
from aserve.layers.module import Module, Weight
from aserve.layers.norm import NormConfig, RMSNorm
from aserve.layers.partition import Partition
from aserve.layers.vocabulary import Embedding, LMHead
from aserve.models.generic.definition import Definition
from aserve.models.generic.shares import Share
from aserve.moe.stacks import ExpertNames, ExpertSizes, ExpertStacks


class Part(Module, ABC):
    name: str

    def install(self, definition: Definition) -> None:
        definition.modules[self.name].forward = self.forward

    @abstractmethod
    def forward(self, *inputs: Any) -> Tensor: ...


class LinearPart(Part):
    def __init__(
        self, name: str, definition: Definition, share: Share | None, partition: Partition
    ) -> None:
        module = definition.modules[name]
        self.name, self._transposed = name, not isinstance(module, torch.nn.Linear)
        outputs, inputs = module.weight.shape[:: -1 if self._transposed else 1]
        self._outputs, self._share, bias = outputs, share, module.bias is not None
        self._linear: Linear
        if share is None:
            self._linear = UnpairedLinear(name, inputs, outputs, partition, bias=bias)
        elif share.kind == "rows":
            self._linear = RowParallelLinear(name, inputs, share.spans[0], outputs, bias=bias)
        else:
            own = [Outputs(name, outputs, share.spans)]
            self._linear = ColumnParallelLinear(inputs, own, bias=bias)

    def collectives(self) -> Iterator[Collective]:
        yield from super().collectives()
        if self._share and self._share.kind == "rows":
            yield Collective("all-reduce", self.name, self._outputs)

    def load(self, loader: Loader) -> None:
        if self._transposed:
            loader.checkpoint.transpose(f"{self.name}.weight", ndim=2)
        super().load(loader)
        self._group, self._dtype = loader.group, loader.checkpoint.dtype
        if self._share and self._share.kind == "columns":
            columns = [column for span in self._share.spans for column in span]
            self._columns = torch.tensor(columns, device=loader.checkpoint.device)

    def forward(self, *inputs: Tensor) -> Tensor:
        (x,), share = inputs, self._share
        flat = x.reshape(-1, x.shape[-1]).to(self._dtype)
        if share and share.kind == "rows":
            flat = flat[:, share.spans[0].start : share.spans[0].stop]
        out = self._linear(GemmInput(flat.contiguous()))
        if share and share.kind == "rows":
            out = self.uncompiled(out)
        elif share:
            out = out.new_zeros(len(out), self._outputs).index_copy_(1, self._columns, out)
        return out.view(*x.shape[:-1], self._outputs)

    def uncompiled(self, x: Tensor) -> Tensor:
        return self._group.reduce(x, self.name)


class HeadPart(Part):
    def __init__(self, definition: Definition, embedding: Embedding, *, tied: bool) -> None:
        self.name = definition.head_name
        self._head = LMHead(self.name, embedding, tied=tied)
        self._biased = definition.modules[self.name].bias is not None

    def install(self, definition: Definition) -> None:
        super().install(definition)
        self._bias = definition.modules[self.name].bias

    def forward(self, *inputs: Tensor) -> Tensor:
        logits = self._head(inputs[0][:, 0].contiguous())[:, None]
        return logits + self._bias if self._biased else logits


class NormPart(Part):
    def __init__(self, name: str, size: int, config: NormConfig) -> None:
        self.name, self._norm = name, RMSNorm(name, size, *config)

    def forward(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return self._norm.plain(x.reshape(-1, x.shape[-1]).contiguous()).view(x.shape)


class ExpertsPart(Part):
    """The model routes, and each rank has a slice of every expert."""

    def __init__(
        self, name: str, module: Any, projections: tuple[str, ...], partition: Partition
    ) -> None:
        block, _, own_name = name.rpartition(".")
        expected = {"gate_up_proj" if module.has_gate else "up_proj", "down_proj"}
        plain = module.state_dict().keys() == expected and own_name == "experts"
        if not plain or module.is_transposed or getattr(module, "has_post_expert_norm", False):
            raise ValueError("its experts have biases, norms or an unusual layout")
        count, self._hidden, inner = module.down_proj.shape
        if getattr(module, "num_experts", count) != count:
            raise ValueError("some of its experts have no weights")
        self.name, self._activation = name, _activation(module, inner)
        own = partition.intermediate(inner)
        sizes = ExpertSizes(self._hidden, inner, own, count, range(count), 0)
        names = ExpertNames(projections=projections)
        self._stacks = ExpertStacks(block, names, self._activation, sizes)

    def collectives(self) -> Iterator[Collective]:
        yield Collective("all-reduce", self.name, self._hidden)

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._kernels, self._group = loader.kernels, loader.group

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.uncompiled(*inputs)

    def uncompiled(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        choices = Choices(chosen.int().contiguous(), weights.float().contiguous())
        stacks = self._stacks.gate_up, self._stacks.down
        x = x.to(self._stacks.down.dtype).contiguous()
        out = self._kernels.mix_experts(GemmInput(x), choices, *stacks, self._activation)
        return self._group.reduce(out, self.name)


def _activation(module: Any, inner: int) -> Activation:
    """By its results, on values that are large enough to show a clamp."""
    x = torch.randn(4, (1 + module.has_gate) * inner, generator=torch.Generator().manual_seed(0))
    x[:2] *= 100
    wanted = (module._apply_gate if module.has_gate else module.act_fn)(x.clone())
    for each in (SWIGLU, GEGLU) if module.has_gate else (SQUARED_RELU,):
        if torch.allclose(activate(x, each), wanted, atol=1e-5):
            return each
    raise ValueError("its experts have an activation for which aserve has no kernel")


class OwnTensors(Module):
    """The parameters and buffers that stay with transformers' modules, whole on every rank."""

    def __init__(self, names: list[str], definition: Definition) -> None:
        self._declared = [
            Weight(n, Shard(tuple(definition.stored[n].shape) or (1,))) for n in names
        ]

    def weights(self) -> Iterator[Weight]:
        yield from self._declared

    def install(self, definition: Definition, loader: Loader) -> None:
        model, checkpoint = definition.model, loader.checkpoint
        precise = model._keep_in_fp32_modules_strict or ()
        ties = model.all_tied_weights_keys
        partners = ties | {source: target for target, source in ties.items()}
        self._tensors: dict[str, Tensor] = {}  # where an update of the weights finds them
        for name, shard, _ in self._declared:
            dtype = definition.stored[name].dtype
            if dtype.is_floating_point and any(part in name for part in precise):
                dtype = torch.float32
            stored = name if name in checkpoint else partners.get(name, name)
            if definition.stored[name].ndim:
                self._tensors[name] = checkpoint.read_as(stored, shard, dtype)
            else:
                self._tensors[name] = checkpoint.peek(stored).to(checkpoint.device, dtype)
            definition.put(name, self._tensors[name])
