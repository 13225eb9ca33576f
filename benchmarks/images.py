"""Images: against transformers' batched `generate`, the encoder's time, and `/health` under load.

python -m benchmarks.images [--model MODEL] [throughput] [encoder] [health]

With no name, it runs the first two. The model may be a folder. With --random-weights, that needs
only its config, tokenizer and processor files.
"""

import argparse
import asyncio
import base64
import io
import json
import multiprocessing
import shutil
import statistics
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import PIL.Image

from aserve import LLM
from aserve.core.checkpoint import fetch_checkpoint

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"type": "text", "text": "Describe this image."}


def photograph(seed: int, width: int, height: int) -> bytes:
    """A JPEG of smooth colour and grain, about as large as a camera's."""
    random = np.random.default_rng(seed)
    coarse = PIL.Image.fromarray(random.integers(0, 232, (12, 16, 3), np.uint8))
    grain = random.integers(0, 24, (height, width, 1), np.uint8)
    pixels = np.array(coarse.resize((width, height))) + grain
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=92)
    return file.getvalue()


def message(jpeg: bytes) -> list[dict[str, object]]:
    url = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    return [
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, QUESTION]}
    ]


def throughput(folder: Path, arguments: argparse.Namespace) -> None:
    """Both sides start from JPEG bytes. Every round has new images, and the first is not timed."""
    count, tokens = arguments.requests, arguments.tokens
    with ThreadPoolExecutor() as threads:
        seeds = range((1 + arguments.rounds) * count)
        photographs = [*threads.map(lambda seed: photograph(seed, 1024, 768), seeds)]
    rounds = [photographs[first : first + count] for first in seeds[::count]]

    async def serve() -> list[float]:
        seconds = []
        sizes = dict(max_num_seqs=count, gpu_memory_utilization=0.4)
        async with LLM(folder, mm_processor_kwargs=arguments.settings, **sizes) as llm:
            print(llm.status()["ranks"][0]["path"])
            for chats in [[*map(message, jpegs)] for jpegs in rounds]:
                began, sampling = time.perf_counter(), dict(max_tokens=tokens, ignore_eos=True)
                replies = await asyncio.gather(
                    *(llm.chat(c, temperature=0, **sampling) for c in chats)
                )
                seconds.append(time.perf_counter() - began)
                assert {reply.usage.completion_tokens for reply in replies} == {tokens}
            assert llm.status()["encoded_images"] == len(photographs)
        print(f"aserve: {replies[0].usage.prompt_tokens} prompt tokens, {replies[0].text[:70]!r}")
        return seconds

    first, *later = asyncio.run(serve())
    ours = statistics.mean(later)
    print(f"aserve: {ours:.2f} s for {count} x {tokens} new tokens ({first:.2f} s untimed)")

    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    device = "cuda" if torch.cuda.is_available() else "cpu"
    processor = AutoProcessor.from_pretrained(folder, padding_side="left")
    model = AutoModelForImageTextToText.from_pretrained(folder).to(device)
    chat = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    seconds, preparing = [], []
    for jpegs in rounds:
        began = time.perf_counter()
        images = [[PIL.Image.open(io.BytesIO(each)).convert("RGB")] for each in jpegs]
        inputs = processor(images, [text] * count, return_tensors="pt", **arguments.settings)
        preparing.append(time.perf_counter() - began)
        ids = model.generate(
            **inputs.to(device, model.dtype),
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            do_sample=False,
        )
        texts = processor.batch_decode(ids[:, -tokens:])
        seconds.append(time.perf_counter() - began)
    theirs, prepared = statistics.mean(seconds[1:]), statistics.mean(preparing[1:])
    print(f"transformers: {inputs['input_ids'].shape[1]} prompt tokens, {texts[0][:70]!r}")
    print(f"transformers: {theirs:.2f} s, {prepared:.2f} s of it in preprocessing, {model.dtype}")
    print(f"Ratio {theirs / ours:.2f}")


def encoder(folder: Path, arguments: argparse.Namespace) -> None:
    """One image, from its pixels in host memory to its embeddings. A CPU has no graphs."""
    import torch

    from aserve.comm.tensor_group import TensorGroup
    from aserve.core.images import Encoding
    from aserve.kernels.suite import torch_kernels
    from aserve.layers.checkpoint import Checkpoint
    from aserve.layers.loader import Loader
    from aserve.runner.graphs import Graphs
    from aserve.runner.image_encoder import ImageEncoder
    from aserve.vision.loading import build_tower
    from aserve.vision.preprocessor import Preprocessor

    torch.set_grad_enabled(False)
    on_gpu = torch.cuda.is_available()
    device, dtype = ("cuda", "bfloat16") if on_gpu else ("cpu", "float32")
    checkpoint = Checkpoint(folder, torch.device(device), getattr(torch, dtype))
    kernels = torch_kernels()
    loader = Loader(checkpoint, kernels, TensorGroup(kernels), None, False)
    usual = Preprocessor(folder, arguments.settings, dtype)
    tower = build_tower(folder, folder, usual.describe(), loader)
    encoders = {"eager": ImageEncoder(tower, None)}
    if on_gpu:
        encoders["graphs"], began = ImageEncoder(tower, Graphs()), time.perf_counter()
        encoders["graphs"].capture(lambda *_: None)
        print(f"Capturing took {time.perf_counter() - began:.1f} s")
    picture = PIL.Image.open(io.BytesIO(photograph(0, 1024, 768)))
    for preprocessor in usual, Preprocessor(folder, arguments.small, dtype):
        _, image = preprocessor(picture, "")
        for name, each in encoders.items():
            seconds = []
            for _ in range(20 if on_gpu else 3):
                began = time.perf_counter()
                each.run([Encoding(0, len(tower.layers), image)])[""].sum().item()  # it waits
                seconds.append(time.perf_counter() - began)
            print(f"{image.tokens} tokens, {name}: {1000 * statistics.median(seconds):.2f} ms")


def send_all(url: str, bodies: list[bytes]) -> None:
    with ThreadPoolExecutor(len(bodies)) as threads:
        [*threads.map(lambda body: urllib.request.urlopen(url, body).read(), bodies)]


def health(folder: Path, arguments: argparse.Namespace) -> None:
    """20 photographs of 12 megapixels at once, sent by another process."""
    from tests.cli.processes import serving

    chats = (message(photograph(seed, 4000, 3000)) for seed in range(20))
    bodies = [json.dumps({"messages": each, "max_tokens": 1}).encode() for each in chats]
    with serving(folder, "--mm-processor-kwargs", json.dumps(arguments.settings)) as server:
        url, waits = f"{server.url}/v1/chat/completions", []
        client = multiprocessing.get_context("fork").Process(target=send_all, args=(url, bodies))
        client.start()
        while client.is_alive():
            began = time.perf_counter()
            urllib.request.urlopen(f"{server.url}/health").read()
            waits.append(1000 * (time.perf_counter() - began))
            time.sleep(0.005)
    if client.exitcode:
        sys.exit("A request failed.")
    print(
        f"Bodies of {len(bodies[0]) / 1e6:.1f} MB. {len(waits)} answers of /health: median "
        f"{statistics.median(waits):.1f} ms, slowest {sorted(map(round, waits))[-3:]} ms"
    )


def write_random_weights(folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(folder))
    model.save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    measures = {each.__name__: each for each in (throughput, encoder, health)}
    parser.add_argument("what", nargs="*", default=["throughput", "encoder"])
    parser.add_argument("--model", default=SMOLVLM)
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--rounds", type=int, default=2, help="that are timed")
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--settings", type=json.loads, default={}, help="mm_processor_kwargs")
    parser.add_argument(
        "--small",
        type=json.loads,
        default={"do_image_splitting": False},
        help="mm_processor_kwargs of the encoder's second, smaller image",
    )
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.random_weights:
            folder = Path(scratch, "model")
            write_random_weights(
                shutil.copytree(given.model, folder, copy_function=shutil.copyfile)
            )
        else:
            folder = fetch_checkpoint(given.model)
        for measure in [measures[name] for name in given.what]:
            measure(folder, given)
