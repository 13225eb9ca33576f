"""Quantized experts, stored in each of the ways in which quantization tools leave them."""

import re
from types import SimpleNamespace

import torch
from safetensors.torch import load_file

from tests.models.quantized import LINEARS, SCHEMES, write_twins

STACK = re.compile(r"(.*)\.(experts\.(gate_up|up|down)_proj|(in|out)put_linear\.weight)$")


def by_transformers(_, name, stack):
    """Block FP8, whose tensors transformers' own quantizer names and fills."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = SimpleNamespace(weight_block_size=(128, 128), scale_fmt="float")
    tensors = Fp8Quantize(SimpleNamespace(quantization_config=config)).convert({name: stack})
    values, scales = tensors.values()
    return tensors, values.float() * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)


def each_expert(write, stack, parts):
    """The tensors of each part of each expert, such as its gates and its ups, and the twin."""
    written = [[write(part) for part in expert.chunk(parts)] for expert in stack]
    twin = torch.stack([torch.cat([twin for _, twin in expert]) for expert in written])
    return [[tensors for tensors, _ in expert] for expert in written], twin


def apart(write, name, stack, block="experts"):
    """ModelOpt and llm-compressor make a linear of each expert's each projection."""
    stem, first = STACK.match(name)[1], bool(re.search("gate_up|input_linear", name))
    projections = ("gate_proj", "up_proj") if first else ("down_proj",)
    experts, twin = each_expert(write, stack, len(projections))
    tensors = {
        f"{stem}.{block}.{index}.{projection}.{key}": tensor
        for index, expert in enumerate(experts)
        for projection, part in zip(projections, expert, strict=True)
        for key, tensor in part.items()
    }
    return tensors, twin


def under_moe(write, name, stack):
    return apart(write, name, stack, "moe.experts")


def stacked(write, name, stack, parts=1):
    experts, twin = each_expert(write, stack, parts)
    tensors = {}
    for key in experts[0][0]:
        joined = [torch.cat([torch.atleast_1d(part[key]) for part in each]) for each in experts]
        tensors[companion(name, key)] = torch.stack(joined)
    return tensors, twin


def stacked_by_halves(write, name, stack):
    """Gates and ups were quantized apart, so an expert has two global scales."""
    return stacked(write, name, stack, 2 if "gate_up" in name else 1)


def transposed(write, name, stack):
    """ModelOpt keeps gpt-oss's [experts, inputs, outputs], with one global scale for all."""
    shape = stack.mT.shape
    written, twin = write(stack.mT.flatten(0, 1))
    tensors = {
        companion(name, key): part.unflatten(0, shape[:2]).mT.contiguous() if part.ndim else part
        for key, part in written.items()
    }
    return tensors, twin.view(shape).mT.contiguous()


def unzipped(write, name, stack):
    """llm-compressor takes apart gpt-oss's stacks, in which gates and ups alternate."""
    order = gates_first(stack.shape[2]) if "gate_up" in name else torch.arange(stack.shape[2])
    tensors, twin = apart(write, name, stack.mT[:, order].contiguous())
    return tensors, twin[:, order.argsort()].mT.contiguous()


def unzipped_biases(name, stack):
    stem = name.rpartition(".")[0]
    parts = dict(gate=stack[:, ::2], up=stack[:, 1::2]) if "gate_up" in name else dict(down=stack)
    return {
        f"{stem}.{index}.{projection}_proj.bias": bias.clone(memory_format=torch.contiguous_format)
        for projection, biases in parts.items()
        for index, bias in enumerate(biases)
    }


def gates_first(outputs):
    return torch.arange(outputs).view(-1, 2).T.flatten()


def companion(name, key):
    if name.endswith(".weight"):
        return name.removesuffix("weight") + key
    return name if key == "weight" else f"{name}_{key}"


def write_layout(source, folder, scheme, layout):
    """The checkpoint and its twin. `layout` takes the scheme's writer, a stack's name and it."""
    config, write, _ = SCHEMES[scheme]
    narrow, wide = {}, load_file(source / "model.safetensors")
    for name, weight in wide.items():
        if weight.ndim == 3 and STACK.match(name):
            tensors, wide[name] = layout(write, name, weight)
        elif layout is unzipped and name.endswith("_proj_bias"):
            tensors = unzipped_biases(name, weight)
        elif re.search(LINEARS, name) and not re.search(r"in_proj_[ab]+\.", name):
            written, wide[name] = write(weight)
            tensors = {companion(name, key): part for key, part in written.items()}
        else:
            tensors = {name: weight}
        narrow |= tensors
    return write_twins(source, folder, narrow, wide, config)
