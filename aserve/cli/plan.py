"""Show what each rank would hold and say, without loading any weights."""

import argparse
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Annotated

from msgspec import Meta, Struct

from aserve.cli.flags import add_flags, read_flags
from aserve.cli.startup import MODEL_HELP
from aserve.core.checkpoint import fetch_checkpoint
from aserve.core.model_config import ModelConfig, read_model_config
from aserve.core.options import Options
from aserve.core.placement import place
from aserve.core.rank_plan import RankPlan, plan_rank
from aserve.core.sharding import Cut

GIB = 1 << 30
_LAYER = re.compile(r"(?<=layers\.)\d+")
_EXPERT = re.compile(r"(?<=experts\.)\d+")


class Device(Struct, kw_only=True):
    memory: Annotated[float, Meta(gt=0, le=1e6, description="Of each device, in GiB.")] = 80.0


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
        weights, token = plan.parameters * number, plan.cached_per_token * number
        left = max(memory * GIB * options.gpu_memory_utilization - weights, 0)
        rooms.append(int(left // token))
        layers = placement.layers
        yield f"Rank {placement.rank}: stage {placement.stage}, layers {layers[0]} to {layers[-1]}"
        yield f"  Weights: {weights:,} bytes ({weights / GIB:.2f} GiB)"
        yield from _slices(plan)
        yield f"  Cache: {token:,} bytes a token, and {left / GIB:.2f} GiB left for it"
        if plan.replicated and placement.width > 1:
            yield f"  In no pair, so replicated: {', '.join(plan.replicated)}"
        yield "  Collectives of a step, in order:" + ("" if plan.collectives else " none")
        yield from _collectives(map(str, plan.collectives))
    yield (
        f"On devices of {memory:g} GiB the cache holds at most {min(rooms):,} tokens. "
        "A step's working memory, which is measured at start-up, comes off that."
    )


def _slices(plan: RankPlan) -> Iterator[str]:
    kinds = {(_EXPERT.sub("*", _LAYER.sub("*", name)), cut): 0 for name, cut in plan.cuts.items()}
    for name, cut in kinds:
        yield f"    {name} [{_index(cut)}] of {list(cut.shape)}"


def _index(cut: Cut) -> str:
    spans = " + ".join(f"{span.start}:{span.stop}" for span in cut.spans) or ":"
    return ", ".join(spans if axis == cut.axis else ":" for axis in range(len(cut.shape)))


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
