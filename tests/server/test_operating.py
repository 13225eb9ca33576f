"""Probes, metrics, logs and TLS."""

import json
import os
import shutil
import ssl
from urllib.error import URLError
from urllib.request import urlopen

import pytest
from prometheus_client.parser import text_string_to_metric_families

import aserve
from aserve.core.messages import Counters, Output
from aserve.server.listener import warn_if_contained
from tests.cli.certificates import write_certificate
from tests.cli.processes import run, serving
from tests.llm.harness import scripted_engine
from tests.llm.scripted import until
from tests.text.folders import write_folder

# What vLLM's Grafana dashboard reads, and then what the inference gateway adds.
READ_BY_OTHERS = """
e2e_request_latency_seconds_bucket prompt_tokens_total generation_tokens_total
inter_token_latency_seconds_bucket num_requests_running num_requests_waiting
time_to_first_token_seconds_bucket kv_cache_usage_perc request_prompt_tokens_bucket
request_generation_tokens_bucket request_success_total request_queue_time_seconds_sum
request_prefill_time_seconds_sum request_decode_time_seconds_sum
request_max_num_generation_tokens_sum cache_config_info lora_requests_info
"""


async def test_live_holds_through_recovery_and_draining(start):
    server = await start(api_key=["secret", "other"])

    async def ask(path, key=None):
        async with server.http.get(path, headers={"X-Api-Key": key} if key else {}) as reply:
            return reply.status, await reply.json()

    assert await ask("/version", "other") == (200, {"version": aserve.__version__})
    assert (await ask("/version", "secret other"))[0] == 401
    server.ranks.may_start.clear()
    server.ranks.current.kill()
    await until(lambda: server.engine.state == "restarting")
    assert await ask("/live") == (200, {"state": "restarting"})
    _, status = await ask("/status", "secret")
    assert status["free_cache_tokens"] == status["cache_tokens"]
    server.engine._ending = "failed"
    assert await ask("/live") == (503, {"state": "failed"})


async def test_vllms_metrics(server):
    await server.openai.completions.create(model="", prompt="abc", max_tokens=9, n=2)
    text = await (await server.http.get("/metrics")).text()
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    values = {each.name: each.value for each in samples}
    labels = {each.name: each.labels for each in samples}
    for name in READ_BY_OTHERS.split():
        assert labels[f"vllm:{name}"].get("model_name") == (None if "lora" in name else "tiny")
    assert (values["vllm:prompt_tokens_total"], values["vllm:generation_tokens_total"]) == (6, 18)
    assert values["vllm:request_generation_tokens_sum"] == 18
    assert values["aserve_inter_token_seconds_count"] == 16
    gaps, decoding = (
        values["aserve_inter_token_seconds_sum"],
        values["vllm:request_decode_time_seconds_sum"],
    )
    assert gaps == pytest.approx(decoding) and gaps > 0
    assert 'finished_reason="length",model_name="tiny"} 2.0' in text
    assert {"block_size": "16", "num_gpu_blocks": "4096"}.items() <= labels[
        "vllm:cache_config_info"
    ].items()


async def test_public_metrics_open_nothing_else(start):
    for public, statuses in (False, [401, 401]), (True, [200, 401]):
        server = await start(api_key="secret", public_metrics=public)
        assert [
            (await server.http.get(path)).status for path in ("/metrics", "/status")
        ] == statuses


async def test_forced_usage_comes_unasked(start):
    server = await start(enable_force_include_usage=True)
    asked = dict(max_tokens=3, stream=True, ignore_eos=True)
    for path, body in {
        "/v1/completions": {"prompt": "abc"},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
    }.items():
        text = await (await server.http.post(path, json=asked | body)).text()
        *chunks, last = (json.loads(event[6:]) for event in text.split("\n\n")[:-2])
        assert all("usage" in chunk for chunk in chunks) and chunks
        assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 3)


async def test_queue_time_ends_when_the_first_step_begins(tmp_path, monkeypatch):
    async with scripted_engine(tmp_path, monkeypatch) as harness:
        generation, ledger = harness.submit(), harness.engine.ledger
        began = generation.began
        with monkeypatch.context() as patch:
            for step, admitted in enumerate([[], [], [generation.id], [], [generation.id]], 1):
                patch.setattr("aserve.llm.ledger.time.monotonic", lambda at=began + step: at)
                ledger.take(Output(admitted=admitted, counters=Counters(steps=step)))
        assert generation.admitted_at == began + 2


def test_loopback_in_a_container_warns(caplog, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    warn_if_contained()
    assert "--host 0.0.0.0" in caplog.text


def test_the_version_and_an_error_in_json():
    assert run("--version").stdout == f"aserve {aserve.__version__}\n"
    line = json.loads(run("plan", "/absent", "--log-format", "json").stderr)
    assert line["level"] == "error" and "no folder" in line["message"]


def test_tls_with_client_certificates_renewal_and_a_log_in_json(tmp_path):
    old, new, client = (write_certificate(tmp_path, name) for name in ("old", "new", "client"))
    served = [shutil.copy(path, tmp_path / f"served{path.suffix}") for path in old]
    flags = ["--ssl-certfile", served[0], "--ssl-keyfile", served[1], "--enable-ssl-refresh"]
    flags += ["--ssl-ca-certs", client[0], "--ssl-cert-reqs", "2", "--log-format", "json"]
    flags += ["--served-model-name", "a", "b"]
    with serving(write_folder(tmp_path), *flags, module="tests.llm.scripted") as server:

        def ask(trusted, own, path="/v1/models", body=None):
            context = ssl.create_default_context(cafile=trusted[0])
            if own:
                context.load_cert_chain(*own)
            with urlopen(server.url + path, body, 30, context=context) as reply:
                return json.load(reply)

        assert [model["id"] for model in ask(old, client)["data"]] == ["a", "b"]
        for index in 0, 1:
            os.replace(shutil.copy(new[index], tmp_path / "next"), served[index])
            for stranger in None, old:
                with pytest.raises((URLError, ssl.SSLError, ConnectionError)):
                    ask([old, new][index], stranger)
            body = b'{"prompt": "abc", "max_tokens": 2, "model": "b"}'
            assert ask([old, new][index], client, "/v1/completions", body)["model"] == "a"
        server.terminate()
        lines = [json.loads(line) for line in (server.log + server.stderr.read()).splitlines()]
    assert [line["generated_tokens"] for line in lines if "route" in line] == [2, 2]
