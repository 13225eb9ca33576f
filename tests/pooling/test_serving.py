"""Embeddings and reranking on real ranks: through HTTP, and through `LLM`."""

import asyncio
import os
import signal
from contextlib import asynccontextmanager
from types import SimpleNamespace

import aiohttp
import numpy as np
import openai
import pytest

from aserve import LLM, EngineError
from aserve.core.options import Options
from aserve.llm.engine import Engine
from aserve.llm.pooling import EmbedParams, RerankParams
from aserve.server.lifecycle import serve
from aserve.server.listener import listen
from aserve.server.options import ServerOptions
from tests.llm.scripted import ScriptedRanks, until
from tests.pooling.checkpoints import TEXTS, InProcess, write_model, write_modules
from tests.text.folders import write_folder

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("embedder"), "bert")
    write_modules(folder, {"pooling_mode": "mean"}, ("Normalize", {}), length=180)
    served = InProcess(folder)
    job = served.run(served.preparer.embed(TEXTS, EmbedParams(), "input"))
    return SimpleNamespace(folder=folder, vectors=np.array([*job.vectors()]), tokens=job.tokens)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    write_model(folder := tmp_path_factory.mktemp("reranker"), "bert", "ForSequenceClassification")
    served = InProcess(folder)
    job = served.run(served.preparer.rerank("cats", TEXTS, RerankParams()))
    return SimpleNamespace(folder=folder, scores=job.scores())


@asynccontextmanager
async def serving(folder, pool, capacity=64, **options):
    engine, settings = (
        Engine(str(folder), Options(**options), pool),
        ServerOptions(port=0, api_key="k"),
    )
    ready, stopping = asyncio.Event(), asyncio.get_running_loop().create_future()
    with listen(settings) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with (
            asyncio.TaskGroup() as tasks,
            aiohttp.ClientSession(url, headers={"Authorization": "Bearer k"}) as http,
            openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="k", max_retries=0) as client,
        ):

            async def post(path, **body):
                async with http.post(path, json=body) as response:
                    return response.status, await response.json()

            tasks.create_task(serve(engine, capacity, settings, listener, ready.set, stopping))
            await ready.wait()
            yield SimpleNamespace(engine=engine, http=http, openai=client, post=post)
            stopping.set_result(None)


def close(vectors, expected):
    np.testing.assert_allclose(vectors, expected, atol=1e-5)


async def test_embeddings(embedder, pool):
    async with serving(embedder.folder, pool, max_num_seqs=2) as server:

        async def embed(input, **fields):
            reply = await server.openai.embeddings.create(model="any", input=input, **fields)
            assert [each.index for each in reply.data] == list(range(len(reply.data)))
            return [each.embedding for each in reply.data]

        close(await embed(TEXTS), embedder.vectors)  # the client asks for base64
        assert server.engine.status()["prompt_tokens"] == embedder.tokens
        close(await embed(TEXTS * 40, encoding_format="float"), np.tile(embedder.vectors, (40, 1)))
        ids = [(await server.post("/tokenize", prompt=text))[1]["tokens"] for text in TEXTS]
        close(await embed(ids), embedder.vectors)
        close(await embed(ids[1]) + await embed(TEXTS[2]), embedder.vectors[1:3])
        short = embedder.vectors[:, :5]
        close(await embed(TEXTS, dimensions=5), short / np.linalg.norm(short, axis=1)[:, None])
        cut = {"truncate_prompt_tokens": 10}
        close(await embed(TEXTS[1] + "x" * 3_000_000, extra_body=cut), embedder.vectors[1:2])
        _, reply = await server.post("/rerank", query=TEXTS[0], documents=TEXTS)
        scores = {each["index"]: each["relevance_score"] for each in reply["results"]}
        close([scores[index] for index in range(5)], embedder.vectors @ embedder.vectors[0])
        async with server.http.get("/metrics") as response:
            assert 'aserve_requests_total{outcome="stop"}' in await response.text()
        async with server.http.get("/openapi.json") as response:
            assert {"/v1/embeddings", "/v2/rerank"} <= (await response.json())["paths"].keys()


async def test_bad_requests_are_refused_and_harm_nothing(embedder, pool):
    refusals = [
        ({"input": ["a", "b" * 179]}, "input[1] is too long: it has 181 tokens"),
        ({"input": "b" * 3_000_000}, "maximum context length is 180"),
        ({"input": [5] * 181}, "too long"),
        ({"input": [[5], [9906]]}, "check_embedding_ctx_length=False"),
        ({"input": [9906] * 500}, "check_embedding_ctx_length=False"),
        ({"input": [-1]}, "token id -1"),
        ({"input": []}, "input is empty"),
        ({"input": [[5], []]}, "input[1] is empty"),
        ({"input": "", "add_special_tokens": False}, "is empty"),
        ({"input": ["a", 5]}, "Invalid input"),
        ({"input": ["a"] * 10_001}, "limit of 10000"),
        ({"input": "a", "dimensions": 33}, "dimensions is more than this model's 32"),
        ({"input": "a", "dimensions": 0}, "dimensions"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "no room"),
        ({"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ({"input": "a", "normalize": False}, "normalize is not supported"),
        ({}, "input is required"),
    ]
    generating = [
        ("/v1/chat/completions", {"messages": HELLO}),
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/responses", {"input": "a"}),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1}),
        ("/v1/messages/count_tokens", {"messages": HELLO}),
    ]
    async with serving(embedder.folder, pool) as server:
        for body, message in refusals:
            status, reply = await server.post("/v1/embeddings", **body)
            assert status == 400 and message in reply["error"]["message"]
        for path, body in generating:
            status, reply = await server.post(path, **body)
            assert status == 400 and "embedding model" in reply["error"]["message"]
        async with server.http.post("/rerank", headers={"Authorization": "Bearer x"}) as response:
            assert response.status == 401
        _, reply = await server.post("/v1/embeddings", input=TEXTS)
        close([each["embedding"] for each in reply["data"]], embedder.vectors)
        assert reply["usage"] == dict(prompt_tokens=embedder.tokens, total_tokens=embedder.tokens)


async def test_a_generating_model_refuses_to_pool(tmp_path, monkeypatch):
    ScriptedRanks().install(monkeypatch.setattr)
    async with serving(write_folder(tmp_path), None) as server:
        for path in "/v1/embeddings", "/v1/rerank":
            status, reply = await server.post(path, input="a", query="a", documents=["a"])
            assert status == 400 and "This model generates text" in reply["error"]["message"]
        _, reply = await server.post("/v1/completions", prompt="a", max_tokens=3, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 3


async def test_reranking(reranker, pool):
    best = np.argsort(reranker.scores)[::-1].tolist()
    async with serving(reranker.folder, pool) as server:
        for path in "/rerank", "/v1/rerank", "/v2/rerank":
            _, reply = await server.post(path, query="cats", documents=TEXTS)
            assert [each["index"] for each in reply["results"]] == best
            assert [each["document"]["text"] for each in reply["results"]] == [
                TEXTS[i] for i in best
            ]
        objects = [{"text": text} for text in TEXTS]
        _, reply = await server.post(
            "/rerank", query="cats", documents=objects, top_n=1, return_documents=False
        )
        score = pytest.approx(max(reranker.scores), abs=1e-5)
        assert reply["results"] == [{"index": best[0], "relevance_score": score}]
        status, reply = await server.post("/v1/embeddings", input="a")
        assert status == 400 and "This is a reranker" in reply["error"]["message"]


async def test_a_client_that_leaves_frees_its_place_in_the_queue(embedder, pool):
    async with serving(embedder.folder, pool, capacity=2, max_num_seqs=1) as server:
        large = asyncio.create_task(server.post("/v1/embeddings", input=["a"] * 5000))
        await until(lambda: server.engine.open)
        assert (await server.post("/v1/embeddings", input="a"))[0] == 429
        large.cancel()
        await until(lambda: not server.engine.open)
        assert (await server.post("/v1/embeddings", input="a"))[0] == 200
        assert server.engine.status()["prompt_tokens"] < 3 * 5000


async def test_python_calls(embedder, reranker, pool):
    with LLM(reranker.folder, workers=pool) as llm:
        close(llm.rerank("cats", TEXTS).result(), reranker.scores)
        assert await llm.rerank("cats", []) == []
    llm = LLM(embedder.folder, workers=pool, max_num_seqs=1)
    early, faulty = llm.embed(TEXTS), llm.embed("a" * 999)  # while the ranks start
    async with llm:
        close(await early, embedder.vectors)
        with pytest.raises(ValueError, match="too long"):
            await faulty
        with pytest.raises(ValueError, match="cannot chat"):
            llm.chat(HELLO)
        with pytest.raises(ValueError, match="Did you mean dimensions"):
            llm.embed(TEXTS, dimension=3)
        aborted, unfinished = llm.embed(["a"] * 5000), llm.embed(["a"] * 5000)
        aborted.abort()
        with pytest.raises(EngineError, match="aborted"):
            await aborted
    with pytest.raises(EngineError, match="closed"):
        unfinished.result()


async def test_replicas_share_a_request_and_outlive_a_killed_rank(embedder):
    async with LLM(embedder.folder, dp=2, max_num_seqs=1) as llm:
        request = llm.embed(TEXTS * 40)
        await until(lambda: all(group["running"] for group in llm.status()["groups"]))
        os.kill(llm.status()["ranks"][0]["pid"], signal.SIGKILL)
        close(await request, np.tile(embedder.vectors, (40, 1)))
        assert llm.status()["restarts"] == 1
