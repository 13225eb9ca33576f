"""The engine's options: one definition for `LLM(...)` and for the command line."""

import logging
import math
from typing import Annotated, Literal

from pydantic import BeforeValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass

from aserve.core.image_options import check_domains, read_image_limit
from aserve.core.json_options import JsonObject, read_object
from aserve.core.speculative_config import read_speculative_config

logger = logging.getLogger(__name__)
OPTIONS_CONFIG = ConfigDict(strict=True, extra="forbid", defer_build=True)
Count = Annotated[int, Field(ge=1)]
Strategy = Literal["auto", "oneshot", "twoshot", "min_latency", "nccl", "symm_mem"]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error", "critical"],
    BeforeValidator(lambda level: str(level).lower()),
]
_JSON_OBJECTS = (
    "mm_processor_kwargs", "hf_overrides", "default_chat_template_kwargs",
    "override_generation_config",
)  # fmt: skip


# A dataclass, because msgspec can send one to the ranks as it is.
@dataclass(frozen=True, kw_only=True, config=OPTIONS_CONFIG)
class Options:
    tp: Annotated[Count, Field(description="Ranks that share each layer's tensors.")] = 1
    pp: Annotated[Count, Field(description="Pipeline stages, of `tp` ranks each.")] = 1
    ep: Annotated[
        Count,
        Field(description="Ranks that divide the experts. Above `tp`, they span `dp` groups."),
    ] = 1
    dp: Annotated[
        Count, Field(description="Data-parallel groups, each with its own scheduler and cache.")
    ] = 1
    device: Annotated[
        Literal["auto", "cpu", "cuda"], Field(description="`auto` takes a GPU if there is one.")
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "bfloat16", "float16", "float32"],
        Field(description="Of weights, activations and cache. `auto` follows the checkpoint."),
    ] = "auto"
    quantization: Annotated[
        Literal["fp8"] | None,
        Field(description="Quantize the weights as they load. A quantized checkpoint needs none."),
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"],
        Field(description="`auto` is `dtype`. `fp8` holds twice the tokens."),
    ] = "auto"
    max_model_len: Annotated[
        Count | None,
        Field(description="Most tokens in a prompt and its reply. Default: all that fit."),
    ] = None
    max_num_seqs: Annotated[
        Count, Field(description="Most requests that a group runs at once.")
    ] = 256
    max_num_batched_tokens: Annotated[
        Count | None, Field(description="Most tokens in one step. Default: chosen for the device.")
    ] = None
    gpu_memory_utilization: Annotated[
        float, Field(gt=0, le=1, description="The share of each GPU's memory to use.")
    ] = 0.92
    kv_cache_tokens: Annotated[
        Count | None,
        Field(description="The size of each group's cache. Default: fitted to memory."),
    ] = None
    allreduce: Annotated[Strategy, Field(description="How `tp` ranks add up their results.")] = (
        "auto"
    )
    shard_all_unprocessed: Annotated[
        bool, Field(description="Also shard the linears that are in no column and row pair.")
    ] = False
    moe_backend: Annotated[
        Literal["auto", "triton", "deep_gemm", "mega"],
        Field(description="What multiplies experts and block FP8 weights on a GPU."),
    ] = "auto"
    enforce_eager: Annotated[bool, Field(description="Use no CUDA graphs.")] = False
    compile: Annotated[bool, Field(description="Run the layers through torch.compile.")] = False
    model_impl: Annotated[
        Literal["auto", "aserve", "transformers"],
        Field(description="Whose definition of the model runs. auto: aserve's, if it has one."),
    ] = "auto"
    revision: Annotated[
        str | None, Field(description="The model's branch, tag or commit on the hub.")
    ] = None
    tokenizer: Annotated[
        str | None, Field(description="A folder or hub name whose tokenizer and template to use.")
    ] = None
    tokenizer_revision: Annotated[
        str | None, Field(description="The tokenizer's branch, tag or commit on the hub.")
    ] = None
    chat_template: Annotated[
        str | None, Field(description="A Jinja template, or its file, in place of the model's.")
    ] = None
    default_chat_template_kwargs: Annotated[
        JsonObject | None,
        Field(description="The template's variables, unless a request sets them."),
    ] = None
    hf_overrides: Annotated[
        JsonObject | None, Field(description="Changes to the model's config.json, as JSON.")
    ] = None
    generation_config: Annotated[
        str | None,
        Field(description="Whose sampling defaults hold: `auto`, `vllm` for none, or a folder's."),
    ] = None
    override_generation_config: Annotated[
        JsonObject | None, Field(description="Changes to the sampling defaults, as JSON.")
    ] = None
    seed: Annotated[
        int | None, Field(description="Seeds the requests that have no seed, in order of arrival.")
    ] = None
    enable_prefix_caching: Annotated[
        bool, Field(description="Reuse what was computed for an earlier prompt's first tokens.")
    ] = True
    speculative: Annotated[
        Literal["ngram", "mtp", "dspark", "eagle3", "draft"] | None,
        Field(description="What proposes draft tokens. Replies do not change."),
    ] = None
    draft_model: Annotated[
        str | None, Field(description="A drafter's folder or hub name. Its config gives its kind.")
    ] = None
    num_speculative_tokens: Annotated[
        Count | None, Field(description="Most drafts for a request in a step. Default: by drafter.")
    ] = None
    speculative_config: Annotated[
        JsonObject | None, Field(description="The last three options as vLLM's JSON.")
    ] = None
    limit_mm_per_prompt: Annotated[
        JsonObject | None,
        Field(description='Most images in a request. Default: {"image": 100}. With 0, text alone.'),
    ] = None
    mm_processor_kwargs: Annotated[
        JsonObject | None, Field(description="Settings of the image processor, as JSON.")
    ] = None
    allowed_media_domains: Annotated[
        list[str] | None, Field(description="Hosts from which image URLs may be fetched.")
    ] = None
    lora_modules: Annotated[
        dict[str, str] | None, Field(description="LoRA adapters: each one's name and PEFT folder.")
    ] = None
    max_loras: Annotated[
        Count, Field(description="Most adapters that a group runs at once. Others wait their turn.")
    ] = 8
    hosts: Annotated[
        str | None, Field(description="Where to start the ranks by ssh, and how many: a:8,b:8.")
    ] = None
    distributed_executor_backend: Annotated[
        Literal["mpi", "ray"], Field(description="With `ray`, a Ray cluster places the ranks.")
    ] = "mpi"
    share_gpu: Annotated[
        bool, Field(description="Let several ranks share a GPU, for development.")
    ] = False
    stall_timeout: Annotated[
        float, Field(gt=0, description="Seconds without progress after which a rank has stalled.")
    ] = 60.0
    trace: Annotated[
        str | None, Field(description="Write the ranks' timelines to this file, for Perfetto.")
    ] = None
    log_level: Annotated[
        LogLevel | None, Field(description="The least that is logged. `aserve serve` has `info`.")
    ] = None
    log_format: Annotated[
        Literal["text", "json"], Field(description="`json` writes one object a line.")
    ] = "text"

    def __post_init__(self) -> None:
        if self.tp == 1:
            object.__setattr__(self, "tp", self.ep // math.gcd(self.ep, self.dp))
        if self.tp % self.ep and (self.ep % self.tp or self.dp * self.tp % self.ep):
            spanning = f", or be tp times a divisor of dp={self.dp}" if self.dp > 1 else ""
            raise ValueError(f"ep={self.ep} must divide tp={self.tp}{spanning}")
        self._settle_speculation()
        if self.distributed_executor_backend == "ray" and (self.hosts or self.share_gpu):
            raise ValueError("Ray chooses the hosts and their GPUs: leave out hosts and share_gpu")
        read_image_limit(self.limit_mm_per_prompt)
        for name in _JSON_OBJECTS:
            read_object(name, getattr(self, name))
        check_domains(self.allowed_media_domains or [])

    def _settle_speculation(self) -> None:
        if self.speculative_config is not None:
            settings, unused = read_speculative_config(self.speculative_config)
            for name, value in settings.items():
                if getattr(self, name) not in (None, value):
                    raise ValueError(f"speculative_config contradicts {name}")
                object.__setattr__(self, name, value)
            object.__setattr__(self, "speculative_config", None)
            if unused:
                keys = ", ".join(unused)
                logger.warning("speculative_config's %s is not needed, and has no effect.", keys)
        kind, named = self.speculative, self.draft_model is not None
        if kind in ("eagle3", "draft") and not named:
            raise ValueError(f"speculative={kind} needs a draft_model")
        if kind in ("ngram", "mtp") and named:
            raise ValueError(f"speculative={kind} takes no draft_model")
        if self.num_speculative_tokens and not self.speculates:
            raise ValueError("num_speculative_tokens needs speculative or a draft_model")

    @property
    def speculates(self) -> bool:
        return self.speculative is not None or self.draft_model is not None

    @property
    def clustered(self) -> bool:
        """Whether aserve is to start the ranks on hosts that it is given, by name or by Ray."""
        return self.hosts is not None or self.distributed_executor_backend == "ray"

    @property
    def ranks(self) -> int:
        return self.dp * self.pp * self.tp

    @property
    def replicas(self) -> int:
        """Sets of ranks that share nothing. The groups within one share their experts."""
        return self.dp // max(self.ep // self.tp, 1)
