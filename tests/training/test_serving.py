"""Updates and sleep on real ranks, from Python and over HTTP."""

import asyncio
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import aiohttp
import openai
import pytest

from aserve import LLM, EngineError
from aserve.core.options import Options
from aserve.llm.engine import Engine
from aserve.server.lifecycle import serve
from aserve.server.listener import listen
from aserve.server.options import ServerOptions
from tests.engine import Reply
from tests.lora.adapters import PROMPTS, PeftOracle, ask, write_adapter
from tests.training.weights import trained, without

CPU = dict(device="cpu", dtype="float32")
SLOW = os.environ.get("ASERVE_TEST_SLOW")
LAYOUTS = [dict(tp=2, pp=2), dict(dp=2, ep=2)] if SLOW else [dict(pp=2)]
PROMPT = PROMPTS[0]
ADMIN = """/v1/load_lora_adapter /v1/unload_lora_adapter /update_weights_from_disk /sleep /wake_up
    /reset_prefix_cache"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_training_loop(pool, checkpoint, tmp_path, layout):
    base = checkpoint("mixtral", vocab_size=259, num_hidden_layers=2)
    new = trained(base, tmp_path / "new")
    faulty = trained(base, tmp_path / "faulty", without("lm_head.weight"))
    old_model, new_model = PeftOracle(base), PeftOracle(new)

    def cached(oracle):
        oracle.check(PROMPT, completion := ask(llm, PROMPT, tokens=2).result())
        return completion.usage.cached_tokens

    with LLM(base, workers=pool, **layout, **CPU) as llm, ThreadPoolExecutor(1) as thread:
        with pytest.raises(ValueError, match=r"lacks the tensor lm_head\.weight"):
            llm.update_weights(faulty)  # which only the last stage can tell
        assert [cached(old_model), cached(old_model)] == [0, 32]
        llm.reset_prefix_cache()
        assert cached(old_model) == 0

        before = [ask(llm, prompt, tokens=16) for prompt in PROMPTS[:2]]
        updating, during = thread.submit(llm.update_weights, new), []
        while not updating.done() and len(during) < 8:
            during.append(ask(llm, PROMPT, tokens=4))
            time.sleep(0.03)
        updating.result()
        for prompt, stream in zip(PROMPTS, before, strict=False):
            old_model.check(prompt, stream.result())
        for completion in (stream.result() for stream in during):  # all old, or all new
            old = old_model.scores(PROMPT + completion.token_ids)[len(PROMPT) - 1]
            is_old = abs(old - completion.logprobs[0]) < 1e-3
            (old_model if is_old else new_model).check(PROMPT, completion)
        cached(new_model)

        last = ask(llm, PROMPT, tokens=6)
        llm.sleep()
        new_model.check(PROMPT, last.result())
        assert llm.status()["state"] == "sleeping"
        with pytest.raises(EngineError, match="asleep"):
            ask(llm, PROMPT).result()
        llm.update_weights(base)
        llm.wake_up()
        assert cached(old_model) == 0
        llm.sleep(), llm.sleep(), llm.wake_up(), llm.wake_up()
        assert cached(old_model) == 0 and llm.status()["restarts"] == 0


@pytest.mark.skipif(not SLOW, reason="it starts three ranks")
def test_a_replica_that_dies_asleep_returns_on_waking_with_all_changes(checkpoint, tmp_path):
    base = checkpoint("llama", vocab_size=259)
    new, adapter = trained(base, tmp_path / "new"), write_adapter(base, tmp_path / "adapter")
    with LLM(base, dp=2, **CPU) as llm:
        llm.sleep()
        os.kill(llm.status()["ranks"][1]["pid"], signal.SIGKILL)
        wait_until(lambda: llm.status()["groups"][1]["state"] == "restarting")
        llm.update_weights(new)
        llm.load_adapter("a", adapter)
        assert llm.status()["restarts"] == 0
        llm.wake_up()
        oracle, streams = PeftOracle(new, adapter), [ask(llm, each, "a") for each in PROMPTS]
        for prompt, stream in zip(PROMPTS, streams, strict=True):
            oracle.check(prompt, stream.result())
        status = llm.status()
        assert status["restarts"] == 1 and all(g["generated_tokens"] for g in status["groups"])


@asynccontextmanager
async def served(folder, pool, **settings):
    options = ServerOptions(port=0, served_model_name="base", api_key="key", **settings)
    engine, listener = Engine(str(folder), Options(**CPU), pool), listen(options)
    url, stopping = f"http://127.0.0.1:{listener.getsockname()[1]}", asyncio.Future()
    task = asyncio.create_task(serve(engine, 64, options, listener, lambda: None, stopping))
    try:
        async with (
            aiohttp.ClientSession(url, headers={"X-Api-Key": "key"}) as http,
            openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0) as client,
        ):
            yield http, client
    finally:
        stopping.set_result(None)
        await task


async def test_without_enable_admin_its_routes_are_404(pool, checkpoint):
    async with served(checkpoint("llama"), pool) as (http, _):
        assert {(await http.post(path, json={})).status for path in ADMIN.split()} == {404}


async def test_the_admin_routes(pool, checkpoint, tmp_path, caplog):
    caplog.set_level("INFO", "aserve.server.admin")
    base = checkpoint("llama", vocab_size=259)
    new, adapter = trained(base, tmp_path / "new"), write_adapter(base, tmp_path / "adapter")
    sql = dict(lora_name="org/sql", lora_path=str(adapter))

    async def post(path, status=200, **body):
        response = await http.post(path, json=body) if body else await http.post(path)
        assert response.status == status, await response.text()
        return await response.json()

    async def check(model, oracle, answers_as=None):
        fields = dict(model=model, prompt=PROMPT, temperature=0, logprobs=0)
        reply = await client.completions.create(**fields, extra_body={"return_token_ids": True})
        (choice,) = reply.choices
        oracle.check_greedy(PROMPT, Reply(choice.token_ids, choice.logprobs.token_logprobs))
        assert reply.model == (answers_as or model)
        return reply.usage.prompt_tokens_details.cached_tokens

    async with served(base, pool, enable_admin=True) as (http, client):
        for path in ADMIN.split():
            assert (await http.post(path, headers={"X-Api-Key": "wrong"})).status == 401
        await check("anything", PeftOracle(base), "base")
        await post("/v1/load_lora_adapter", **sql)
        assert "load_inplace" in (await post("/v1/load_lora_adapter", 400, **sql))["message"]
        await post("/v1/load_lora_adapter", load_inplace=True, **sql)
        for faulty in dict(lora_name="base"), dict(lora_name=""), dict(lora_path=f"{adapter}/no"):
            await post("/v1/load_lora_adapter", 400, **sql | dict(lora_name="b") | faulty)
        listed = [(each.id, each.parent) async for each in client.models.list()]
        assert listed == [("base", None), ("org/sql", "base")]
        assert (await client.models.retrieve("org/sql")).id == "org/sql"
        await check("org/sql", PeftOracle(base, adapter))
        chat = dict(messages=[{"role": "user", "content": "Hi"}], input="Hi", max_tokens=2)
        for route in "chat/completions", "responses", "messages":
            assert (await post(f"/v1/{route}", model="org/sql", **chat))["model"] == "org/sql"
            refusal = await post(f"/v1/{route}", 404, model="anything", **chat)
            assert refusal["error"]["code"] == "model_not_found"

        refusal = await post("/update_weights_from_disk", 400, model_path=str(adapter))
        assert not refusal["success"] and "config.json" in refusal["message"]
        for path in f"{tmp_path}/{'x' * 300}", "~nobody-at-all/x", "/\0":
            await post("/update_weights_from_disk", 400, model_path=path)
            await post("/v1/load_lora_adapter", 400, lora_name="b", lora_path=path)
        assert (await post("/update_weights_from_disk", model_path=str(new)))["success"]
        await check("org/sql", PeftOracle(new, adapter))
        updated = PeftOracle(new)
        assert [await check("base", updated) for _ in range(2)] == [0, 32]
        await post("/reset_prefix_cache")
        assert await check("base", updated) == 0

        assert (await post("/sleep?mode=keep", 400))["error"]["param"] == "mode"
        await post("/sleep?level=2")
        assert await (await http.get("/is_sleeping")).json() == {"is_sleeping": True}
        assert (await http.get("/health")).status == 503
        assert (
            "asleep" in (await post("/v1/messages", 503, stream=True, **chat))["error"]["message"]
        )
        await post("/wake_up")
        assert "/wake_up succeeded." in caplog.messages
        assert await check("base", updated) == 0

        await post("/v1/unload_lora_adapter", lora_name="org/sql")
        await post("/v1/unload_lora_adapter", 404, lora_name="org/sql")
        assert set(ADMIN.split()) <= set((await (await http.get("/openapi.json")).json())["paths"])
