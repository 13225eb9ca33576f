"""Nemotron Nano Omni's preprocessing, which transformers has only with torchvision."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from transformers.models.auto.image_processing_auto import get_image_processor_config

_DEFAULTS = {
    "patch_size": 16,
    "downsample_ratio": 0.5,
    "min_num_patches": 1024,
    "max_num_patches": 13312,
    "max_model_len": 16384,
    "norm_mean": OPENAI_CLIP_MEAN,
    "norm_std": OPENAI_CLIP_STD,
}


class OmniProcessor:
    name, placeholder = "aserve's own", "<image>"
    known_settings = frozenset(("min_num_patches", "max_num_patches"))

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.settings = _DEFAULTS | get_image_processor_config(folder) | settings
        self.setting = self.settings.get
        self._merge = round(1 / self.settings["downsample_ratio"])

    def __call__(self, image: Image.Image) -> tuple[str, dict[str, Tensor]]:
        settings, size = self.settings, self.settings["patch_size"]
        rows, columns = self._grid(image.height / size, image.width / size)
        # In floats, because the model was trained on the overshoot that bytes would clip.
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None].contiguous().float()
        pixels = F.interpolate(
            pixels, (rows * size, columns * size), mode="bicubic", antialias=True
        )
        mean, std = (
            torch.tensor(settings.get(f"image_{name}") or settings[f"norm_{name}"])[:, None, None]
            for name in ("mean", "std")
        )
        pixels = pixels[0].div_(255).sub_(mean).div_(std).view(3, rows, size, columns, size)
        patches = pixels.permute(1, 3, 0, 2, 4).reshape(rows * columns, -1)
        text = f"<img>{self.placeholder * (rows * columns // self._merge**2)}</img>"
        return text, {"pixel_values": patches, "image_grid_hw": torch.tensor([[rows, columns]])}

    def _grid(self, height: float, width: float) -> list[int]:
        """In patches: the image's own size, within the limits, and in whole tokens."""
        merge, least = self._merge, self.settings["min_num_patches"]
        most = (self.settings["max_model_len"] - 4) * merge**2
        most = max(min(most, self.settings["max_num_patches"] or most), least)
        sides = [round(height + 0.5), round(width + 0.5)]
        if (shrink := math.sqrt(most / math.prod(sides))) < 1:
            sides = [max(math.floor(shrink * side), 1) for side in sides]
        if math.prod(sides) < least < most:
            sides = [math.ceil(math.sqrt(least / math.prod(sides)) * side) for side in sides]
        for axis in 0, 1:
            above = -(-sides[axis] // merge) * merge
            fits = above == sides[axis] or above * sides[1 - axis] <= most
            sides[axis] = above if fits else max(above - merge, merge)
        return sides
