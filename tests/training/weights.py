"""A checkpoint as a few steps of training might leave it."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file


def trained(base, folder, change=lambda tensors: tensors, **config):
    """Every float tensor moves, so any that an update misses shows."""
    shutil.copytree(base, folder, dirs_exist_ok=True)
    generator, file = torch.Generator().manual_seed(1), folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    for name, tensor in tensors.items():
        if tensor.is_floating_point() and tensor.itemsize > 1:
            tensor *= 1 + 0.3 * torch.rand(tensor.shape, generator=generator)
        elif tensor.ndim > 1 and "tid2eid" not in name:  # quantized values or their scales
            tensors[name] = tensor.view(torch.uint8).roll(1, 0).view(tensor.dtype)
    save_file(change(tensors), file, metadata={"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def without(name):
    return lambda tensors: {key: value for key, value in tensors.items() if key != name}
