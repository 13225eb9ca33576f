"""Small random image-to-text checkpoints, written by transformers, with their processors' files."""

import copy
import io
import json
import struct
import zlib

import numpy as np
import PIL.Image
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText, NemotronH_Omni_Reasoning_V3

from tests.checkpoints import HYBRIDS, MORE_FAMILIES, SMALL, write_tokenizer

IMAGE = 259  # the id of the first token that a family adds to the tokenizer
VIT = dict(hidden_size=32, num_hidden_layers=3, num_attention_heads=2, initializer_range=0.15)
SIGLIP = VIT | dict(intermediate_size=48, image_size=32, patch_size=4)
GEMMA4_VIT = VIT | dict(intermediate_size=48, head_dim=16, num_key_value_heads=2, patch_size=2)
GEMMA4_VIT |= dict(position_embedding_size=256, standardize=True)
HALVES = dict(image_mean=[0.5, 0.4, 0.3], image_std=[0.5, 0.3, 0.2])
GEMMA_TOKENS = dict(image_token="<soft>", boi_token="<boi>", eoi_token="<eoi>")
GEMMA4 = dict(
    tokens=GEMMA_TOKENS | dict(audio_token="<audio>", boa_token="<boa>", eoa_token="<eoa>"),
    placeholder="<soft>",
    images=dict(image_processor_type="Gemma4ImageProcessor", patch_size=2, max_soft_tokens=70),
)
TWO_WAY = dict(use_bidirectional_attention="vision", sliding_window=80)
QWEN = dict(
    tokens=dict(image_token="<|image_pad|>", start="<|vision_start|>", end="<|vision_end|>"),
    placeholder="<|vision_start|><|image_pad|><|vision_end|>",
    images=HALVES
    | dict(image_processor_type="Qwen2VLImageProcessor", patch_size=4)
    | dict(size=dict(shortest_edge=256, longest_edge=4096)),
)
QWEN_VIT = dict(depth=3, hidden_size=32, intermediate_size=48, num_heads=2, patch_size=4)
QWEN_VIT |= dict(out_hidden_size=64, initializer_range=0.15)
LLAVA = dict(
    vision=SIGLIP | dict(model_type="clip_vision_model", patch_size=8),
    tokens=dict(image_token="<image>"),
    placeholder="<image>",
    images=dict(image_processor_type="CLIPImageProcessor", size=dict(shortest_edge=32))
    | dict(crop_size=dict(height=32, width=32)),
    processor=dict(patch_size=8, num_additional_image_tokens=1)
    | dict(vision_feature_select_strategy="default"),
)
# "/" marks a variant.
FAMILIES = {
    "nemotron_h_omni": dict(
        text=HYBRIDS["nemotron_h"],
        vision=VIT | dict(patch_size=4, max_img_size=64, video_temporal_patch_size=2),
        outer=dict(vision_hidden_size=32, projector_hidden_size=48),
        tokens=dict(image_token="<image>", start="<img>", end="</img>"),
        placeholder="<image>",
        images=dict(patch_size=4, min_num_patches=16, max_num_patches=300)
        | dict(norm_mean=HALVES["image_mean"], norm_std=HALVES["image_std"]),
    ),
    "qwen3_5": QWEN
    | dict(
        text=HYBRIDS["qwen3_5_text"]
        | dict(
            rope_parameters=dict(rope_type="default", rope_theta=50.0, mrope_section=[3, 3, 2])
            | dict(partial_rotary_factor=0.5)
        ),
        vision=QWEN_VIT | dict(num_position_embeddings=36),
    ),
    "qwen3_5_moe": QWEN
    | dict(text=HYBRIDS["qwen3_5_moe_text"], vision=QWEN_VIT | dict(num_position_embeddings=36)),
    "gemma3": dict(
        text=MORE_FAMILIES["gemma3_text"] | dict(sliding_window=12),
        vision=SIGLIP | dict(vision_use_head=False),
        outer=dict(mm_tokens_per_image=16),
        tokens=GEMMA_TOKENS,
        placeholder="<boi>",
        images=HALVES
        | dict(image_processor_type="Gemma3ImageProcessor", size=dict(height=32, width=32)),
        processor=dict(image_seq_length=16),
    ),
    "gemma4": GEMMA4
    | dict(
        text=MORE_FAMILIES["gemma4_text/experts"] | TWO_WAY | dict(sliding_window=20),
        vision=GEMMA4_VIT,
    ),
    "gemma4/small": GEMMA4
    | dict(
        text=MORE_FAMILIES["gemma4_text/shared"],
        vision=GEMMA4_VIT | dict(standardize=False, use_clipped_linears=True),
    ),
    "gemma4_unified": GEMMA4
    | dict(
        text=MORE_FAMILIES["gemma4_text/experts"] | TWO_WAY | dict(enable_moe_block=False),
        vision=dict(patch_size=2, mm_embed_dim=32, output_proj_dims=32, mm_posemb_size=80),
        images=GEMMA4["images"] | dict(image_processor_type="Gemma4UnifiedImageProcessor"),
    ),
    "idefics3": dict(
        text=dict(model_type="llama", pad_token_id=0),
        vision=SIGLIP,
        outer=dict(scale_factor=2, pad_token_id=0),
        tokens=dict(image_token="<image>", around="<fake_token_around_image>", all="<global-img>"),
        placeholder="<image>",
        images=HALVES
        | dict(image_processor_type="Idefics3ImageProcessor", size=dict(longest_edge=64))
        | dict(max_image_size=dict(longest_edge=32)),
        processor=dict(image_seq_len=16),
    ),
    # These have no tower of aserve's. The last one's language model is transformers' too.
    "qwen2_5_vl": QWEN
    | dict(
        text=dict(
            rope_parameters=dict(rope_type="default", rope_theta=50.0, mrope_section=[2, 3, 3])
        ),
        vision=QWEN_VIT | dict(window_size=16, fullatt_block_indexes=[1]),
    ),
    "qwen3_vl": QWEN
    | dict(
        text=dict(
            rope_parameters=dict(rope_type="default", rope_theta=50.0, mrope_section=[3, 3, 2]),
            num_hidden_layers=8,
        ),
        vision=QWEN_VIT | dict(num_position_embeddings=36, deepstack_visual_indexes=[0, 1]),
    ),
    "mistral3": dict(
        text=dict(model_type="mistral"),
        vision=SIGLIP | dict(model_type="pixtral", head_dim=16, image_size=64),
        tokens=dict(image_token="[IMG]", row="[IMG_BREAK]", end="[IMG_END]"),
        placeholder="[IMG]",
        images=dict(
            image_processor_type="PixtralImageProcessor", size=dict(longest_edge=64), patch_size=4
        ),
        processor=dict(patch_size=4, spatial_merge_size=2),
    ),
    "internvl": dict(
        text=dict(model_type="qwen2"),
        vision=SIGLIP,
        tokens=dict(
            context_image_token="<c>",
            start_image_token="<s1>",
            end_image_token="<e1>",
            video_token="<v>",
        ),
        placeholder="<c>",
        images=dict(
            image_processor_type="GotOcr2ImageProcessor",
            size=dict(height=32, width=32),
            max_patches=3,
        ),
        processor=dict(image_seq_length=16),
    ),
    "llava_next": LLAVA
    | dict(
        text=dict(model_type="llama"),
        outer=dict(image_grid_pinpoints=[[32, 64], [64, 32]]),
        images=LLAVA["images"]
        | dict(
            image_processor_type="LlavaNextImageProcessor",
            image_grid_pinpoints=[[32, 64], [64, 32]],
        ),
    ),
    "llava": LLAVA | dict(text=dict(model_type="granite", embedding_multiplier=3.0)),
    "llava/olmo2": LLAVA | dict(text=dict(model_type="olmo2")),
}
FAMILIES["smolvlm"] = FAMILIES["idefics3"] | dict(
    images=FAMILIES["idefics3"]["images"] | dict(image_processor_type="SmolVLMImageProcessor")
)
REFUSED = {
    "paligemma": dict(
        text=dict(model_type="gemma2"),
        vision=SIGLIP | dict(vision_use_head=False, projection_dim=64),
        outer=dict(projection_dim=64, hidden_size=64),
        tokens=dict(image_token="<image>"),
        placeholder="<image>",
        images=dict(
            image_processor_type="SiglipImageProcessor",
            size=dict(height=32, width=32),
            image_seq_length=64,
        ),
    ),
}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ 'PLACEHOLDER' if p.type == 'image' else p.text }}{% endfor %}"
    "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def write_checkpoint(folder, family, **text):
    described, kind = copy.deepcopy((FAMILIES | REFUSED)[family]), family.partition("/")[0]
    config = AutoConfig.for_model(
        kind,
        text_config=SMALL | described["text"] | text,
        vision_config=described["vision"],
        image_token_id=IMAGE,
        **described.get("outer", {}),
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        omni = kind == "nemotron_h_omni"
        model = (NemotronH_Omni_Reasoning_V3 if omni else AutoModelForImageTextToText.from_config)(
            config
        )
        # Tensors that start as constants would hide one that was never loaded.
        for name, tensor in model.state_dict().items():
            if name.endswith(("_min", "_max")):
                tensor.fill_(2.5 if name.endswith("max") else -2.5)
            elif name.endswith(("A_log", "dt_bias")):
                tensor.uniform_(-5, -1)
            elif tensor.is_floating_point() and (tensor.ndim == 1 or not tensor.std()):
                tensor += 0.2 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([*described["tokens"].values()])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | dict(
        tokenizer_class="TokenizersBackend",
        pad_token="<unk>",
        chat_template=TEMPLATE.replace("PLACEHOLDER", described["placeholder"]),
        extra_special_tokens={n: t for n, t in described["tokens"].items() if n.endswith("token")},
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "preprocessor_config.json").write_text(json.dumps(described["images"]))
    (folder / "processor_config.json").write_text(json.dumps(described.get("processor", {})))
    return folder


def picture(seed, width=70, height=45):
    """Patches of colour with noise on them, so that no part looks like another."""
    random = np.random.default_rng(seed)
    coarse = PIL.Image.fromarray(random.integers(0, 200, (5, 7, 3), np.uint8))
    noise = random.integers(0, 56, (height, width, 3), np.uint8)
    return PIL.Image.fromarray(np.array(coarse.resize((width, height))) + noise)


def saved(image, format, **settings):
    image.save(file := io.BytesIO(), format, **settings)
    return file.getvalue()


def claiming(width, height):
    """A PNG whose header says that it has this size."""
    data = bytearray(saved(picture(1), "PNG"))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def asking(*parts, role="user"):
    """One message of these texts and images."""
    content = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image", "image": each}
        for each in parts
    ]
    return [{"role": role, "content": content}]


def conversations():
    """With no image, one and three. One image is there twice."""
    tall, small = picture(2, 37, 90), picture(3, 20, 20)
    three = asking("Compare ", tall, small, " well.")
    three += asking("They differ.", role="assistant") + asking("And with this one?", picture(1))
    return [asking("No picture, but text. " * 3), asking(picture(1), "What is this?"), three]
