"""Show each rank's weights, cache and collectives, without loading the model."""

import argparse
import math
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass

from aserve.cli.flags import add_flags, read_flags
from aserve.cli.startup import MODEL_HELP
from aserve.core.checkpoint import fetch_checkpoint
from aserve.core.model_config import ModelConfig, read_model_config
from aserve.core.options import OPTIONS_CONFIG, Options
from aserve.core.placement import place
from aserve.core.quantization import FP4_BLOCK, FP8_BLOCK
from aserve.core.rank_plan import RankPlan, plan_rank
from aserve.core.sharding import Shard

USAGE = "MODEL"
EXAMPLES = """
aserve plan HuggingFaceTB/SmolLM2-135M-Instruct --pp 2
# Would it fit on four GPUs of 24 GiB? Only config.json is read.
aserve plan /models/llama --tp 4 --quantization fp8 --memory 24
"""
GIB = 1 << 30
_LAYER = re.compile(r"(?<=layers\.)\d+")
_EXPERT = re.compile(r"(?<=experts\.)\d+")
_NARROW = re.compile(r"((?<!kv_b)_proj|_with_mqa|_linear|\.w[123])\.weight$")


@dataclass(frozen=True, kw_only=True, config=OPTIONS_CONFIG)
class Device:
    memory: Annotated[float, Field(gt=0, le=1e6, description="Of each device, in GiB.")] = 80.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_flags(parser, "device", Device)
    add_flags(parser, "engine", Options)


def run(arguments: argparse.Namespace) -> None:
    options, device = read_flags(arguments, Options), read_flags(arguments, Device)
    config = read_model_config(fetch_checkpoint(arguments.model, weights=False))
    print(*describe(config, options, device.memory), sep="\n")


def describe(config: ModelConfig, options: Options, memory: float) -> Iterator[str]:
    placements = (place(config, options, rank) for rank in range(options.ranks))
    plans = [(placement, plan_rank(config, options, placement)) for placement in placements]
    wide = options.dtype == "float32" or (
        (options.dtype, options.device, config.dtype) == ("auto", "cpu", "float32")
    )
    number = 4 if wide else 2
    rooms = []
    for placement, plan in plans:
        weights = _weight_bytes(plan, config, options, number)
        token = plan.cached_per_token * (1 if options.kv_cache_dtype == "fp8" else number)
        left = max(memory * GIB * options.gpu_memory_utilization - weights, 0)
        rooms.append(int(left // token))
        layers = placement.layers
        yield f"Rank {placement.rank}: stage {placement.stage}, layers {layers[0]} to {layers[-1]}"
        yield f"  Weights: {weights:,} bytes ({weights / GIB:.2f} GiB)"
        yield from _slices(plan)
        yield f"  Cache: {token:,} bytes a token, and {left / GIB:.2f} GiB left for it"
        if plan.experts is not None and options.ep > 1:
            yield f"  Experts: {plan.experts.own[0]} to {plan.experts.own[-1]}"
        if plan.replicated and placement.width > 1:
            yield f"  In no pair, so replicated: {', '.join(plan.replicated)}"
        yield "  Collectives of a step, in order:" + ("" if plan.collectives else " none")
        yield from _collectives(map(str, plan.collectives))
    if not min(rooms):
        yield (
            f"On devices of {memory:g} GiB the model does not fit: the weights of rank "
            f"{rooms.index(0)} leave no room for a cache. Raise --tp or --pp, or quantize."
        )
        return
    yield (
        f"On devices of {memory:g} GiB the cache holds at most {min(rooms):,} tokens. "
        "A step's working memory, which is measured at start-up, comes off that."
    )


def _weight_bytes(plan: RankPlan, config: ModelConfig, options: Options, number: int) -> int:
    """A checkpoint is taken to quantize every linear that can be held narrow."""
    if config.quantization is None and options.quantization is None:
        return plan.parameters * number
    grain = config.quantization.grain if config.quantization else 1
    narrow = {FP4_BLOCK: 1 / 2 + 1 / FP4_BLOCK, FP8_BLOCK: 1 + 4 / FP8_BLOCK}.get(grain, 1)
    sizes = {name: math.prod(cut.held) for name, cut in plan.cuts.items()}
    return int(sum(n * (narrow if _NARROW.search(name) else number) for name, n in sizes.items()))


def _slices(plan: RankPlan) -> Iterator[str]:
    kinds = {(_EXPERT.sub("*", _LAYER.sub("*", name)), cut): 0 for name, cut in plan.cuts.items()}
    for name, cut in kinds:
        yield f"    {name} [{_index(cut)}] of {list(cut.shape)}"


def _index(cut: Shard) -> str:
    spans = " + ".join(f"{span.start}:{span.stop}" for span in cut.spans) or ":"
    axes = [spans if axis == cut.axis else ":" for axis in range(len(cut.shape))]
    if cut.stack is not None and len(cut.stack) < cut.shape[0]:
        axes[0] = f"{cut.stack.start}:{cut.stack.stop}"
    return ", ".join(axes)


def _collectives(lines: Iterable[str]) -> Iterator[str]:
    """Consecutive layers that issue the same ones are listed once."""
    by_layer = [
        (layer, [_LAYER.sub("*", line) for line in own])
        for layer, own in groupby(lines, key=_LAYER.findall)
    ]
    for issued, alike in groupby(by_layer, key=lambda entry: entry[1]):
        layers = [number for layer, _ in alike for number in layer]
        if layers:
            yield f"    for each of layers {layers[0]} to {layers[-1]}:"
        yield from (f"{'  ' * bool(layers)}    {line}" for line in issued)
