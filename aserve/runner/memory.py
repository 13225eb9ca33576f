"""Fit the KV cache, and with it the context length, to the device's memory."""

import math
from collections.abc import Callable

import torch
from msgspec.structs import replace

from aserve.core.capacity import CacheSizes, Capacity
from aserve.core.errors import StartupError
from aserve.core.messages import Load
from aserve.core.options import Options
from aserve.models.sharded import ShardedModel
from aserve.runner.drafter_setup import describe_drafter
from aserve.runner.executor import Executor
from aserve.runner.logprobs import SCORED_AT_ONCE

GIB = 1 << 30
_PAGE_SIZE = {"cpu": 16, "cuda": 128}  # on a GPU, a block of the attention kernels
_OFFLINE_IDLE_PAGES = 2048
_STEP_TOKENS = {"cpu": 512, "cuda": 4096}
_CPU_CACHE = 4 * GIB  # unless a single request needs more
_ROLLBACK = 7  # draft tokens; each costs every recurrent layer a little memory for every request
_RUNNING_STATES = 0.7  # the most of the cache's memory that running requests' states may take
_WIDENED_SHARE = 0.7  # the most of a rank's memory for weights that could stay packed
_CUDA_CONTEXT = GIB  # what the driver, the libraries and the graphs take outside torch's allocator


def wanted_capacity(load: Load, device: torch.device, sharded: ShardedModel) -> Capacity:
    """The limits that the options ask for, with no pages yet."""
    options, limit = load.options, load.config.context_length
    if (options.max_model_len or 0) > limit:
        raise StartupError(
            f"max_model_len={options.max_model_len} is more than the {limit} tokens that this "
            "model was made for. Lower it, or give --hf-overrides a rope_scaling."
        )
    most_drafts = options.num_speculative_tokens
    if (work := sharded.draft_work) is not None:
        most_drafts = most_drafts or work.most_drafts
        if work.block:
            most_drafts = min(most_drafts, work.most_drafts)
    step_tokens = options.max_num_batched_tokens or _STEP_TOKENS[device.type]
    if load.images and step_tokens < load.images.two_way_tokens:  # and the decodes beside it
        step_tokens = load.images.two_way_tokens + min(step_tokens, options.max_num_seqs)
    return Capacity(
        rows=options.max_num_seqs,
        step_tokens=step_tokens,
        max_model_len=options.max_model_len or limit,
        pages=0,
        page_size=math.lcm(_PAGE_SIZE[device.type], sharded.cache_layout.page_multiple),
        windows=sharded.cache_layout.windows,
        asked_tokens=options.kv_cache_tokens,
        # The CPU's pages take memory once they are used, and most lines' are never read again.
        idle_pages=_OFFLINE_IDLE_PAGES if load.offline and device.type == "cpu" else None,
        reuses_prefixes=options.enable_prefix_caching,
        snapshots=0 if sharded.recurrent else None,
        rollback=_ROLLBACK if sharded.recurrent and options.speculates else 0,
        asked_drafts=most_drafts,
        drafter=describe_drafter(sharded, device),
        adapter_slots=options.max_loras,
    )


def working_memory(build_trial: Callable[[], Executor], wanted: Capacity, load: Load) -> int:
    """What serving takes on a GPU beside weights and cache, found by running the largest step."""
    torch.cuda.empty_cache()  # what stacking and quantizing left would hide the step's needs
    without_tables = torch.cuda.memory_reserved()
    trial = build_trial()
    torch.cuda.empty_cache()  # the layers have let go of an earlier trial's cache
    torch.cuda.reset_peak_memory_stats()
    before, used = torch.cuda.memory_reserved(), torch.cuda.memory_allocated()
    trial.run_dummy_steps(largest=True)
    step = max(torch.cuda.max_memory_reserved() - before, torch.cuda.max_memory_allocated() - used)
    del trial
    torch.cuda.empty_cache()
    logprobs = 12 * max(SCORED_AT_ONCE, wanted.rows) * load.config.vocab_size
    # One step lies in the graphs' pool, and one outside it.
    return int(before - without_tables + 2 * step + logprobs)


def divide_memory(
    wanted: Capacity, device: torch.device, room: int, slot_bytes: int, state_bytes: int
) -> CacheSizes:
    """Running requests' states come first. Snapshots and pages then get half of the rest each."""
    page_bytes = max(slot_bytes * wanted.page_size, 1)  # a stage may have no attention layer
    rows, snapshots = wanted.rows, 4 * wanted.rows + 16
    if state_bytes:
        free = room - page_bytes * wanted.pages_for(wanted.asked_tokens or 0, rows)
        rows = min(rows, max(int(_RUNNING_STATES * free / state_bytes) - 1, 1))
        spare = max(free - (rows + 1) * state_bytes, 0) // 2
        snapshots = min(
            snapshots, (min(spare, _CPU_CACHE) if device.type == "cpu" else spare) // state_bytes
        )
        room -= (rows + 1 + snapshots) * state_bytes
    return CacheSizes(
        _count_pages(replace(wanted, rows=rows), device, room, page_bytes), rows, snapshots
    )


def _count_pages(wanted: Capacity, device: torch.device, room: int, page_bytes: int) -> int:
    asked, rows = wanted.asked_tokens, wanted.rows
    fit = max(room // page_bytes - 1, 0)  # padding tokens take a page
    if fit < wanted.pages_for(asked or 1, rows):
        remedy = (
            "Raise gpu_memory_utilization, lower max_num_seqs or max_num_batched_tokens"
            if device.type == "cuda"
            else "Free some"
        )
        raise StartupError(
            f"Too little memory on {device}: beside the weights there is room to cache "
            + f"{wanted.tokens_in(fit)} tokens"
            + (f", not kv_cache_tokens={asked}. Lower it." if asked else ".")
            + f" {remedy}, or use a smaller model."
        )
    if asked:
        return wanted.pages_for(asked, rows)
    one_request = wanted.pages_for(wanted.max_model_len, 1)
    if device.type == "cpu":
        fit = min(fit, max(_CPU_CACHE // page_bytes, one_request))
    # Twice what all rows can use at once leaves as much again for the prefix cache.
    return min(fit, 2 * rows * one_request)


def fit_capacity(wanted: Capacity, sizes: CacheSizes, options: Options) -> Capacity:
    """Cut the context length to what one request can reach in a pool of this size."""
    pages, snapshots = sizes.pages, None if wanted.snapshots is None else sizes.snapshots
    wanted = replace(wanted, rows=sizes.rows, snapshots=snapshots)
    longest = wanted.tokens_in(pages, requests=1)
    if asked := wanted.asked_tokens:
        longest = min(longest, wanted.pages_of(asked) * wanted.page_size)
    if (options.max_model_len or 0) > longest:
        remedy = "kv_cache_tokens" if asked else "the memory that aserve may use"
        raise StartupError(
            f"max_model_len={options.max_model_len} does not fit: the cache holds "
            f"{longest} tokens. Lower it, leave it out, or raise {remedy}."
        )
    return replace(wanted, pages=pages, max_model_len=min(wanted.max_model_len, longest))


def fits_in_fp8(load: Load, sharded: ShardedModel, sharers: int) -> bool:
    """Whether a rank's weights, with every linear and expert in FP8, leave room for a cache."""
    size = sum(w.shard.numel * (1 if w.quantizable else 2) for w in sharded.model.weights())
    free = free_gpu_memory(load.options.gpu_memory_utilization, sharers, load.replicas)
    return size <= _WIDENED_SHARE * free


def free_gpu_memory(utilization: float, sharers: int, replicas: int = 1) -> int:
    """What this rank may still allocate: within its share, and within what others have left.

    Only its own replica's ranks divide what is left: another replica may already hold its cache.
    """
    free, total = torch.cuda.mem_get_info()
    share = total * utilization / sharers - torch.cuda.memory_reserved() - _CUDA_CONTEXT
    return int(min(share, free / -(-sharers // replicas) - _CUDA_CONTEXT))
