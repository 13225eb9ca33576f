"""Ask the driver's management library how GPUs are connected. CUDA itself does not say."""

import ctypes
from itertools import combinations

_NVLINK = 2  # NVML_P2P_CAPS_INDEX_NVLINK


def all_on_nvlink(uuids: list[str]) -> bool:
    """Whether every two of these GPUs have NVLink between them. False if NVML cannot say."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    if nvml.nvmlInit_v2():
        return False
    try:
        handles, status = [ctypes.c_void_p() for _ in uuids], ctypes.c_int()
        for uuid, handle in zip(uuids, handles, strict=True):
            if nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}".encode(), ctypes.byref(handle)):
                return False
        return not any(
            nvml.nvmlDeviceGetP2PStatus(*pair, _NVLINK, ctypes.byref(status)) or status.value
            for pair in combinations(handles, 2)
        )
    finally:
        nvml.nvmlShutdown()
