"""What every layer is built from."""

from dataclasses import dataclass

import torch

from aserve.comm.tensor_group import TensorGroup
from aserve.core.model_config import ModelConfig
from aserve.core.rank_plan import ExpertShare
from aserve.kernels.suite import Kernels
from aserve.layers.matrices import Matrices
from aserve.layers.weights import Weights


@dataclass(frozen=True, slots=True)
class Parts:
    config: ModelConfig
    weights: Weights
    kernels: Kernels
    group: TensorGroup
    matrices: Matrices
    cache_dtype: torch.dtype
    experts: ExpertShare | None
