"""GPU addresses that stay reserved while the memory behind them is given back.

This is the CUDA driver's virtual memory management, for which torch has no interface.
"""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64
from functools import cache

import torch

_PINNED, _ON_DEVICE, _READ_AND_WRITE, _OUT_OF_MEMORY = 1, 1, 3, 2  # the driver's constants
_NONE = c_uint64(0)  # for flags, offsets and hints


class AddressRange:
    """Nothing may be using it on the GPU when it is unmapped."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._device, self._mapped, self._address = device, False, c_uint64()
        self._properties = (c_int * 8)(_PINNED, 0, _ON_DEVICE, device.index or 0)
        grain = c_size_t()
        _call("cuMemGetAllocationGranularity", byref(grain), self._properties, c_int(0))
        self._used, self._size = size, c_size_t(-(-size // grain.value) * grain.value)
        _call("cuMemAddressReserve", byref(self._address), self._size, _NONE, _NONE, _NONE)

    def map(self) -> None:
        """The contents are undefined. Raises `MemoryError` if the GPU has no room."""
        memory = c_uint64()
        _call("cuMemCreate", byref(memory), self._size, self._properties, _NONE)
        try:
            _call("cuMemMap", self._address, self._size, _NONE, memory, _NONE)
        finally:
            _call("cuMemRelease", memory)  # the mapping keeps it, so unmapping frees it
        self._mapped = True
        access = (c_int * 3)(_ON_DEVICE, self._device.index or 0, _READ_AND_WRITE)
        _call("cuMemSetAccess", self._address, self._size, access, c_size_t(1))

    def unmap(self) -> None:
        if self._mapped:
            _call("cuMemUnmap", self._address, self._size)
            self._mapped = False

    def close(self) -> None:
        self.unmap()
        _call("cuMemAddressFree", self._address, self._size)

    def storage(self) -> torch.UntypedStorage:
        """It does not own the memory."""
        make = torch._C._construct_storage_from_data_pointer
        return make(self._address.value, self._device, self._used)  # type: ignore[return-value]


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if (status := getattr(_driver(), function)(*arguments)) == _OUT_OF_MEMORY:
        raise MemoryError
    if status:
        raise RuntimeError(f"{function} failed with the CUDA driver's error {status}.")
