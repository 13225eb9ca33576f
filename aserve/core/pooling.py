"""What the frontend and a rank share about a pooling model: one that embeds or reranks.

A *pack* is some of a request's inputs, end to end with no padding, that one step computes whole.
"""

import dataclasses
from typing import Literal

from msgspec import Struct

from aserve.core.errors import StartupError
from aserve.core.options import Options
from aserve.core.steps import StepPlan, StepResult

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Activation = Literal["Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU"]  # classes of torch.nn

# Every other option is about generation, or about dividing a model among ranks.
_OPTIONS = (
    "dp", "device", "dtype", "max_model_len", "max_num_seqs", "max_num_batched_tokens",
    "gpu_memory_utilization", "enforce_eager", "share_gpu", "stall_timeout", "trace", "hosts",
    "distributed_executor_backend", "revision", "tokenizer", "tokenizer_revision", "hf_overrides",
    "generation_config", "seed", "enable_prefix_caching", "log_level", "log_format",
)  # fmt: skip


class Dense(Struct, tag=True, frozen=True, kw_only=True):
    path: str  # the subfolder with its weights
    inputs: int
    outputs: int
    bias: bool
    activation: Activation


class Normalize(Struct, tag=True, frozen=True):
    pass


class PoolingConfig(Struct, frozen=True, kw_only=True):
    task: Literal["embed", "rerank"]
    positions: int  # the longest input that the weights allow
    width: int  # of an input's result: an embedding, or one score
    lowercase: bool = False
    # For an embedding model.
    modes: tuple[Mode, ...] = ()  # their results are concatenated
    modules: tuple[Dense | Normalize, ...] = ()
    prompt: str = ""  # goes before every text
    pools_prompt: bool = True
    assumed: bool = False  # the checkpoint does not say how it pools
    # For a cross-encoder.
    activation: Activation = "Identity"

    @property
    def normalizes(self) -> bool:
        return bool(self.modules) and isinstance(self.modules[-1], Normalize)


class InputSpan(Struct, array_like=True, frozen=True, gc=False):
    """One input's part of a pack's tokens."""

    length: int
    first_type: int  # how many of its tokens have token type 0. The others have type 1
    unpooled: int = 0  # how many tokens at its start are attended to, but not pooled


class PoolingPlan(StepPlan, kw_only=True):
    tokens: list[int]
    spans: list[InputSpan]


class PoolingResult(StepResult, kw_only=True):
    vectors: bytes  # a row of float32 for each input
    void: list[int]  # the inputs whose results are not finite


def check_pooling_options(pooling: PoolingConfig, options: Options) -> None:
    defaults = Options()
    given = [
        f"{name}={getattr(options, name)}"
        for name in (field.name for field in dataclasses.fields(options))
        if name not in _OPTIONS and getattr(options, name) != getattr(defaults, name)
    ]
    if given:
        raise StartupError(
            f"{', '.join(given)} cannot apply to a model that embeds or reranks: it runs whole on "
            "one rank, unquantized and with no cache. To use more devices, set dp."
        )
    if (options.max_model_len or 0) > pooling.positions:
        raise StartupError(
            f"max_model_len={options.max_model_len} is more than the {pooling.positions} tokens "
            "that this model was made for. Lower it."
        )
