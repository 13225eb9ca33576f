"""Quantized copies of small checkpoints, each beside a twin with the same weights in float32."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

FP8, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
LINEARS = r"(_proj\w*|\.w\d|put_linear)\.weight$"
# Every input is whole blocks, also on two ranks.
SIZES = dict(hidden_size=256, intermediate_size=384, num_hidden_layers=2, initializer_range=0.06)
EXPERTS = dict(vocab_size=259, moe_intermediate_size=256, q_lora_rank=128, v_head_dim=64, **SIZES)


def compressed_tensors(bits, strategy, activations, **more):
    weights = dict(type="float", num_bits=bits, strategy=strategy, **more)
    group = dict(weights=weights, input_activations=dict(num_bits=bits) if activations else None)
    return dict(quant_method="compressed-tensors", config_groups={"group_0": group})


def fp8(name, rows, columns, shape=None, exponents=False):
    def write(weight):
        height, width = rows or len(weight), columns or weight.shape[1]
        lines = [line.split(width, 1) for line in weight.split(height)]
        scales = torch.tensor([[block.abs().max() / 448 for block in line] for line in lines])
        if exponents:
            scales = scales.log2().ceil().exp2()
        spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)
        spread = spread[: weight.shape[0], : weight.shape[1]]
        values = (weight / spread).to(FP8)
        stored = scales if shape is None else shape(scales).contiguous()
        return {
            "weight": values,
            name: stored.to(E8M0) if exponents else stored,
        }, values.float() * spread

    return write


def nvfp4(codes_name, second_name, power):
    def write(weight):
        blocks, second = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * 448)
        scales = (blocks.abs().amax(-1) / 6 / second).to(FP8)
        steps = scales.float()[..., None] * second
        nearest = ((blocks / steps).abs()[..., None] - FP4).abs().argmin(-1)
        codes = (nearest + 8 * (blocks < 0)).flatten(1).to(torch.uint8)
        packed = codes[:, ::2] + 16 * codes[:, 1::2]
        tensors = {codes_name: packed, "weight_scale": scales, second_name: second**power}
        return tensors, (FP4[nearest] * blocks.sign() * steps).flatten(1)

    return write


# The config, what becomes of a weight, and the form in which it is held.
SCHEMES = {
    "deepseek": (
        dict(quant_method="fp8", fmt="e4m3", weight_block_size=[128, 128]),
        fp8("weight_scale_inv", 128, 128),
        "block fp8",
    ),
    "modelopt fp8": (
        dict(quant_method="modelopt", quant_algo="FP8"),
        fp8("weight_scale", None, None, torch.squeeze),
        "fp8",
    ),
    "modelopt block": (
        dict(quant_method="modelopt", quant_algo="fp8_pb_wo"),
        fp8("weight_scale", 128, 128, lambda scales: scales[:, None, :, None]),
        "block fp8",
    ),
    "modelopt nvfp4": (
        dict(quantization=dict(quant_algo="NVFP4")),
        nvfp4("weight", "weight_scale_2", 1),
        "nvfp4",
    ),
    "compressed fp8": (compressed_tensors(8, "channel", True), fp8("weight_scale", 1, None), "fp8"),
    "compressed fp8 weights": (
        compressed_tensors(8, "channel", False),
        fp8("weight_scale", 1, None),
        "fp8",
    ),
    "compressed block weights": (
        compressed_tensors(8, "block", False, block_structure=[128, 128]),
        fp8("weight_scale", 128, 128),
        "block fp8",
    ),
    "compressed nvfp4": (
        compressed_tensors(4, "tensor_group", True, group_size=16),
        nvfp4("weight_packed", "weight_global_scale", -1),
        "nvfp4",
    ),
}


def write_quantized(source, folder, scheme, spared="lm_head"):
    """The quantized checkpoint and its twin. Names that hold `spared` stay as they are."""
    config, write, _ = SCHEMES[scheme]
    narrow, wide = {}, load_file(source / "model.safetensors")
    for name, weight in wide.items():
        if re.search(LINEARS, name) and spared not in name:
            tensors, twin = write(weight.flatten(0, -2))
            if weight.ndim == 3:
                tensors = {k: part.unflatten(0, weight.shape[:2]) for k, part in tensors.items()}
            wide[name] = twin.view_as(weight)
            narrow |= {name.removesuffix("weight") + key: part for key, part in tensors.items()}
        else:
            narrow[name] = weight
    return write_twins(source, folder, narrow, wide, config)


def write_twins(source, folder, narrow, wide, config, **outer):
    folders = [shutil.copytree(source, folder / name) for name in ("narrow", "wide")]
    for target, tensors in zip(folders, (narrow, wide), strict=True):
        save_file(tensors, target / "model.safetensors", {"format": "pt"})
    if "quant_method" in config:
        written = json.loads((source / "config.json").read_text())
        (folders[0] / "config.json").write_text(
            json.dumps(written | outer | {"quantization_config": config})
        )
    else:
        (folders[0] / "hf_quant_config.json").write_text(json.dumps(config))
    return folders


def write_mxfp4(source, folder):
    """A gpt-oss with random MXFP4 experts, and its twin, which transformers dequantizes."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    wide, generator = load_file(source / "model.safetensors"), torch.Generator().manual_seed(0)
    narrow = dict(wide)
    for name in [name for name in wide if name.endswith("_proj")]:
        experts, inputs, outputs = narrow.pop(name).shape
        shape, drawn = (
            (experts, outputs, inputs // 32),
            dict(dtype=torch.uint8, generator=generator),
        )
        codes = narrow[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **drawn)
        scales = narrow[f"{name}_scales"] = torch.randint(119, 125, shape, **drawn)
        wide[name] = convert_moe_packed_tensors(codes, scales, dtype=torch.float32).contiguous()
    return write_twins(source, folder, narrow, wide, dict(quant_method="mxfp4"))


def write_deepseek_v4(source, folder, expert_dtype="fp4"):
    """Block FP8 under DeepSeek V4's names. Instruct models have exponents for scales and routed
    experts in MXFP4. Base models have float32 scales and FP8 experts."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    narrow, wide = {}, load_file(source / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for name, weight in wide.items():
        if not re.search(LINEARS, name):
            narrow[name] = weight
            continue
        if ".experts." in name and expert_dtype == "fp4":
            shape, drawn = (len(weight), weight.shape[1] // 32), dict(generator=generator)
            codes = torch.randint(256, (*shape, 16), **drawn).byte()
            exponents = torch.randint(119, 124, shape, **drawn).byte()
            twin = convert_moe_packed_tensors(codes[None], exponents[None], dtype=torch.float32)
            wide[name] = twin[0].T.contiguous()
            values, scales = codes.flatten(1).view(torch.int8), exponents.view(E8M0)
        else:
            tensors, wide[name] = fp8("scale", 128, 128, exponents=expert_dtype == "fp4")(weight)
            values, scales = tensors["weight"], tensors["scale"]
        narrow |= {name: values, name.removesuffix("weight") + "scale": scales}
    config = SCHEMES["deepseek"][0] | dict(scale_fmt="ue8m0")
    return write_twins(source, folder, narrow, wide, config, expert_dtype=expert_dtype)
