"""transformers' processor for a checkpoint, for images alone, with or without torchvision."""

from pathlib import Path
from typing import Any

import transformers
from PIL import Image
from torch import Tensor
from transformers.models.auto.image_processing_auto import get_image_processor_config
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.utils import is_torchvision_available

# SmolVLM's own processor needs num2words for videos, and writes the same text for images.
_PROCESSORS = {**PROCESSOR_MAPPING_NAMES, "smolvlm": "Idefics3Processor"}


class Processor:
    def __init__(self, folder: Path, model_type: str, settings: dict[str, Any]) -> None:
        kind: Any = getattr(transformers, _PROCESSORS[model_type])

        class ForImages(kind):  # type: ignore[misc]
            def check_argument_for_proper_class(self, name: str, argument: object) -> None:
                pass

        # A video processor needs torchvision, and an audio processor files that may be absent.
        others = [
            name for name in kind.get_attributes() if name.startswith(("video", "feature", "audio"))
        ]
        parts: dict[str, Any] = dict.fromkeys(others, False)
        if model_type == "gemma4_unified":  # its own needs torchvision, and only regroups patches
            written = get_image_processor_config(folder)
            name = "Gemma4ImageProcessor" + ("" if is_torchvision_available() else "Pil")
            parts["image_processor"] = getattr(transformers, name).from_dict(written)
        self._inner = ForImages.from_pretrained(folder, trust_remote_code=False, **parts)
        self._images, self.settings = self._inner.image_processor, dict(settings)
        self.name, self.placeholder = type(self._images).__name__, str(self._inner.image_token)
        self.known_settings = {*self._images.valid_kwargs.__annotations__}

    def setting(self, name: str) -> Any:
        return self.settings.get(name, getattr(self._images, name, None))

    def __call__(self, image: Image.Image) -> tuple[str, dict[str, Tensor]]:
        """The text that takes the placeholder's place, and the model's inputs."""
        inputs = self._inner(
            images=[image],
            text=[f"a {self.placeholder} b"],
            return_tensors="pt",
            return_text_replacement_offsets=True,
            **self.settings,
        )
        ((written,),) = inputs.pop("text_replacement_offsets")
        tensors = {name: each for name, each in inputs.items() if isinstance(each, Tensor)}
        return written["replacement"], tensors
