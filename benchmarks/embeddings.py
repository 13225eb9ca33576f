"""Texts a second through HTTP, beside sentence-transformers in process at the same precision.

python -m benchmarks.embeddings sentence-transformers/all-mpnet-base-v2 --texts 8192

The model may be a folder. With --random-weights, that needs only its config and tokenizer files.
"""

import argparse
import asyncio
import base64
import random
import shutil
import tempfile
import threading
import time
from functools import partial
from pathlib import Path

import aiohttp
import msgspec
import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoConfig, AutoModel

from tests.cli.processes import serving

SENTENCE = "a river runs past the old mill where people once bought flour for their winter bread"
BATCH_SIZES = 32, 64, 128, 256, 512
ROUNDS = 3  # for each side, of which the best counts


def mixed_texts(count):
    """From 4 to 250 words, with as many short texts as long ones on a log scale."""
    chance, words = random.Random(0), SENTENCE.split()
    lengths = (int(4 * 62.5 ** chance.random()) for _ in range(count))
    return [" ".join(chance.choices(words, k=length)) for length in lengths]


async def through_http(url, clients, each_request, texts):
    connector = aiohttp.TCPConnector(limit=clients)
    async with aiohttp.ClientSession(url, connector=connector, raise_for_status=True) as http:

        async def embed(start):
            body = {"input": texts[start : start + each_request], "encoding_format": "base64"}
            async with http.post("/v1/embeddings", json=body) as response:
                items = msgspec.json.decode(await response.read())["data"]
            return [np.frombuffer(base64.b64decode(each["embedding"]), "f4") for each in items]

        starts = range(0, len(texts), each_request)
        return np.concatenate(await asyncio.gather(*map(embed, starts)))


def measure(name, embed, texts, rounds):
    embed(texts[: len(texts) // 8 + 1])  # warms up
    rates = []
    for _ in range(rounds):
        began = time.perf_counter()
        vectors = embed(texts)
        rates.append(len(texts) / (time.perf_counter() - began))
    print(f"{name}: {', '.join(f'{rate:,.1f}' for rate in rates)} texts a second", flush=True)
    return max(rates), vectors


def compare(folder, arguments):
    texts = mixed_texts(arguments.texts)
    with serving(folder, "--dtype", arguments.dtype) as server:
        # The server logs each request, and would wait for room in a full pipe.
        threading.Thread(target=server.stderr.read, daemon=True).start()
        client = partial(through_http, server.url, arguments.clients, arguments.texts_a_request)
        ours, vectors = measure("aserve", lambda some: asyncio.run(client(some)), texts, ROUNDS)
    model = SentenceTransformer(folder, model_kwargs={"dtype": arguments.dtype})

    def theirs(size, rounds):
        name = f"sentence-transformers, batches of {size}"
        return measure(name, partial(model.encode, batch_size=size), texts, rounds)

    first, size = max((theirs(size, 1)[0], size) for size in BATCH_SIZES)
    again, expected = theirs(size, ROUNDS - 1)
    difference = np.abs(vectors - expected).max()
    print(f"Ratio {ours / max(first, again):.2f}, largest difference {difference:.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument("--texts", type=int, default=8192)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--texts-a-request", type=int, default=64)
    parser.add_argument("--dtype", default="float16" if torch.cuda.is_available() else "float32")
    arguments = parser.parse_args()
    model = Path(arguments.model)
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.random_weights:
            shutil.copytree(model, model := Path(scratch, "model"), copy_function=shutil.copyfile)
            AutoModel.from_config(AutoConfig.from_pretrained(model)).save_pretrained(model)
        compare(str(model.resolve() if model.is_dir() else model), arguments)


if __name__ == "__main__":
    main()
