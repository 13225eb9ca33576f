"""Turn an image into what the ranks are sent, and say what that will be like for this model."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from aserve.core.checkpoint import read_settings
from aserve.core.errors import StartupError
from aserve.core.images import HostTensor, Image, ImageSupport
from aserve.core.tokenizer_files import read_tokenizer
from aserve.vision.config import OMNI, read_config, rotary_axes
from aserve.vision.omni_processor import OmniProcessor
from aserve.vision.processors import Processor
from aserve.vision.towers import TOWERS

_LARGEST_SIDE, _SMALLEST_SIDE = 4096, 64  # no model's default takes more pixels than the first


class Preprocessor:
    def __init__(self, folder: Path, settings: dict[str, Any], dtype: str) -> None:
        """`settings` override the processor's, and `dtype` is the model's."""
        self._config = config = read_config(read_settings(folder / "config.json"))
        kind, self._axes = config.model_type, rotary_axes(config)
        self._processor = processor = (
            OmniProcessor(folder, settings) if kind == OMNI else Processor(folder, kind, settings)
        )
        if unknown := sorted(settings.keys() - processor.known_settings):
            known = ", ".join(sorted(processor.known_settings))
            raise StartupError(f"mm_processor_kwargs has {unknown[0]}. This model takes {known}.")
        if (token := read_tokenizer(folder).id_to_token(config.image_token_id)) is None:
            raise StartupError(f"The tokenizer lacks the image token, {config.image_token_id}.")
        self._token = token
        self._dtype = getattr(torch, dtype)
        self._normalization = None
        # Bytes are a quarter as much to send, and the device converts them far more quickly.
        if kind in TOWERS and kind != OMNI:
            self._normalization, self._dtype = self._read_normalization(), torch.uint8
            processor.settings |= {"do_rescale": False, "do_normalize": False}
        if kind in ("idefics3", "smolvlm"):  # its tiles are all whole, and need no mask
            processor.settings["do_pad"] = False

    def __call__(self, image: PIL.Image.Image, digest: str) -> tuple[str, Image]:
        text, inputs = self._processor(image)
        inputs["pixel_values"] = inputs["pixel_values"].to(self._dtype)
        columns = 0
        if self._axes:
            columns = int(inputs["image_grid_thw"][0, 2]) // self._processor.setting("merge_size")
        hosted = {name: _on_host(each) for name, each in inputs.items()}
        tokens = text.count(self._token)
        return text, Image(digest=digest, tokens=tokens, columns=columns, inputs=hosted)

    def describe(self) -> ImageSupport:
        config, processor = self._config, self._processor
        largest, two_way, longest_span = self._blank(_LARGEST_SIDE), self._two_way(), 0
        if two_way:
            each = getattr(config, "mm_tokens_per_image", None)
            longest_span = each or processor.setting("max_soft_tokens")
        deep = config.model_type == "qwen3_vl"
        return ImageSupport(
            model_type=config.model_type,
            processor=processor.name,
            placeholder=processor.placeholder,
            token_id=config.image_token_id,
            largest=largest,
            smallest=largest if config.model_type in TOWERS else self._blank(_SMALLEST_SIDE),
            two_way=two_way,
            two_way_tokens=longest_span,
            rotary_axes=self._axes,
            added_layers=len(config.vision_config.deepstack_visual_indexes) if deep else 0,
            normalization=self._normalization,
        )

    def _blank(self, side: int) -> Image:
        _, image = self(PIL.Image.new("RGB", (side, side)), "")
        if not image.tokens:
            raise ValueError("its processor writes no image token")
        for name in [name for name in image.inputs if name.startswith("pixel_")]:
            image.inputs[name] = image.inputs[name]._replace(data=None)
        return image

    def _two_way(self) -> Literal["all", "windowed"] | None:
        kind, text = self._config.model_type, self._config.get_text_config()
        if kind == "gemma3" or getattr(text, "use_bidirectional_attention", None) == "vision":
            return "windowed" if kind == "gemma4" else "all"
        return None

    def _read_normalization(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        setting = self._processor.setting
        scale = np.full(3, setting("rescale_factor") if setting("do_rescale") else 1.0)
        shift = np.zeros(3)
        if setting("do_normalize"):
            scale, shift = np.divide([scale, shift - setting("image_mean")], setting("image_std"))
        return tuple(scale.tolist()), tuple(shift.tolist())


def _on_host(tensor: Tensor) -> HostTensor:
    data = tensor.contiguous().view(-1).view(torch.uint8).numpy().tobytes()
    return HostTensor(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), data)
