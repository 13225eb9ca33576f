"""Which device and number type a rank uses, and how tensors get on and off it."""

import gc
import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from aserve.core.cache_layout import CacheLayout
from aserve.core.errors import StartupError
from aserve.core.model_config import ModelConfig
from aserve.core.options import Options
from aserve.kernels.hardware import FP8_SINCE


def choose_device(options: Options, local_rank: int = 0, local_ranks: int = 1) -> torch.device:
    """Also makes it the calling thread's current device."""
    if options.device == "cpu" or (options.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise StartupError(
            f"device=cuda was asked for, but torch {torch.__version__} finds no GPU. Check the "
            "driver, CUDA_VISIBLE_DEVICES and that torch is a CUDA build, or use device=cpu."
        )
    count = torch.cuda.device_count()
    if local_ranks > count and not options.share_gpu:
        raise StartupError(
            f"{local_ranks} ranks on this host need a GPU each, and it has {count}. Use fewer "
            "ranks, or set share_gpu for development."
        )
    device = torch.device("cuda", local_rank % count)
    torch.cuda.set_device(device)
    return device


def count_sharers(device: torch.device, local_ranks: int) -> int:
    """How many of a host's ranks `choose_device` puts on this device."""
    if device.type == "cpu":
        return local_ranks
    return len(range(device.index, local_ranks, torch.cuda.device_count()))


def check_capability(
    options: Options, config: ModelConfig, layout: CacheLayout, capability: tuple[int, int]
) -> None:
    """Refuse before the weights are read what Triton would fail to compile after it."""
    formats = set(config.quantization.formats if config.quantization else ())
    fp8 = formats & {"fp8", "block fp8"}
    for used, feature, least in (
        (fp8 or options.quantization, "A GEMM with FP8 weights", FP8_SINCE),
        (options.kv_cache_dtype == "fp8", "kv_cache_dtype=fp8", FP8_SINCE),
        (formats - fp8, "A GEMM with 4-bit weights", (8, 0)),
        (any(group.kind != "gqa" for group in layout.groups), "Latent attention", (8, 0)),
    ):
        if used and capability < least:
            raise StartupError(
                f"{feature} needs a GPU of compute capability {least[0]}.{least[1]}, and this one "
                f"has {capability[0]}.{capability[1]}. Use a newer one, or device=cpu."
            )


def choose_dtype(options: Options, config: ModelConfig, device: torch.device) -> torch.dtype:
    dtypes = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
    if options.dtype != "auto":
        return dtypes[options.dtype]
    stored = dtypes.get(config.dtype, torch.float32)
    # Float32 has no use for the tensor cores, and is many times slower on a GPU.
    return torch.bfloat16 if stored == torch.float32 and device.type == "cuda" else stored


def choose_cache_dtype(options: Options, dtype: torch.dtype) -> torch.dtype:
    return torch.float8_e4m3fn if options.kv_cache_dtype == "fp8" else dtype


def lazy_zeros(
    *shape: int, dtype: torch.dtype, device: torch.device, sparse: bool = False
) -> Tensor:
    """Zeros that on the CPU take memory only once they are written.

    Say `sparse` if writes lie far apart. Each would otherwise wait for a huge page to be cleared.
    """
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    size = math.prod(shape) * dtype.itemsize
    data = mmap.mmap(-1, size, mmap.MAP_PRIVATE) if sparse else np.zeros(size, np.uint8)
    return torch.frombuffer(data, dtype=dtype).view(shape)


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Queue a copy to the device. It is staged in pinned memory, so the host never waits."""
    if device.type == "cpu":
        return torch.from_numpy(array)
    return torch.from_numpy(array).pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """Queue a copy to the host, which may be read once the stream has passed this point."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def return_memory(device: torch.device) -> None:
    """Give back what a closed model held."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()  # one for each stream that was ever used
        torch.cuda.empty_cache()


@contextmanager
def memory_errors(device: torch.device, remedy: str, purpose: str) -> Iterator[None]:
    """Report a lack of memory at start-up, with what the user can do about it."""
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        raise StartupError(f"Too little memory on {device} for {purpose}. {remedy}") from None
