"""One rank's LoRA adapters: all in host memory, and those that run also in the device's slots."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch

from aserve.core.adapters import AdapterSource
from aserve.core.capacity import Capacity
from aserve.core.messages import Load
from aserve.core.steps import RowAdmission, StepPlan
from aserve.kernels.lora.reference import RANK_GRAIN, LoraStacks, LoraWork
from aserve.kernels.lora.work_lists import list_tiles, most_tiles, tile_height
from aserve.layers.linear import Linear
from aserve.layers.loader import Loader
from aserve.layers.lora import Lora
from aserve.models.sharded import ShardedModel
from aserve.runner.adapter_weights import AdapterReader, AdapterShare
from aserve.runner.device import lazy_zeros
from aserve.runner.shapes import Shape
from aserve.runner.staging import StagedLists


class Adapters:
    """A linear gets stacks when an adapter first targets it, and deeper ones for a higher rank."""

    def __init__(
        self, load: Load, sharded: ShardedModel, loader: Loader, capacity: Capacity
    ) -> None:
        self.stacks: dict[Linear, LoraStacks] = {}
        self.has_graphs = True  # false while the adapted graphs lag behind the stacks
        self._load, self._model, self._kernels = load, sharded.model, loader.kernels
        self._device, self._dtype = loader.checkpoint.device, loader.checkpoint.dtype
        self._capacity = capacity
        # Groups that share experts may have to replay the same graph, whatever each one runs.
        self._in_every_step = sharded.placement.mesh.dp > 1
        self._shares: dict[int, AdapterShare] = {}  # by id
        self._grown: dict[Linear, LoraStacks] = {}  # for the adapters that have just been read
        self._newest: set[int] = set()
        self._row_slots = np.full(capacity.rows + 1, -1)
        self._assigned: dict[int, int] = {}  # by slot: the id that the scheduler gave it
        self._filled: dict[int, int] = {}  # and the id whose weights it has
        tokens = capacity.step_tokens
        tiles = most_tiles(tokens, tile_height(1), capacity.adapter_slots)
        self._lists = StagedLists([(tiles, 3), (tokens,)], self._device)
        self.read(load.adapters)
        self.keep(load.adapters)

    def read(self, sources: list[AdapterSource]) -> None:
        """Do all that can fail. Steps see no change before `keep`."""
        shares = {source.id: self._reader.read(source) for source in sources}
        ranks: dict[Linear, int] = {}
        for linear, parts in (each for share in shares.values() for each in share.items()):
            ranks[linear] = max(ranks.get(linear, 0), *(len(each.a) for each in parts.values()))
        self._grown = {
            linear: self._allocate(linear, rank)
            for linear, rank in ranks.items()
            if linear not in self.stacks or self.stacks[linear].b.shape[2] < rank
        }
        self._shares |= shares
        self._newest = set(shares)

    def keep(self, sources: list[AdapterSource]) -> None:
        """No step may be running, since its graph may read the stacks that this replaces."""
        self._shares = {source.id: self._shares[source.id] for source in sources}
        if self._grown and self._newest <= self._shares.keys():
            self.stacks |= self._grown
            self._filled, self.has_graphs = {}, False
        self._grown = {}

    def admit(self, admissions: list[RowAdmission]) -> None:
        for admission in admissions:
            self._row_slots[admission.row] = admission.adapter_slot
            self._assigned[admission.adapter_slot] = admission.sampling.adapter

    def write(self, plan: StepPlan, shape: Shape) -> Shape:
        """Queue the step's work lists and any adapter that it lacks. Returns the shape to run."""
        if not self.stacks:
            return shape
        slots = self._row_slots[plan.rows]
        if slots.max() < 0 and not self._in_every_step:
            return shape
        for slot in set(slots.tolist()) - {-1}:
            if self._filled.get(slot) != self._assigned[slot]:
                self._fill(slot, self._assigned[slot])
        token_slots = np.full(shape.tokens, -1)
        token_slots[: sum(plan.counts)] = slots.repeat(plan.counts)
        height = self._height(shape.tokens)
        order, tiles = list_tiles(token_slots, height, self._capacity.adapter_slots)
        self._lists.write([tiles, order])
        return shape._replace(adapted=True)

    @contextmanager
    def applied(self, shape: Shape) -> Iterator[None]:
        """If the shape is adapted, the linears apply the adapters meanwhile."""
        if not shape.adapted:
            yield
            return
        (tiles, order), height = self._lists.on_device, self._height(shape.tokens)
        count = most_tiles(shape.tokens, height, self._capacity.adapter_slots)
        work = LoraWork(order[: shape.tokens], tiles[:count], height)
        for linear, stacks in self.stacks.items():
            linear.lora = Lora(self._kernels, stacks, work)
        compiled = self._load.options.compile  # it would compile again, even during a capture
        try:
            with torch.compiler.set_stance("force_eager") if compiled else nullcontext():
                yield
        finally:
            for linear in self.stacks:
                del linear.lora

    @cached_property
    def _reader(self) -> AdapterReader:
        return AdapterReader(self._load.config, self._model, self._dtype)

    def _height(self, tokens: int) -> int:
        """The torch kernels take all of an adapter's tokens at once."""
        return tile_height(tokens) if self._kernels.name.startswith("triton") else tokens

    def _allocate(self, linear: Linear, rank: int) -> LoraStacks:
        slots, rank = self._capacity.adapter_slots, -(-rank // RANK_GRAIN) * RANK_GRAIN
        shapes = [weight.shard.held for weight in linear.matrices]
        ends = tuple(accumulate(outputs for outputs, _ in shapes))
        a, b = (
            lazy_zeros(slots, *shape, dtype=self._dtype, device=self._device)
            for shape in ((len(shapes), rank, shapes[0][1]), (ends[-1], rank))
        )
        return LoraStacks(a, b, ends)

    def _fill(self, slot: int, adapter: int) -> None:
        torch._foreach_zero_([each[slot] for s in self.stacks.values() for each in (s.a, s.b)])
        for linear, parts in self._shares[adapter].items():
            stacks = self.stacks[linear]
            for part, (a, b) in parts.items():
                end = stacks.ends[part]
                stacks.a[slot, part, : len(a)].copy_(a, non_blocking=True)
                stacks.b[slot, end - len(b) : end, : len(a)].copy_(b, non_blocking=True)
        self._filled[slot] = adapter
