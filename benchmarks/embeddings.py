"""Texts a second through HTTP, beside sentence-transformers in process at the same precision.

python -m benchmarks.embeddings sentence-transformers/all-mpnet-base-v2 --texts 8192
"""

import argparse
import asyncio
import base64
import random
import time

import aiohttp
import numpy as np
import torch
from sentence_transformers import SentenceTransformer

from tests.cli.processes import serving

SENTENCE = "a river runs past the old mill where people once bought flour for their winter bread"
BATCH_SIZES = 16, 32, 64, 128, 256
CLIENTS, TEXTS_A_REQUEST = 8, 64


def mixed_texts(count):
    """From 4 to 250 words, with as many short texts as long ones on a log scale."""
    chance, words = random.Random(0), SENTENCE.split()
    lengths = (int(4 * 62.5 ** chance.random()) for _ in range(count))
    return [" ".join(chance.choices(words, k=length)) for length in lengths]


async def through_http(url, texts):
    connector = aiohttp.TCPConnector(limit=CLIENTS)
    async with aiohttp.ClientSession(url, connector=connector, raise_for_status=True) as http:

        async def embed(start):
            body = {"input": texts[start : start + TEXTS_A_REQUEST], "encoding_format": "base64"}
            async with http.post("/v1/embeddings", json=body) as response:
                items = (await response.json())["data"]
            return [np.frombuffer(base64.b64decode(each["embedding"]), "f4") for each in items]

        starts = range(0, len(texts), TEXTS_A_REQUEST)
        return np.concatenate(await asyncio.gather(*map(embed, starts)))


def measure(name, embed, texts):
    embed(texts[: len(texts) // 8 + 1])  # warms up
    began = time.perf_counter()
    vectors = embed(texts)
    rate = len(texts) / (time.perf_counter() - began)
    print(f"{name}: {rate:,.1f} texts a second", flush=True)
    return rate, vectors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--texts", type=int, default=8192)
    parser.add_argument("--dtype", default="float16" if torch.cuda.is_available() else "float32")
    arguments = parser.parse_args()
    texts = mixed_texts(arguments.texts)
    with serving(arguments.model, "--dtype", arguments.dtype) as server:
        ours, vectors = measure(
            "aserve", lambda some: asyncio.run(through_http(server.url, some)), texts
        )
    model = SentenceTransformer(arguments.model, model_kwargs={"dtype": arguments.dtype})
    best = 0.0
    for size in BATCH_SIZES:
        name = f"sentence-transformers, batches of {size}"
        rate, expected = measure(name, lambda some, n=size: model.encode(some, batch_size=n), texts)
        best = max(best, rate)
    print(f"Ratio {ours / best:.2f}, largest difference {np.abs(vectors - expected).max():.1e}")


if __name__ == "__main__":
    main()
