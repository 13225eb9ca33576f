"""transformers' own way from a conversation with images to a reply's logprobs."""

import json
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers.image_utils import load_image
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.utils import is_torchvision_available

from aserve.vision.omni_processor import OmniProcessor


class Oracle:
    def __init__(self, folder, dtype=torch.float32, device="cpu", **settings):
        kind = json.loads((folder / "config.json").read_text())["model_type"]
        omni = kind == "nemotron_h_omni"
        loader = (
            transformers.NemotronH_Omni_Reasoning_V3
            if omni
            else transformers.AutoModelForImageTextToText
        )
        self.model = loader.from_pretrained(folder, dtype=dtype).to(device)
        self.processor, self.settings = load_processor(folder, kind), settings

    def inputs(self, messages):
        processor = self.processor
        template = processor.chat_template or processor.tokenizer.chat_template
        text = processor.tokenizer.apply_chat_template(
            messages, chat_template=template, tokenize=False, add_generation_prompt=True
        )
        parts = (part for each in messages for part in each["content"] if "image" in part)
        images = [load_image(_as_text_if_path(part["image"])) for part in parts]
        settings = dict(return_tensors="pt", add_special_tokens=False, **self.settings)
        return processor(images=images or None, text=[text], **settings).to(self.model.device)

    @torch.no_grad()
    def logprobs(self, messages, tokens):
        """The prompt's length, and a line for each of the reply's tokens."""
        inputs = dict(self.inputs(messages))
        ids, count = inputs["input_ids"], inputs["input_ids"].shape[1]
        inputs["input_ids"] = torch.cat([ids, ids.new_tensor([tokens[:-1]])], 1)
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        for name in {"token_type_ids", "mm_token_type_ids"} & inputs.keys():
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(tokens) - 1))
        logits = self.model(**inputs, use_cache=False).logits[0, count - 1 :]
        return count, logits.float().log_softmax(-1).cpu()

    def check_greedy(self, messages, reply, vocabulary=259):
        """Each token is transformers' own choice, unless its two best were within 1e-3."""
        count, lines = self.logprobs(messages, reply.token_ids)
        assert reply.usage.prompt_tokens == count
        chosen = lines[range(len(lines)), reply.token_ids]
        assert (lines[:, :vocabulary].max(-1).values - chosen).max() <= 1e-3
        assert (chosen - torch.tensor(reply.logprobs)).abs().max() <= 1e-3


def _as_text_if_path(image):
    return str(image) if isinstance(image, Path) else image


def load_processor(folder, kind):
    """Without torchvision, two image processors are stood in for. Wherever it is installed, the
    same tests take transformers' own."""
    own = getattr(transformers, PROCESSOR_MAPPING_NAMES[kind])
    parts = {name: False for name in own.get_attributes() if name.startswith(("video", "feature"))}
    if kind in STAND_INS and not is_torchvision_available():
        parts["image_processor"] = STAND_INS[kind](folder)
    elif kind == "nemotron_h_omni":
        parts["image_processor"] = (
            transformers.NemotronH_Omni_Reasoning_V3ImageProcessor.from_pretrained(folder)
        )
    with (
        mock.patch.multiple(
            own, check_argument_for_proper_class=mock.Mock(), __repr__=lambda _: kind
        ),
        # SmolVLM's processor insists on this package, which only videos use.
        mock.patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),
    ):
        return own.from_pretrained(folder, **parts)


class OmniImages:
    downsample_ratio = 0.5

    def __init__(self, folder):
        self._own = OmniProcessor(folder, {})

    def __call__(self, images, **settings):
        each = [self._own(image)[1] for image in images]
        return {name: torch.cat([inputs[name] for inputs in each]) for name in each[0]}


class UnifiedImages(transformers.Gemma4ImageProcessorPil):
    """Gemma 4's, with patches as large as its tokens."""

    def __init__(self, folder):
        patch = json.loads((folder / "preprocessor_config.json").read_text())["patch_size"]
        super().__init__(patch_size=3 * patch, pooling_kernel_size=1, max_soft_tokens=70)


STAND_INS = {"nemotron_h_omni": OmniImages, "gemma4_unified": UnifiedImages}
