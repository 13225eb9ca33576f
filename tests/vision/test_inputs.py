"""Image files and Python's images, as they come."""

import base64
import io
import json
import shutil

import PIL.Image
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.image_utils import load_image
from transformers.utils import is_torchvision_available

from aserve import LLM
from aserve.core.errors import Overloaded, RequestError, StartupError
from aserve.llm.image_sources import read_sources
from aserve.text.chat import ContentPart
from aserve.vision.decoding import decode
from aserve.vision.omni_processor import OmniProcessor
from tests.vision.checkpoints import asking, claiming, picture, saved
from tests.vision.oracle import STAND_INS, Oracle, load_processor

pytestmark = pytest.mark.usefixtures("no_children")
SIZES = dict(device="cpu", dtype="float32", max_num_seqs=4, max_num_batched_tokens=64)
GREEDY = dict(temperature=0, max_tokens=3, ignore_eos=True, logprobs=0)


def rotated():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    return dict(exif=exif)


def files():
    image = picture(1)
    faded = image.copy()
    faded.putalpha(picture(2).convert("L"))
    return {
        "transparent.png": saved(faded, "PNG"),
        "palette.png": saved(image.quantize(16), "PNG", transparency=3),
        "grey.png": saved(faded.convert("LA"), "PNG"),
        "deep.png": saved(image.convert("L").convert("I;16"), "PNG"),
        "rotated.png": saved(image, "PNG", **rotated()),
        "grey.jpg": saved(image.convert("L"), "JPEG", progressive=True),
        "cmyk.jpg": saved(image.convert("CMYK"), "JPEG"),
        "rotated.jpg": saved(image, "JPEG", **rotated()),
        "stereo.jpg": saved(image, "MPO", save_all=True, append_images=[picture(2)]),
        "transparent.webp": saved(faded, "WEBP", **rotated()),
        "animated.gif": saved(image, "GIF", save_all=True, append_images=[picture(2)]),
    }


def test_each_kind_of_file_gives_transformers_reply_as_a_path_and_as_a_pillow_image(
    seeing, pool, tmp_path
):
    folder = seeing("qwen3_5")
    oracle = Oracle(folder)
    with LLM(folder, workers=pool, **SIZES) as llm:
        for name, data in files().items():
            (path := tmp_path / name).write_bytes(data)
            with PIL.Image.open(path) as opened:
                streams = [llm.chat(asking(each, "?"), **GREEDY) for each in (path, opened)]
            for stream in streams:
                oracle.check_greedy(asking(path, "?"), stream.result())


def test_a_data_url_may_be_written_in_many_ways():
    data = next(each for n in range(9) if len(each := saved(picture(n), "PNG")) % 3)
    plain, wanted = base64.b64encode(data), load_image(PIL.Image.open(io.BytesIO(data))).tobytes()
    for header, text in [
        (b"data:image/jpeg;base64", plain),
        (b"data:;charset=utf-8;BASE64", base64.encodebytes(data).replace(b"\n", b"\r\n")),
        (b"data:image/png;base64", base64.urlsafe_b64encode(data).rstrip(b"=")),
        (b"data:image/png;base64", plain.replace(b"+", b"%2B").replace(b"=", b"%3D")),
    ]:
        part = ContentPart(type="image_url", image_url=(header + b"," + text).decode())
        assert decode(*read_sources([part], [])[0]).tobytes() == wanted


def test_a_bad_file_is_refused_for_its_cause():
    for name, data in files().items():
        with pytest.raises(ValueError, match=r"cut off|is not a"):
            decode("file", data[: len(data) // (4 if name.startswith(("stereo", "anim")) else 2)])
    for data, why in [
        (claiming(60_000, 60_000), "60000 x 60000 pixels, and the limit is 64,000,000"),
        (claiming(1, 5000), "200 times the other"),
        (saved(picture(1), "TIFF"), "not a PNG, JPEG, WebP or GIF"),
        (b"", "not a PNG"),
        (saved(picture(1), "PNG") + bytes(20 << 20), "20 MiB"),
    ]:
        with pytest.raises(ValueError, match=why):
            decode("file", data)


async def test_python_callers_get_clear_errors_and_their_loop_goes_on(seeing, pool, tmp_path):
    settings = dict(mm_processor_kwargs={"size": dict(shortest_edge=64, longest_edge=256)})
    async with LLM(seeing("qwen3_5"), workers=pool, **SIZES, **settings) as llm:
        good = picture(1, 64, 64)
        for chat, why in [
            (asking(good, tmp_path / "absent.png"), "Image 2 of the request cannot be read"),
            (asking(good, 7), "Image 2 of the request is a int"),
            (asking(good, "x", role="system"), "system message cannot hold an image"),
            (asking(*[good] * 101), "101 images, and limit_mm_per_prompt allows 100"),
        ]:
            with pytest.raises(RequestError, match=why):
                await llm.chat(chat)
        stream = llm.chat(asking(good), **GREEDY)
        good.close()
        assert (await stream).usage.prompt_tokens == 18 + 2 + 4
        salted = await llm.chat(asking(picture(1, 64, 64)), cache_salt="other", **GREEDY)
        assert not salted.usage.cached_tokens and llm.status()["encoded_images"] == 2
        workers = llm._host.engine.preparer.images._workers
        workers._recent.clear()
        assert stream.result() and not workers._held  # a reply that is kept keeps no pixels
        workers.most_held_bytes = -1
        with pytest.raises(Overloaded):
            await llm.chat(asking(picture(5)))


def test_a_checkpoint_that_cannot_see_says_why(seeing, pool, tmp_path, caplog):
    folder, chat = shutil.copytree(seeing("gemma3"), tmp_path / "model"), asking(picture(1))

    def refused(why, **options):
        with LLM(folder, workers=pool, **SIZES, **options) as llm:
            assert not llm.status()["takes_images"] and llm.chat(asking("Hi"), **GREEDY).result()
            with pytest.raises(RequestError, match=why):
                llm.chat(chat)

    with pytest.raises(StartupError, match="mm_processor_kwargs has max_pixel"):
        refused("", mm_processor_kwargs='{"max_pixel": 1}')
    tensors = load_file(folder / "model.safetensors")
    linear = next(name for name in tensors if "vision" in name and "fc1.weight" in name)
    packed = {f"{name}_packed" if name == linear else name: each for name, each in tensors.items()}
    save_file({name: each.clone() for name, each in packed.items()}, tmp_path / "packed")
    (tmp_path / "packed").replace(folder / "model.safetensors")
    with pytest.raises(StartupError, match=r"fc1.weight in INT4.* text alone"):
        refused("")
    del tensors[next(name for name in tensors if "patch_embedding" in name)]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(StartupError, match=r"lacks the tensor .*patch_embedding.* text alone"):
        refused("")
    refused("limit_mm_per_prompt allows none", limit_mm_per_prompt={"image": 0})
    for name in "preprocessor_config.json", "processor_config.json":
        (folder / name).unlink()
    refused("no preprocessor_config.json")
    assert "served for text alone" in caplog.text


def test_omni_as_nvidia_first_published_it(seeing, pool, tmp_path):
    """With the names of its own code, for keys and for tensors."""
    original = seeing("nemotron_h_omni")
    folder = shutil.copytree(original, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    names = dict(text_config="llm_config", image_token_id="img_context_token_id")
    names |= dict(vision_hidden_size="vit_hidden_size")
    config = {names.get(key, key): value for key, value in config.items()}
    config |= dict(model_type="NemotronH_Nano_Omni_Reasoning_V3", sound_config={"model_type": "x"})
    config["vision_config"] |= dict(model_type="", args=dict(model="vit_huge_patch16_224"))
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors")
    radio = "vision_model.radio_model.model."
    assert {f"{radio}blocks.0.attn.qkv.weight", f"{radio}patch_generator.pos_embed"} < {*tensors}
    assert {"mlp1.3.weight", "language_model.backbone.embeddings.weight"} < {*tensors}
    kept = {n: each for n, each in tensors.items() if not n.endswith(("lambda1", "summary_idxs"))}
    save_file(kept, folder / "model.safetensors")
    with LLM(folder, workers=pool, **SIZES) as llm:
        reply = llm.chat(chat := asking(picture(1), "?"), **GREEDY).result()
    oracle = Oracle(original)
    for name, parameter in oracle.model.named_parameters():
        if name.endswith("lambda1"):
            parameter.data.fill_(1)
    oracle.check_greedy(chat, reply)


def test_new_weights_reach_the_tower_and_outdate_its_embeddings(seeing, pool, tmp_path):
    original, chat = seeing("idefics3"), asking(picture(1), "?")
    folder = shutil.copytree(original, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    changed = {name: -each for name, each in tensors.items() if "vision_model.encoder" in name}
    save_file(tensors | changed, folder / "model.safetensors", {"format": "pt"})
    with LLM(original, workers=pool, **SIZES) as llm:
        before = llm.chat(chat, **GREEDY).result()
        llm.update_weights(folder)
        after = llm.chat(chat, **GREEDY).result()
    assert after.logprobs != pytest.approx(before.logprobs, abs=0.01)
    Oracle(folder).check_greedy(chat, after, 262)


@pytest.mark.parametrize(
    "option",
    [
        dict(limit_mm_per_prompt="image=4"),
        dict(limit_mm_per_prompt={"image": 1, "video": 1}),
        dict(allowed_media_domains=["https://example.com/"]),
        dict(mm_processor_kwargs="[]"),
    ],
    ids=str,
)
def test_a_faulty_option_is_named(option):
    with pytest.raises(RequestError, match=next(iter(option))):
        LLM("unused", **option)


@pytest.mark.skipif(not is_torchvision_available(), reason="needs torchvision")
def test_omnis_preprocessing_is_that_of_transformers(seeing):
    folder = seeing("nemotron_h_omni")
    theirs, ours = (
        load_processor(folder, "nemotron_h_omni").image_processor,
        OmniProcessor(folder, {}),
    )
    assert not isinstance(theirs, STAND_INS["nemotron_h_omni"])
    for seed, size in enumerate(torch.randint(1, 150, (200, 2), generator=torch.manual_seed(0))):
        wanted, (_, got) = (
            theirs(image := picture(seed, *size.tolist()), return_tensors="pt"),
            ours(image),
        )
        for name, tensor in wanted.items():
            torch.testing.assert_close(got[name], tensor, atol=1e-4, rtol=0)
