"""Checkpoints with public models' shapes and random weights, which every engine can load."""

import json
import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from statistics import NormalDist
from typing import Any, BinaryIO

import numpy as np
import tokenizers
from numpy.typing import NDArray

from aserve.bench import deepseek_v4
from aserve.bench.progress import ProgressLine
from aserve.bench.shapes import as_published
from aserve.bench.tensors import Tensors, tensor_groups
from aserve.core.errors import StartupError

_SPECIAL_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_TEMPLATE = "{{ messages | map(attribute='content') | join(' ') }}"
_BLOCK = 1 << 18  # weights drawn at a time
_ONE, _MINUS_FOUR = 0x3F80, 0xC080  # in BF16
_EXPONENT = 127 - 8  # of every scale, which gives quantized weights about the size of the others
_BYTES = {"U8": 1, "I8": 1, "F8_E4M3": 1, "F8_E8M0": 1, "BF16": 2, "F32": 4, "I32": 4, "I64": 8}
_INT4_STEP, _INT4_SPREAD = (
    0x3C00,
    2.56,
)  # 2 ** -7 in BF16, and the ordinary weights' spread in those


def write_checkpoint(config: dict[str, Any], folder: Path) -> None:
    """The same configuration always gives the same bytes."""
    v4 = config["model_type"] == "deepseek_v4"
    groups = (deepseek_v4.tensor_groups if v4 else tensor_groups)(config)
    files = {f"model-{n:05}-of-{len(groups):05}.safetensors": g for n, g in enumerate(groups, 1)}
    size = sum(_bytes(name, shape) for group in groups for name, shape in group.items())
    try:
        _claim(folder, size)
        _write_weights(folder, files, config)
        _write_tokenizer(folder, config["vocab_size"])
        weight_map = {name: file for file, group in files.items() for name in group}
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        # Last, so that a folder left half written is never taken for a model.
        (folder / "config.json").write_text(json.dumps(as_published(config), indent=2))
    except OSError as error:
        raise StartupError(f"{folder} cannot be written: {error.strerror}.") from None


def _claim(folder: Path, size: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise StartupError(f"{folder} is not empty. Name a new folder, or delete this one.")
    if size > (free := shutil.disk_usage(folder).free):
        raise StartupError(
            f"The checkpoint takes {size / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} GB free."
        )


def _write_weights(folder: Path, files: dict[str, Tensors], config: dict[str, Any]) -> None:
    # Looking random bits up among a bell curve's quantiles is several times faster than `normal`.
    bell = np.array([NormalDist().inv_cdf((n + 0.5) / 65536) for n in range(65536)], np.float32)
    ordinary = _bfloat16(0.02 * bell)
    # Large embeddings keep tokens distinct through the layers, so a router spreads them over its
    # experts. Tied to the head, they would make the model repeat one token.
    embedding = ordinary if config["tie_word_embeddings"] else _bfloat16(bell)

    taps = _bfloat16(0.5 * bell)  # of a convolution, which sums only a few inputs
    codes = np.arange(65536, dtype="<u2")
    fp8 = _fp8(0.02 * 2.0 ** (127 - _EXPONENT) * bell)
    pairs = {"F8_E4M3": fp8 << 8 | np.random.default_rng(0).permutation(fp8)}  # two weights a draw
    nibbles = (_INT4_SPREAD * bell + 8).round().clip(0, 15).astype("<u2")
    quads = sum(np.random.default_rng(n).permutation(nibbles) << 4 * n for n in range(4))
    adds_one = config["model_type"] == "qwen3_5_text"  # its norms, but for DeltaNet's own

    def write(seed: int, file: str) -> None:
        rng = np.random.default_rng(seed)
        with (folder / file).open("wb") as output:
            output.write(_header(files[file]))
            for name, shape in files[file].items():
                dtype = _dtype(name)
                if name.endswith(("norm.weight", "norm_f.weight")):
                    weight = 0 if adds_one and "linear_attn" not in name else _ONE
                    output.write(np.full(shape, weight, "<u2").data)
                elif name.endswith("dt_bias"):  # a recurrent state that fades slowly
                    output.write(np.full(shape, _MINUS_FOUR, "<u2").data)
                elif name.endswith(("_scales", ".scale")):
                    output.write(np.full(shape, _EXPONENT, np.uint8).data)
                elif name.endswith("weight_packed"):
                    _write_draws(output, rng, np.asarray(quads, "<u2"), 2 * math.prod(shape))
                elif name.endswith("weight_scale"):
                    output.write(np.full(shape, _INT4_STEP, "<u2").data)
                elif name.endswith("weight_shape"):
                    outputs, words = files[file][name.replace("_shape", "_packed")]
                    output.write(np.array([outputs, 8 * words], "<i8").data)
                elif _BYTES[dtype] == 1:
                    _write_draws(output, rng, pairs.get(dtype, codes), math.prod(shape) // 2)
                elif dtype == "I64":  # each token's experts
                    experts = np.tile(np.arange(config["n_routed_experts"]), (shape[0], 1))
                    output.write(
                        rng.permuted(experts, axis=1)[:, : shape[1]].astype("<i8").tobytes()
                    )
                elif name.endswith("bias"):
                    output.write(bytes(_bytes(name, shape)))
                elif dtype == "F32":
                    output.write(rng.normal(0, 0.02, shape).astype("<f4").data)
                else:
                    values = embedding if "embed" in name else taps if "conv" in name else ordinary
                    _write_draws(output, rng, values, math.prod(shape))

    progress = ProgressLine("Weight files", len(files))
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        for done in as_completed(pool.submit(write, *each) for each in enumerate(files)):
            done.result()
            progress.advance()
    finally:
        pool.shutdown(cancel_futures=True)


def _write_draws(
    output: BinaryIO, rng: np.random.Generator, values: NDArray[np.uint16], count: int
) -> None:
    for start in range(0, count, _BLOCK):
        size = min(_BLOCK, count - start)
        bits = rng.bit_generator.random_raw(-(-size // 4)).view(np.uint16)
        output.write(values.take(bits[:size], mode="wrap").data)


def _bfloat16(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    return ((values.view(np.uint32) + 0x8000) >> 16).astype("<u2")


def _fp8(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    """E4M3 codes. Values too small for its normal numbers become the least of those."""
    rounded = np.abs(values).clip(2**-6, 448).view(np.uint32) + (1 << 19) >> 20
    codes: NDArray[np.uint32] = rounded - (120 << 3) | np.signbit(values).astype(np.uint32) << 7
    return codes.astype("<u2")


def _bytes(name: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * _BYTES[_dtype(name)]


def _dtype(name: str) -> str:
    if name.endswith(("_blocks", "_scales")):
        return "U8"
    if name.endswith(("weight_packed", "weight_shape")):
        return "I32" if name.endswith("packed") else "I64"
    return "F32" if name.endswith("correction_bias") else deepseek_v4.stored_dtype(name) or "BF16"


def _header(tensors: Tensors) -> bytes:
    """That of a safetensors file. The library's own writer has no BF16 without torch."""
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in tensors.items():
        start, end = end, end + _bytes(name, shape)
        entries[name] = {"dtype": _dtype(name), "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _write_tokenizer(folder: Path, size: int) -> None:
    """Every ordinary token is a whole word, so each one that is sampled shows in a stream."""
    special = [*_SPECIAL_TOKENS.values()]
    words = special + [f"\u2581w{id}" for id in range(len(special), size)]
    ids = {word: id for id, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, special[0]))
    tokenizer.add_special_tokens(special)
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    (folder / "tokenizer.json").write_text(tokenizer.to_str(), "utf-8")
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | _SPECIAL_TOKENS))
