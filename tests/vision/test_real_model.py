"""The trained SmolVLM through the official clients, on two stages of two ranks."""

import base64
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anthropic
import openai
import PIL.Image
import PIL.ImageDraw
import pytest

from aserve.core.checkpoint import fetch_checkpoint
from tests.cli.processes import serving
from tests.vision.checkpoints import asking, saved
from tests.vision.oracle import Oracle

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# By default each image is 13 to 17 tiles, which take a CPU core about a minute.
SETTINGS = {"size": {"longest_edge": 1024}}


def disc(colour):
    image = PIL.Image.new("RGB", (600, 280), "white")
    PIL.ImageDraw.Draw(image).ellipse((180, 20, 420, 260), colour)
    return image


@pytest.mark.timeout(900)
@pytest.mark.skipif(not os.environ.get("ASERVE_TEST_SLOW"), reason="needs ASERVE_TEST_SLOW=1")
def test_smolvlm_writes_what_transformers_does():
    folder = Path(os.environ.get("ASERVE_TEST_SMOLVLM") or fetch_checkpoint(SMOLVLM))
    red, blue = disc("red"), disc("blue")
    asked = [
        ("Say hello.",),
        (red, "What colour is the circle?"),
        (blue, red, blue, "What is this?"),
    ]

    def content(parts, image):
        def part(each):
            if isinstance(each, str):
                return {"type": "text", "text": each}
            return image(base64.b64encode(saved(each, "PNG")).decode())

        return [{"role": "user", "content": [*map(part, parts)]}]

    def url(data):
        return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}

    def block(data):
        return {"type": "image", "source": dict(type="base64", media_type="image/png", data=data)}

    flags = "--dtype", "float32", "--mm-processor-kwargs", json.dumps(SETTINGS)
    flags += "--max-num-batched-tokens", "100", "--tp", "2", "--pp", "2", "--device", "cpu"
    fields = dict(model="any", max_tokens=12, extra_body=dict(temperature=0))
    with serving(folder, *flags) as server, ThreadPoolExecutor() as threads:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-", max_retries=0)
        messages = anthropic.Anthropic(base_url=server.url, api_key="-", max_retries=0).messages

        def status():
            return client.get(f"{server.url}/status", cast_to=object)

        def ask_both(parts):
            reply = client.chat.completions.create(messages=content(parts, url), **fields)
            message = messages.create(messages=content(parts, block), **fields)
            return reply.choices[0].message.content, message.content[0].text

        futures = [threads.submit(ask_both, parts) for parts in asked]
        while not status()["encoded_images"]:
            assert not all(future.done() for future in futures)
            time.sleep(0.1)
        os.kill(status()["ranks"][0]["pid"], signal.SIGKILL)
        texts = [future.result() for future in futures]
        assert status()["restarts"] == 1
    oracle = Oracle(folder, **SETTINGS)
    for parts, replies in zip(asked, texts, strict=True):
        inputs = oracle.inputs(asking(*parts))
        ids = oracle.model.generate(**inputs, max_new_tokens=12, do_sample=False)
        wanted = oracle.processor.decode(
            ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )
        assert [each.strip() for each in replies] == [wanted.strip()] * 2
    assert "red" in texts[1][0].lower()
