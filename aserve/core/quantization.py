"""Which weight formats a checkpoint declares, in each quantization tool's own vocabulary."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from aserve.core.errors import StartupError
from aserve.core.safetensors_files import in_draft_layers

FP8_BLOCK = 128  # outputs and inputs that share a scale
FP4_BLOCK = 16  # inputs that share a scale
MX_BLOCK = 32  # the same in MXFP4
INT4_BLOCK = 32  # the fewest in INT4

FormatName = Literal["plain", "fp8", "block fp8", "nvfp4", "mxfp4", "int4"]
Packing = Literal["awq", "gptq", "gptq_v2", "compressed-tensors"]  # how INT4 is stored


class Quantization(Struct, frozen=True, kw_only=True):
    name: str
    formats: tuple[FormatName, ...]  # a checkpoint may mix them, and leave some linears plain
    fp8_inputs: bool = False  # whether FP8 weights take FP8 activations
    experts: FormatName | None = None  # of routed experts, where they have a format of their own
    packing: Packing | None = None
    group_sizes: tuple[int, ...] = ()  # of INT4, beside groups as wide as a weight
    # Whether every INT4 weight must have these, so that a missing tensor is an error.
    zero_points: bool = False
    activation_order: bool = False


_MODELOPT = {
    "FP8": Quantization(name="ModelOpt FP8", formats=("fp8",), fp8_inputs=True),
    "FP8_PER_CHANNEL_PER_TOKEN": Quantization(
        name="ModelOpt FP8", formats=("fp8",), fp8_inputs=True
    ),
    "FP8_PB_WO": Quantization(name="ModelOpt block FP8", formats=("block fp8",)),
    "FP8_BLOCK_SCALES": Quantization(name="ModelOpt block FP8", formats=("block fp8",)),
    "NVFP4": Quantization(name="ModelOpt NVFP4", formats=("nvfp4",)),
    "W4A16_NVFP4": Quantization(name="ModelOpt NVFP4", formats=("nvfp4",)),
}


def read_quantization(written: dict[str, Any]) -> Quantization | None:
    """None if the weights are plain, as where only the cache was quantized."""
    method = written.get("quant_method", "modelopt" if "quant_algo" in written else None)
    if str(method).lower() in ("awq", "gptq"):
        return _awq_or_gptq(str(method).upper(), written)
    if method == "fp8":
        block = written.get("weight_block_size")
        if block not in (None, [FP8_BLOCK] * 2) or written.get("fmt", "e4m3") != "e4m3":
            raise _unsupported(f"fp8 as {written.get('fmt', 'e4m3')} in blocks of {block}")
        if block:
            return Quantization(name="block FP8", formats=("block fp8",), fp8_inputs=True)
        return Quantization(name="FP8", formats=("fp8",), fp8_inputs=True)
    if method == "mxfp4":
        return Quantization(name="MXFP4", formats=("mxfp4",))
    if method == "modelopt":
        return _modelopt(dict(written.get("quantization") or written))
    if method == "compressed-tensors":
        return _compressed_tensors(written)
    raise _unsupported(str(method))


def with_expert_dtype(dense: Quantization, expert_dtype: object) -> Quantization:
    """DeepSeek V4's `expert_dtype` says how routed experts are stored beside block FP8 linears."""
    if expert_dtype == "fp8":
        return dense
    if expert_dtype == "fp4":
        return replace(dense, name=f"{dense.name} with MXFP4 experts", experts="mxfp4")
    raise _unsupported(f"experts in {expert_dtype}")


def _awq_or_gptq(name: str, written: dict[str, Any]) -> Quantization:
    """AutoAWQ, AutoGPTQ and GPTQModel each have a key of their own for the layout."""
    layouts: dict[str, Packing] = {"gptq": "gptq", "gptq_v2": "gptq_v2"}
    if name == "AWQ":
        layouts = {"gemm": "awq"}
    keys = "checkpoint_format", "format", "version"
    named = [str(written[key]).lower() for key in keys[: 2 + (name == "AWQ")] if written.get(key)]
    named += ["marlin"] * bool(written.get("is_marlin_format"))
    named += ["llm-awq"] * (written.get("backend") == "llm-awq")
    if other := next((layout for layout in named if layout not in layouts), None):
        raise _unsupported(f"{name} in the {other} layout")
    if (word := written.get("pack_dtype") or "int32") != "int32":
        raise _unsupported(f"{name} packed into {word}")
    if feature := next(filter(written.get, ("rotation", "adapter")), None):
        raise _unsupported(f"{name} and GPTQModel's {feature}")
    settings = [
        written,
        *(dict(each or {}) for each in dict(written.get("dynamic") or {}).values()),
    ]
    if bits := {each.get("bits", 4) for each in settings} - {4}:
        raise _unsupported(f"{name} of {bits.pop()} bits")
    return Quantization(
        name=name,
        formats=("int4",),
        packing=layouts[(named or [*layouts])[0]],
        group_sizes=_group_sizes(name, [each.get("group_size", 128) for each in settings]),
        zero_points=True,
        activation_order=bool(written.get("desc_act") and not written.get("static_groups")),
    )


def _group_sizes(name: str, written: list[Any]) -> tuple[int, ...]:
    """-1 and null stand for a group as wide as the weight."""
    sizes = tuple(dict.fromkeys(int(size) for size in written if size not in (None, -1)))
    for size in sizes:
        if size < 1 or size % INT4_BLOCK:
            raise _unsupported(f"{name} in groups of {size}")
    return sizes


def _modelopt(written: dict[str, Any]) -> Quantization | None:
    if written.get("quant_algo") is None:
        return None
    if (algorithm := str(written["quant_algo"]).upper()) == "MIXED_PRECISION":
        return _modelopt_mixed(dict(written.get("quantized_layers") or {}))
    if algorithm not in _MODELOPT:
        raise _unsupported(f"ModelOpt's {algorithm}")
    known = _MODELOPT[algorithm]
    if "nvfp4" in known.formats and written.get("group_size") not in (None, FP4_BLOCK):
        raise _unsupported(f"ModelOpt's {algorithm} in groups of {written['group_size']}")
    return known


def _modelopt_mixed(layers: dict[str, Any]) -> Quantization:
    """Each linear names its own algorithm. The loader tells them apart by their tensors."""
    read = (each for name, each in layers.items() if not in_draft_layers(name))
    kinds = [*dict.fromkeys(filter(None, (_modelopt(dict(each)) for each in read)))]
    if not kinds:
        raise _unsupported("ModelOpt's MIXED_PRECISION with no quantized_layers")
    formats = tuple(sorted({name for kind in kinds for name in kind.formats}))
    fp8_inputs = all(kind.fp8_inputs for kind in kinds if "nvfp4" not in kind.formats)
    return Quantization(name="ModelOpt mixed precision", formats=formats, fp8_inputs=fp8_inputs)


def _compressed_tensors(written: dict[str, Any]) -> Quantization | None:
    if (layout := dict(written.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise _unsupported(f"compressed-tensors' {layout}")
    if written.get("transform_config"):
        raise _unsupported("compressed-tensors' transforms")
    kinds: dict[FormatName, str] = {}
    fp8_inputs, int4 = True, []
    for group in dict(written.get("config_groups") or {}).values():
        weights = dict(dict(group).get("weights") or {})
        kind = f"{weights.get('type')}{weights.get('num_bits')} by {weights.get('strategy')}"
        if size := weights.get("block_structure") or weights.get("group_size"):
            kind += f" of {size}"
        if kind == f"float4 by tensor_group of {FP4_BLOCK}":
            kinds["nvfp4"] = "NVFP4"
            continue
        if kind.startswith(("int4 by group", "int4 by channel")):
            if group.get("input_activations"):
                raise _unsupported("compressed-tensors' int4 with quantized activations")
            if (layout := group.get("format") or written.get("format")) != "pack-quantized":
                raise _unsupported(f"compressed-tensors' int4 in the {layout} layout")
            kinds["int4"] = "W4A16"
            int4.append(weights)
            continue
        if kind == f"float8 by block of {[FP8_BLOCK] * 2}":
            kinds["block fp8"] = "block FP8"
        elif kind in ("float8 by tensor", "float8 by channel"):
            kinds["fp8"] = "FP8"
        else:
            raise _unsupported(f"compressed-tensors' {kind}")
        fp8_inputs &= bool(group.get("input_activations"))
    name = "compressed-tensors " + " and ".join(kinds.values())
    declared = Quantization(name=name, formats=(*kinds,), fp8_inputs=fp8_inputs)
    if not int4:
        return declared if kinds else None
    return replace(
        declared,
        packing="compressed-tensors",
        group_sizes=_group_sizes(name, [each.get("group_size") for each in int4]),
        zero_points=all(each.get("symmetric") is False for each in int4),
        activation_order=all(each.get("actorder") in (True, "group", "dynamic") for each in int4),
    )


def _unsupported(scheme: str) -> StartupError:
    return StartupError(
        f"Checkpoints quantized with {scheme} are not supported. Use one in FP8, NVFP4 or INT4 "
        "(AWQ, GPTQ or compressed-tensors W4A16), or the model's unquantized weights."
    )
