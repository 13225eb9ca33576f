"""Allocate a stage's pool of pages, and give each of its layers a view of it."""

import torch

from aserve.core.capacity import Capacity
from aserve.layers.mixer import PagedCache
from aserve.models.sharded import ShardedModel
from aserve.runner.device import lazy_zeros


def allocate_cache(
    sharded: ShardedModel,
    capacity: Capacity,
    dtype: torch.dtype,
    device: torch.device,
    spare_positions: int = 0,
) -> list[torch.Tensor]:
    layout, size, pages = sharded.cache_layout, capacity.page_size, capacity.pages + 1
    tensors = [
        lazy_zeros(pages, size * layout.width, dtype=dtype, device=device)
        for _ in range(layout.tensors)
    ]
    owners = [each for module in sharded.modules for each in module.find(PagedCache)]
    for number, (owner, (group, index)) in enumerate(zip(owners, layout.places, strict=True)):
        tensor, packed = divmod(index, layout.packs[group])
        if layout.offsets:  # as [pages, slots of a page, numbers of a slot]
            spec = owner.cache_spec
            shape = size // spec.tokens_per_slot, spec.slot[0]
            start = layout.offsets[number] * size
            cache = tensors[tensor][:, start : start + shape[0] * shape[1]].unflatten(1, shape)
        else:
            cache = tensors[tensor].view(-1, *layout.groups[group].slot)[packed * size :]
        owner.attach(cache, group, capacity.max_model_len + spare_positions)
    return tensors
