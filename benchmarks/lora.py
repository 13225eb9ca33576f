"""The `chat` load on a Llama's base model, and spread over eight adapters of rank 16.

python -m benchmarks.lora FOLDER [FLAGS OF aserve serve]
"""

import asyncio
import json
import random
import sys
import tempfile
import threading
import time
from pathlib import Path

import aiohttp
import numpy as np
import uvloop
from safetensors.numpy import save_file

from tests.cli.processes import serving

STREAMS, REQUESTS, PROMPT, OUTPUT = 64, 192, 1024, 256
ADAPTERS, RANK = 8, 16


def write_adapter(base, folder):
    config = json.loads((base / "config.json").read_text())
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    size = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = size * config["num_attention_heads"], size * config["num_key_value_heads"]
    attention = dict(q=(hidden, queries), k=(hidden, keys), v=(hidden, keys), o=(queries, hidden))
    mlp = dict(gate=(hidden, inner), up=(hidden, inner), down=(inner, hidden))
    rng, tensors = np.random.default_rng(0), {}
    for block, linears in ("self_attn", attention), ("mlp", mlp):
        for name, (inputs, outputs) in linears.items():
            for factor, shape in ("A", (RANK, inputs)), ("B", (outputs, RANK)):
                values = rng.normal(0, 0.01, shape).astype(np.float16)
                for layer in range(config["num_hidden_layers"]):
                    stem = f"base_model.model.model.layers.{layer}.{block}.{name}_proj"
                    tensors[f"{stem}.lora_{factor}.weight"] = values
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(dict(r=RANK, lora_alpha=RANK)))


async def tokens_per_second(http, models, requests, output):
    waiting = [
        (models[n % len(models)], random.choices(range(100, 30000), k=PROMPT))
        for n in range(requests)
    ]

    async def user():
        while waiting:
            model, prompt = waiting.pop()
            body = dict(model=model, prompt=prompt, max_tokens=output, ignore_eos=True, stream=True)
            body |= dict(temperature=1.0, top_p=1.0, stream_options={"include_usage": True})
            async with http.post("/v1/completions", json=body) as response:
                assert b'"completion_tokens":%d' % output in await response.read()

    began = time.perf_counter()
    await asyncio.gather(*(user() for _ in range(STREAMS)))
    return requests * output / (time.perf_counter() - began)


async def main(url, folder):
    names = [f"adapter-{n}" for n in range(ADAPTERS)]
    async with aiohttp.ClientSession(url, raise_for_status=True) as http:

        async def measure(models):
            await tokens_per_second(http, models, STREAMS, 16)
            return await tokens_per_second(http, models, REQUESTS, OUTPUT)

        print(f"no adapter loaded: {(base := await measure([None])):.0f} tokens/s", flush=True)
        for name in names:  # each has a slot of its own, so equal values save no time
            began = time.perf_counter()
            await http.post("/v1/load_lora_adapter", json=dict(lora_name=name, lora_path=folder))
            print(f"loaded {name} in {time.perf_counter() - began:.2f} s", flush=True)
        speed = await measure(names)
        print(f"{ADAPTERS} adapters: {speed:.0f} tokens/s, {speed / base:.1%}")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(*sys.argv[1:], "--enable-admin") as server,
    ):
        threading.Thread(
            target=lambda: [print(line, end="") for line in server.stderr if " INFO " not in line],
            daemon=True,
        ).start()
        write_adapter(Path(sys.argv[1]), Path(folder))
        uvloop.run(main(server.url, folder))
        server.terminate()  # so that it deletes its copies of the adapters
        server.wait()
