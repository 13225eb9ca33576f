"""What a device has, where a kernel's choice of tiles depends on it."""

import torch

HOPPER_SHARED_MEMORY = 227 * 1024


def fits_large_tiles(device: torch.device) -> bool:
    """Whether a program gets as much shared memory as on Hopper. The interpreter has no limit."""
    if device.type != "cuda":
        return True
    properties = torch.cuda.get_device_properties(device)
    most: int = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
    return most >= HOPPER_SHARED_MEMORY


def multiprocessors(device: torch.device) -> int:
    """The interpreter stands for a device with two."""
    if device.type != "cuda":
        return 2
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
