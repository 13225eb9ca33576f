"""Fit the cache, and with it the context length, to the device's memory."""

import torch

from aserve.core.errors import StartupError
from aserve.core.messages import Load
from aserve.core.steps import Capacity

GIB = 1 << 30
_PAGE_SIZE = {"cpu": 16, "cuda": 128}  # on a GPU, a block of the attention kernels
_STEP_TOKENS = {"cpu": 512, "cuda": 4096}
_CPU_CACHE = 4 * GIB  # unless a single request needs more
_CUDA_CONTEXT = GIB  # what the driver, the libraries and the graphs take outside torch's allocator


def wanted_window(load: Load) -> int:
    asked, limit = load.options.max_model_len, load.config.context_length
    if asked is not None and asked > limit:
        raise StartupError(
            f"max_model_len={asked} is more than the {limit} tokens that this model was made for. "
            "Lower it, or set rope_scaling in the model's config.json."
        )
    return asked or limit


def step_tokens(load: Load, device: torch.device) -> int:
    return load.options.max_num_batched_tokens or _STEP_TOKENS[device.type]


def fit_capacity(load: Load, device: torch.device, cache_tokens: int) -> Capacity:
    options, page_size = load.options, _PAGE_SIZE[device.type]
    pages = -(-cache_tokens // page_size)
    if (options.max_model_len or 0) > pages * page_size:
        remedy = "kv_cache_tokens" if options.kv_cache_tokens else "the memory that aserve may use"
        raise StartupError(
            f"max_model_len={options.max_model_len} does not fit: the cache holds "
            f"{pages * page_size} tokens. Lower it, leave it out, or raise {remedy}."
        )
    return Capacity(
        rows=options.max_num_seqs,
        step_tokens=step_tokens(load, device),
        max_model_len=min(wanted_window(load), pages * page_size),
        pages=pages,
        page_size=page_size,
    )


def cache_tokens(load: Load, device: torch.device, room: int, token_bytes: int) -> int:
    """How many tokens to cache, given `room` bytes for them."""
    options, page_size = load.options, _PAGE_SIZE[device.type]
    fit = max(room // token_bytes // page_size - 1, 0) * page_size  # padding takes a page
    if fit < (options.kv_cache_tokens or 1):
        remedy = (
            "Raise gpu_memory_utilization, lower max_num_seqs or max_num_batched_tokens"
            if device.type == "cuda"
            else "Free some"
        )
        asked = options.kv_cache_tokens
        raise StartupError(
            f"Too little memory on {device}: beside the weights there is room to cache {fit} "
            + (f"tokens, not kv_cache_tokens={asked}. Lower it." if asked else "tokens.")
            + f" {remedy}, or use a smaller model."
        )
    window = -(-wanted_window(load) // page_size) * page_size
    if device.type == "cpu":
        fit = min(fit, max(_CPU_CACHE // token_bytes, window))
    # Twice what all rows can use at once leaves as much again for prefixes.
    return options.kv_cache_tokens or min(fit, 2 * options.max_num_seqs * window)


def free_gpu_memory(utilization: float, sharers: int) -> int:
    """What this rank may still allocate: within its share, and within what others have left."""
    free, total = torch.cuda.mem_get_info()
    share = total * utilization / sharers - torch.cuda.memory_reserved() - _CUDA_CONTEXT
    return int(min(share, free / sharers - _CUDA_CONTEXT))
