"""The engine's options: one definition for `LLM(...)` and for the command line."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

Count = Annotated[int, Meta(ge=1)]
Strategy = Literal["auto", "oneshot", "twoshot", "min_latency", "nccl", "symm_mem"]


class Options(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    tp: Annotated[Count, Meta(description="Ranks that share each layer's tensors.")] = 1
    pp: Annotated[Count, Meta(description="Pipeline stages, of `tp` ranks each.")] = 1
    ep: Annotated[
        Count, Meta(description="Ranks of a stage that divide the experts. It divides `tp`.")
    ] = 1
    device: Annotated[
        Literal["auto", "cpu", "cuda"], Meta(description="`auto` takes a GPU if there is one.")
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        Meta(description="Of weights, activations and cache. `auto` follows the checkpoint."),
    ] = "auto"
    quantization: Annotated[
        Literal["fp8"] | None,
        Meta(description="Quantize the weights as they load. A quantized checkpoint needs none."),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"], Meta(description="`auto` is `dtype`. `fp8` holds twice the tokens.")
    ] = "auto"
    max_model_len: Annotated[
        Count | None,
        Meta(description="Most tokens in a prompt and its reply. Default: all that fit."),
    ] = None
    max_num_seqs: Annotated[Count, Meta(description="Most requests that run at once.")] = 256
    max_num_batched_tokens: Annotated[
        Count | None, Meta(description="Most tokens in one step. Default: chosen for the device.")
    ] = None
    gpu_memory_utilization: Annotated[
        float, Meta(gt=0, le=1, description="The share of each GPU's memory to use.")
    ] = 0.92
    kv_cache_tokens: Annotated[
        Count | None, Meta(description="The cache's size. Default: fitted to memory.")
    ] = None
    allreduce: Annotated[Strategy, Meta(description="How `tp` ranks add up their results.")] = (
        "auto"
    )
    shard_all_unprocessed: Annotated[
        bool, Meta(description="Also shard the linears that are in no column and row pair.")
    ] = False
    moe_backend: Annotated[
        Literal["auto", "triton", "deep_gemm", "mega"],
        Meta(description="What multiplies experts and block FP8 weights on a GPU."),
    ] = "auto"
    enforce_eager: Annotated[bool, Meta(description="Use no CUDA graphs.")] = False
    compile: Annotated[bool, Meta(description="Run the layers through torch.compile.")] = False
    speculative: Annotated[
        Literal["ngram"] | None,
        Meta(description="Guess ahead from the request's own text. Replies do not change."),
    ] = None
    share_gpu: Annotated[
        bool, Meta(description="Let several ranks share a GPU, for development.")
    ] = False
    stall_timeout: Annotated[
        float, Meta(gt=0, description="Seconds without progress after which a rank has stalled.")
    ] = 60.0
    trace: Annotated[
        str | None, Meta(description="Write the ranks' timelines to this file, for Perfetto.")
    ] = None

    def __post_init__(self) -> None:
        if self.tp == 1:
            force_setattr(self, "tp", self.ep)
        if self.tp % self.ep:
            raise ValueError(f"ep={self.ep} must divide tp={self.tp}")

    @property
    def ranks(self) -> int:
        return self.tp * self.pp
