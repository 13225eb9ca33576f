"""Checks of a rank's own GPU: its driver, Triton and DeepGEMM."""

import ctypes
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from aserve.core.findings import Trouble
from aserve.core.quantization import FP8_BLOCK
from aserve.kernels.gemm import reference as gemm
from aserve.kernels.norm import reference as norm
from aserve.kernels.suite import triton_kernels

_EXPOSE = (
    "Install NVIDIA's driver. A container also needs NVIDIA's container toolkit and --gpus all."
)
_CONTROL = Path("/dev/nvidiactl")
_NO_DEVICE = 100
_ADVICE_BY_ERROR = {  # of cuInit
    _NO_DEVICE: "Check CUDA_VISIBLE_DEVICES, and that the job or container was given GPUs.",
    802: "Start nvidia-fabricmanager, in the driver's version. NVSwitch machines need it.",
    803: "The driver's library and its kernel module differ. Reboot, if it was just upgraded.",
    804: "Take CUDA's compat folder out of LD_LIBRARY_PATH: this GPU does not support it.",
}
_TOLERANCE = 0.02  # of a relative error; BF16's rounding accounts for about 0.003


def expected(device: str) -> bool:
    """Whether aserve is meant to run on GPUs here, even if they do not work."""
    return device == "cuda" or (device == "auto" and bool(_library() or _CONTROL.exists()))


def driver(device: str) -> str:
    """Asks the driver itself, since torch answers every fault with `is_available() == False`."""
    if device == "cpu":
        raise Trouble("skip", "--device cpu was asked for")
    if not expected(device):
        raise Trouble("skip", "there is no NVIDIA driver, so aserve runs on the CPU")
    if (library := _library()) is None:
        raise Trouble("FAIL", "libcuda.so.1 was not found", _EXPOSE)
    version, name = ctypes.c_int(), ctypes.c_char_p(b"an unknown error")
    library.cuDriverGetVersion(ctypes.byref(version))
    supported = f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    if error := library.cuInit(0):
        library.cuGetErrorName(error, ctypes.byref(name))
        raise Trouble(
            "warn" if error == _NO_DEVICE and device == "auto" else "FAIL",
            f"the driver for {supported} does not start: {(name.value or b'').decode()} ({error})",
            _ADVICE_BY_ERROR.get(error, ""),
        )
    if not (built := torch.version.cuda) or int(built.split(".")[0]) > version.value // 1000:
        raise Trouble(
            "FAIL",
            f"the driver supports {supported}, and torch is built for {built or 'the CPU'}",
            "Upgrade the driver, or " * bool(built) + f"pip install a torch for {supported}.",
        )
    torch.cuda.init()
    cards = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    kinds = Counter(
        f"{card.name} (sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB)"
        for card in cards
    )
    listed = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    return f"{listed}. The driver supports {supported}, and torch is built for {built}"


def kernels(device: torch.device) -> str:
    _require_gpu(device)
    x, residual, weight = _random(device, (16, 1024), (16, 1024), (1024, 1024))
    triton, gain = triton_kernels(), norm.Norm(weight[0], 1e-5)
    wanted = norm.add_norm(x, residual, gain).plain
    _compare("the norm", triton.add_norm(x, residual, gain).plain, wanted)
    _compare("the GEMM", triton.linear(x, weight, None), x.float() @ weight.float().T)
    return "Triton compiles a norm and a GEMM, and they agree with torch"


def deep_gemm(device: torch.device) -> str:
    _require_gpu(device)
    if find_spec("deep_gemm") is None:
        raise Trouble("skip", "it is not installed, so Triton multiplies block FP8 weights")
    from aserve.kernels.deep_gemm.backend import DeepGemmKernels, import_deep_gemm

    if isinstance(library := import_deep_gemm(), str):
        raise Trouble("FAIL", library)
    if torch.cuda.get_device_capability(device)[0] != 9:
        raise Trouble("skip", "it imports, but aserve uses its GEMMs only on Hopper")
    x, weight = _random(device, (256, 1024), (1024, 1024))
    matrix = gemm.quantize(weight, blockwise=True)
    assert matrix.blocks is not None
    matrix = matrix._replace(tiles=matrix.blocks[::FP8_BLOCK].contiguous())
    rows = gemm.GemmInput(None, *norm.quantize_rows(x))
    found = DeepGemmKernels(library).multiply(rows, matrix, None)
    _compare("the GEMM", found, gemm.multiply(rows, matrix, None))
    return "it compiles a block FP8 GEMM, which agrees with torch"


def _library() -> ctypes.CDLL | None:
    with suppress(OSError):
        return ctypes.CDLL("libcuda.so.1")
    return None


def _require_gpu(device: torch.device) -> None:
    if device.type != "cuda":
        raise Trouble("skip", "it needs a GPU")


def _random(device: torch.device, *shapes: tuple[int, int]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(device, torch.bfloat16) for shape in shapes]


def _compare(what: str, found: Tensor | None, wanted: Tensor | None) -> None:
    assert found is not None and wanted is not None
    error = float((found.float() - wanted.float()).norm() / wanted.float().norm())
    if not error < _TOLERANCE:
        raise Trouble("FAIL", f"{what} differs from torch's, by a relative error of {error:.2g}")
