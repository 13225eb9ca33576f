"""What every layer is built from."""

from dataclasses import dataclass

from aserve.comm.tensor_group import TensorGroup
from aserve.core.model_config import ModelConfig
from aserve.kernels.suite import Kernels
from aserve.layers.weights import Weights


@dataclass(frozen=True, slots=True)
class Parts:
    config: ModelConfig
    weights: Weights
    kernels: Kernels
    group: TensorGroup
