"""A checkpoint's tensors, read one at a time straight into their place on the device."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.nn import Parameter

from aserve.core.checkpoint import PICKLED_FILE, read_settings
from aserve.core.errors import StartupError
from aserve.core.host_memory import free_host_memory
from aserve.core.safetensors_files import INDEX_FILE, SINGLE_FILE
from aserve.core.sharding import Shard
from aserve.layers.module import Weight

# Files are unmapped after this many bytes are read, so that host memory never holds a second copy
# of the model. Unmapping after every tensor would parse a file's long header again each time.
_MAPPED_BYTES = 128 << 20
# Asking for the free memory takes longer than reading a small tensor, so it is done this seldom.
_UNCHECKED_BYTES = 16 << 20
_NESTING = re.compile(r"(?:language|text)_model\.")
# Makers store packed codes and bare exponents under any of these types.
RAW_BYTES = torch.uint8, torch.int8, torch.float8_e8m0fnu


class Checkpoint:
    def __init__(
        self,
        folder: Path,
        device: torch.device,
        dtype: torch.dtype,
        declared_name: Callable[[str], str] = str,  # the model's method of that name
        *,
        pickled: bool = False,  # whether to fall back on a pickle of tensors, as for drafters
        towers: bool = False,  # whether it is every tensor that is wanted, by its stored name
    ) -> None:
        self.device = device
        self.dtype = dtype  # of the model's activations and unquantized weights
        self._folder = folder
        self._files = _locate_tensors(folder, pickled)
        names = (
            {name: name for name in self._files} if towers else language_model_names(self._files)
        )
        self._stored_names = {declared_name(plain): stored for plain, stored in names.items()}
        self._transposed: dict[str, int] = {}
        self._open: dict[Path, Any] = {}
        self._unmap = ExitStack()
        self._mapped = self._known_free = 0

    def __contains__(self, name: object) -> bool:
        return name in self._stored_names

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored_names)

    def __len__(self) -> int:
        return len(self._stored_names)

    def transpose(self, *names: str, ndim: int = 3) -> None:
        """From now on, swap the last two axes of those of these tensors that have `ndim` axes."""
        self._transposed |= {self._stored_names[name]: ndim for name in names if name in self}

    def read(self, *weights: Weight) -> Tensor:
        """This rank's part of each weight in the model's dtype, joined along the first axis."""
        shapes = [weight.shard.held for weight in weights]
        heights = [shape[0] for shape in shapes]
        whole = self._empty((sum(heights), *shapes[0][1:]), self.dtype)
        for weight, place in zip(weights, whole.split(heights), strict=True):
            self._copy(weight.name, weight.shard, place)
        # torch.compile takes a parameter's shape as fixed, and a plain tensor's as varying.
        return Parameter(whole, requires_grad=False)

    def read_ahead(self, *weights: Weight) -> Tensor:
        """As `read`, for a tensor whose values nothing needs before the model's first step."""
        return self.read(*weights)

    def read_as(self, name: str, shard: Shard, dtype: torch.dtype) -> Tensor:
        """Wide floats and integers are converted within their kind. uint8 takes raw bytes."""
        part = self._empty(shard.held, dtype)
        self._copy(name, shard, part)
        return Parameter(part, requires_grad=False)

    def peek(self, name: str) -> Tensor:
        """All of a small tensor, on the host in float32."""
        return self._stored(name).to(torch.float32, copy=True)

    def stored_dtype(self, name: str) -> torch.dtype:
        return self._stored(name, touched=False).dtype

    def finish(self, on_chunk: Callable[[int, int], None]) -> None:
        """Wait until what `read_ahead` gave is filled."""

    def abandon(self) -> None:
        """Stop filling it."""

    def close_files(self) -> None:
        self._open, self._mapped = {}, 0
        self._unmap.close()

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(shape, device=self.device, dtype=dtype)
        if self.device.type == "cpu":
            if tensor.nbytes > self._known_free:
                if tensor.nbytes > (free := free_host_memory()):
                    raise MemoryError  # Linux would grant the memory, and then kill the process
                self._known_free = min(free, _UNCHECKED_BYTES)
            self._known_free -= tensor.nbytes
        return tensor

    def _stored(self, name: str, *, touched: bool = True) -> Tensor:
        """A view of the file, of which only the pages that are used get read."""
        if name not in self:
            if name.endswith(".weight") and f"{name.removesuffix('weight')}qweight" in self:
                raise StartupError(
                    f"The checkpoint in {self._folder} stores {name} as a qweight, in a format "
                    "that config.json does not declare. If it is GPTQ or AWQ, give config.json a "
                    "quantization_config with quant_method, bits and group_size, and for GPTQ "
                    "desc_act. Older tools left them in quantize_config.json or quant_config.json."
                )
            raise StartupError(
                f"The checkpoint in {self._folder} lacks the tensor {name}. Download it again, "
                "or check that config.json belongs to these weights."
            )
        if self._mapped > _MAPPED_BYTES:
            self.close_files()
        name = self._stored_names[name]
        with _reading(path := self._files[name]):
            if path not in self._open:
                self._open[path] = self._reader(path)
            stored: Tensor = self._open[path](name)
        self._mapped += stored.nbytes if touched else 0
        return stored.mT if self._transposed.get(name) == stored.ndim else stored

    def _reader(self, path: Path) -> Any:
        if path.name == PICKLED_FILE:
            return _unpickle(path).get
        return self._unmap.enter_context(safe_open(path, "pt")).get_tensor

    def _copy(self, name: str, shard: Shard, place: Tensor) -> None:
        stored = whole = self._stored(name)
        if stored.shape != shard.shape or _kind(stored.dtype) != _kind(place.dtype):
            name = self._stored_names[name]
            raise StartupError(
                f"The tensor {name} in {self._files[name]} is {stored.dtype} of shape "
                f"{list(stored.shape)}, but config.json calls for {_kind(place.dtype)} of shape "
                f"{list(shard.shape)}. Check that the two belong together."
            )
        if stored.dtype in RAW_BYTES:
            stored = stored.view(place.dtype)
        if shard.stack is not None:
            stored = stored[shard.stack.start : shard.stack.stop]
        spans = shard.spans or (range(shard.shape[shard.axis]),)
        for span, part in zip(spans, place.split([*map(len, spans)], shard.axis), strict=True):
            self._move(name, whole, stored.narrow(shard.axis, span.start, len(span)), part)

    def _move(self, name: str, stored: Tensor, source: Tensor, target: Tensor) -> None:
        """`source` is a view of `stored`, which is all of the tensor."""
        target.copy_(source)


def _kind(dtype: torch.dtype) -> str:
    """A tensor can be read as any dtype of the stored one's kind."""
    if dtype in RAW_BYTES:
        return "bytes"
    if dtype.itemsize == 1:
        return str(dtype)
    return "floats" if dtype.is_floating_point else "integers"


def language_model_names(stored: Iterable[str]) -> dict[str, str]:
    """The language model's stored names, by the names that a text-only checkpoint would give them.

    Multimodal checkpoints write `model.language_model.layers`, `language_model.model.layers` or
    `model.text_model.layers`. Their other tensors are vision and audio towers, which are left out.
    """
    names = {_NESTING.sub("", name, 1): name for name in stored if not name.startswith("visual.")}
    if any(plain != name for plain, name in names.items()):
        outer = "lm_head.", "mtp."
        names = {plain: n for plain, n in names.items() if plain != n or plain.startswith(outer)}
    return names


def _unpickle(path: Path) -> dict[str, Tensor]:
    """`weights_only` refuses a file that would run code."""
    try:
        return dict(torch.load(path, "cpu", weights_only=True, mmap=True))
    except Exception as error:  # torch raises whatever a damaged file leads its parser to
        reason = str(error).partition("\n")[0]
        raise StartupError(f"{path} cannot be read as tensors alone ({reason}).") from None


def _locate_tensors(folder: Path, pickled: bool) -> dict[str, Path]:
    index, single = folder / INDEX_FILE, folder / SINGLE_FILE
    # As in transformers, the single file wins: saving over a sharded model leaves its index behind.
    if single.exists():
        with _reading(single), safe_open(single, "pt") as file:
            return dict.fromkeys(file.keys(), single)
    if not index.exists() and pickled and (file := folder / PICKLED_FILE).exists():
        return dict.fromkeys(_unpickle(file), file)
    if not index.exists():
        raise StartupError(
            f"{folder} has neither {single.name} nor {index.name}. Only safetensors weights "
            "can be loaded; transformers' save_pretrained writes them."
        )
    names = read_settings(index).get("weight_map")
    if not isinstance(names, dict):
        raise StartupError(f"{index} has no weight_map. Download it again.")
    files = {name: folder / str(file) for name, file in names.items()}
    if missing := sorted(path.name for path in set(files.values()) if not path.exists()):
        raise StartupError(
            f"{folder} lacks {', '.join(missing)}, which {index.name} names. Download it again."
        )
    return files


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} cannot be read ({error}). Download it again.") from None
