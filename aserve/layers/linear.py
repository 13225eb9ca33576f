"""Linear layers, by the way in which tensor parallelism divides them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from aserve.core.collective import Collective
from aserve.core.sharding import Shard
from aserve.kernels.activation.reference import Activation
from aserve.kernels.gemm.reference import GemmInput, Matrix
from aserve.kernels.norm.reference import InputForm
from aserve.layers.formats import FORMATS
from aserve.layers.loader import Loader
from aserve.layers.lora import Lora
from aserve.layers.module import Module, Weight
from aserve.layers.partition import Partition


class Linear(Module):
    """One GEMM. Several weights of the same input are fused, and their outputs lie side by side."""

    takes: InputForm  # known once the weights are loaded
    float32_output = False  # then the sums of an unquantized weight's products are not rounded
    lora: Lora | None = None  # the runner sets it for the length of a step that has adapters

    def __init__(self, matrices: Sequence[Weight], biases: Sequence[Weight] = ()) -> None:
        self.matrices = tuple(matrices)
        self._declared_biases = tuple(biases)

    def weights(self) -> Iterator[Weight]:
        yield from self.matrices
        yield from self._declared_biases

    def load(self, loader: Loader) -> None:
        if self.matrices[0].quantizable:
            matrix = loader.finish(loader.read_fused(self.matrices))
        else:
            parts = [loader.read_dequantized(weight) for weight in self.matrices]
            matrix = Matrix.plain(torch.cat(parts) if parts[1:] else parts[0])
        biases = self._declared_biases
        self._bias = loader.checkpoint.read(*biases) if biases else None
        self._kernels = loader.kernels
        self._format = FORMATS[matrix.format]
        if self.float32_output:
            self._matrix = matrix._replace(dtype=torch.float32)
        else:
            self._matrix = self._format.prepare(loader.kernels, matrix)
        self.takes = "fp8" if matrix.fp8_inputs else "plain"

    def is_gemv(self, x: Tensor) -> bool:
        """Whether it takes these rows in a GEMV, which can also run a pending norm."""
        few = self._kernels.few_tokens
        return few is not None and self.lora is None and few.fits_gemv(x, self._matrix)

    def __call__(self, x: GemmInput) -> Tensor:
        if x.pending is not None and self.is_gemv(x.rows):  # a block's first linear always is
            return self._gemv(x, None)
        return self._gemm(x) if self.lora is None else self.lora.around(self._gemm, x, None)

    def _gemv(self, x: GemmInput, activation: Activation | None) -> Tensor:
        assert self._kernels.few_tokens is not None
        return self._kernels.few_tokens.gemv(x, self._matrix, self._bias, activation)

    def _gemm(self, x: GemmInput) -> Tensor:
        if self.float32_output:
            return self._kernels.multiply(x, self._matrix, self._bias)
        return self._format.multiply(self._kernels, x, self._matrix, self._bias)


class Outputs(NamedTuple):
    """Some outputs of one of the checkpoint's linears."""

    name: str
    size: int  # of the whole linear
    spans: tuple[range, ...]  # this rank's


class ColumnParallelLinear(Linear):
    """Each rank computes a share of the outputs."""

    def __init__(
        self,
        inputs: int,
        outputs: dict[str, tuple[int, range]] | list[Outputs],
        *,
        bias: bool = False,
    ) -> None:
        """A dict gives, for each linear's name, its size and this rank's share of it."""
        if isinstance(outputs, dict):
            outputs = [Outputs(name, size, (own,)) for name, (size, own) in outputs.items()]
        matrices, biases = [], []
        for name, size, spans in outputs:
            matrices.append(Weight(f"{name}.weight", Shard((size, inputs), 0, spans), True))
            biases.append(Weight(f"{name}.bias", Shard((size,), 0, spans)))
        super().__init__(matrices, biases if bias else ())


class ReplicatedLinear(Linear):
    """Whole on every rank, whatever the options: it is tiny, or its input is a partial sum."""

    def __init__(self, name: str, inputs: int, outputs: int, *, quantizable: bool = True) -> None:
        super().__init__([Weight(f"{name}.weight", Shard((outputs, inputs)), quantizable)])


class RowParallelLinear(Linear):
    """Each rank takes a share of the inputs, and gives a partial sum. The next norm reduces it."""

    def __init__(self, name: str, inputs: int, own: range, outputs: int, *, bias: bool) -> None:
        matrix = Weight(f"{name}.weight", Shard((outputs, inputs), 1, (own,)), True)
        adds_bias = bias and own.start == 0  # on one rank only, or the sum would repeat it
        super().__init__([matrix], [Weight(f"{name}.bias", Shard((outputs,)))] if adds_bias else ())


class UnpairedLinear(Linear):
    """A linear whose whole output every rank needs: replicated, or sharded and then gathered."""

    def __init__(
        self,
        name: str,
        inputs: int,
        outputs: int,
        partition: Partition,
        *,
        quantizable: bool = True,
        bias: bool = False,
    ) -> None:
        self._name = name
        self._replicated = not partition.shard_unpaired
        self._outputs = outputs
        spans = () if self._replicated else (partition.outputs(outputs),)
        shard = Shard((outputs, inputs), 0, spans)
        biases = [Weight(f"{name}.bias", Shard((outputs,), 0, spans))] if bias else []
        super().__init__([Weight(f"{name}.weight", shard, quantizable)], biases)

    def collectives(self) -> Iterator[Collective]:
        if not self._replicated:
            yield Collective("all-gather", self._name, self._outputs)

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self._gather = (
            None if self._replicated else loader.group.gatherer(self._name, self._outputs)
        )

    def __call__(self, x: GemmInput) -> Tensor:
        own = Linear.__call__(self, x)
        return own if self._gather is None else self._gather(own)


class JoinedLinears(Module):
    """Linears of the same input, side by side. They are one GEMM unless some need an all-gather."""

    def __init__(self, linears: Sequence[Linear], partition: Partition) -> None:
        fused = Linear([weight for each in linears for weight in each.weights()])
        self._linears = [*linears] if partition.shard_unpaired else [fused]

    def load(self, loader: Loader) -> None:
        super().load(loader)
        self.takes = common_form(*(linear.takes for linear in self._linears))

    @property
    def only(self) -> Linear | None:
        return None if self._linears[1:] else self._linears[0]

    def __call__(self, x: GemmInput) -> Tensor:
        outputs = [linear(x) for linear in self._linears]
        return torch.cat(outputs, dim=1) if outputs[1:] else outputs[0]


class ActivatedLinear(ColumnParallelLinear):
    """The first GEMM of an MLP."""

    def activates_few(self, x: Tensor) -> bool:
        """Whether a kernel for few tokens takes these rows, and also runs the activation."""
        few = self._kernels.few_tokens
        if few is None or self.lora is not None:
            return False
        return self.is_gemv(x) or few.fits_gemm(x, self._matrix)

    def activated(self, x: GemmInput, activation: Activation) -> Tensor:
        """The activation runs inside the GEMM where there is a kernel for that."""
        if self.lora is not None:
            return self.lora.around(self._gemm, x, activation)
        if self.is_gemv(x.rows):
            return self._gemv(x, activation)
        kernels, matrix = self._kernels, self._matrix
        if kernels.few_tokens is not None and self.activates_few(x.rows):
            return kernels.few_tokens.gemm(x, matrix, self._bias, activation)
        if self._bias is None and x.plain is not None:
            if kernels.activated_linear and matrix.format == "plain":
                return kernels.activated_linear(x.plain, matrix.values, activation)
            if kernels.activated_packed and matrix.packed:
                return kernels.activated_packed(x.plain, matrix, activation)
        return kernels.activate(self(x), activation)


def common_form(*forms: InputForm) -> InputForm:
    """The form of an input that several linears take."""
    return forms[0] if len(set(forms)) == 1 else "both"
