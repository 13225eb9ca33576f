"""What `aserve plan` prints, read off the model's own modules. It runs as a child process."""

import re
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby

import torch
from msgspec import json

from aserve.core.errors import StartupError
from aserve.core.options import Options
from aserve.core.placement import Mesh
from aserve.core.plan_query import PlanQuery
from aserve.core.sharding import Shard
from aserve.layers.formats import FORMATS
from aserve.layers.module import Weight
from aserve.layers.recurrent import RecurrentMixer
from aserve.models.sharded import ShardedModel
from aserve.runner.device import choose_cache_dtype, choose_dtype
from aserve.runner.memory import GIB
from aserve.runner.states import state_bytes
from aserve.runner.vision_setup import tower_size

_LAYER = re.compile(r"(?:(?<=layers\.)|(?<=\.h\.))\d+")
_EXPERT = re.compile(r"(?<=experts\.)\d+")


def describe(query: PlanQuery) -> Iterator[str]:
    config, options, memory = query.config, query.options, query.memory
    dtype = choose_dtype(
        options, config, torch.device("cpu" if options.device == "cpu" else "cuda")
    )
    rooms, long_rooms, mesh = [], [], Mesh.of(options)
    tower = tower_size(config, options) * dtype.itemsize
    yield from _layout(options, mesh)
    for rank in range(mesh.ranks):
        sharded = ShardedModel(config, options, rank, query.drafter)
        weights = dict.fromkeys(
            w for module in sharded.modules for w in module.weights()
        )  # a tied embedding counts once
        size = int(
            sum(w.shard.numel * (_quantized_bytes(query, w) or dtype.itemsize) for w in weights)
        )
        size += tower * sharded.placement.embeds
        layout, layers = sharded.cache_layout, sharded.layers
        slot = layout.numbers_per_slot * choose_cache_dtype(options, dtype).itemsize
        token = slot * len(layout.groups)
        left = max(memory * GIB * options.gpu_memory_utilization - size, 0)
        rooms.append(int(left // max(token, 1)))
        long_rooms.append(int(left // max(slot * layout.windows.count(None), 1)))
        group = f"group {sharded.placement.group}, " * (mesh.dp > 1)
        place = f"{group}stage {sharded.placement.stage}"
        yield f"Rank {rank}: {place}, layers {layers[0]} to {layers[-1]}"
        yield f"  Weights: {size:,} bytes ({size / GIB:.2f} GiB)"
        yield from _slices(weights)
        if tower and sharded.placement.embeds:
            yield f"    the whole vision tower, of {tower:,} bytes"
        yield f"  Cache: {token:,} bytes a token, and {left / GIB:.2f} GiB left for it"
        if state := state_bytes([*sharded.model.find(RecurrentMixer)], 0, dtype):
            yield f"    Each running request also takes {state:,} bytes of recurrent state"
        for window in sorted(set(filter(None, layout.windows))):
            freed = slot * layout.windows.count(window)
            yield f"    {freed:,} of them are freed once the token is {window:,} tokens back"
        if sharded.moe_block is not None and options.ep > 1:
            experts = sharded.moe_block.share.own
            yield f"  Experts: {experts[0]} to {experts[-1]}"
        if sharded.replicated and options.tp > 1:
            yield f"  In no pair, so replicated: {', '.join(sharded.replicated)}"
        yield "  Collectives of a step, in order:" + ("" if sharded.collectives else " none")
        yield from _collectives(map(str, sharded.collectives))
    if not min(rooms):
        sharding = "--ep, --tp" if config.experts else "--tp"
        yield (
            f"On devices of {memory:g} GiB the model does not fit: the weights of rank "
            f"{rooms.index(0)} leave no room for a cache. Raise {sharding} or --pp, or quantize."
        )
        return
    more = f"up to {min(long_rooms):,}" if None in layout.windows else "more"
    yield (
        f"On devices of {memory:g} GiB the cache holds at most {min(rooms):,} tokens"
        + (f" for each of the {options.dp} groups" * (options.dp > 1))
        + (f" in every layer, and {more} as sliding windows free theirs" * any(layout.windows))
        + ". A step's working memory, which is measured at start-up, comes off that."
    )


def _layout(options: Options, mesh: Mesh) -> Iterator[str]:
    if options.replicas > 1:
        yield (
            f"{options.replicas} replicas that share nothing take {options.ranks} devices in all. "
            "The ranks below are those of each."
        )
    if mesh.dp > 1:
        yield (
            f"{mesh.dp} data-parallel groups share their experts over {mesh.ep} ranks of each "
            "stage. Each group has its own scheduler and cache."
        )


def _quantized_bytes(query: PlanQuery, weight: Weight) -> float | None:
    """Of one weight. A quantized checkpoint is taken to quantize every linear that it can."""
    if not weight.quantizable:
        return None
    declared = query.config.quantization
    if declared and declared.experts and weight.routed:
        return FORMATS[declared.experts].bytes_per_weight
    formats = [FORMATS[name] for name in declared.formats] if declared else []
    if sizes := [each.bytes_per_weight for each in formats if each.can_hold(weight)]:
        return max(sizes)
    return FORMATS["fp8"].bytes_per_weight if query.options.quantization else None


def _slices(weights: Iterable[Weight]) -> Iterator[str]:
    kinds = ((_EXPERT.sub("*", _LAYER.sub("*", each.name)), each.shard) for each in weights)
    for name, shard in dict.fromkeys(kinds):
        yield f"    {name} [{_index(shard)}] of {list(shard.shape)}"


def _index(shard: Shard) -> str:
    spans = " + ".join(f"{span.start}:{span.stop}" for span in shard.spans) or ":"
    axes = [spans if axis == shard.axis else ":" for axis in range(len(shard.shape))]
    if shard.stack is not None and len(shard.stack) < shard.shape[0]:
        axes[0] = f"{shard.stack.start}:{shard.stack.stop}"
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


if __name__ == "__main__":
    try:
        print(*describe(json.decode(sys.stdin.read(), type=PlanQuery)), sep="\n")
    except StartupError as error:
        sys.exit(str(error))
