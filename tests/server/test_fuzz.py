"""Generated requests, valid and not, at a real server. ASERVE_TEST_FUZZ sets how many."""

import asyncio
import collections
import copy
import json
import os
import random
import shutil
import threading

import aiohttp
import pytest

from tests.cli.processes import serving
from tests.server.formats import finished_reply, fits, structured_request
from tests.text.folders import TEMPLATES, TOOLS, WEATHER, edit
from tests.text.test_chat import HISTORY

COUNT = int(os.environ.get("ASERVE_TEST_FUZZ", 600))
SCHEMA = {"type": "json_schema", "name": "a", "schema": WEATHER["parameters"]}
SAMPLING = dict(
    temperature=0.7, top_p=0.9, top_k=5, min_p=0.1, seed=1, stop=["ab"], stop_token_ids=[9],
    logit_bias={"5": 3}, presence_penalty=1, frequency_penalty=1, repetition_penalty=1.1,
    min_tokens=1, ignore_eos=True, stream=True, n=2, logprobs=2, top_logprobs=2, prompt_logprobs=1,
    echo=True, stream_options={"include_usage": True}, structured_outputs={"regex": "[ab]+"},
    response_format={"type": "json_schema", "json_schema": SCHEMA}, guided_choice=["a", "b"],
    chat_template_kwargs={"enable_thinking": False}, continue_final_message=True,
    allowed_token_ids=[5, 6], bad_words=["a", "bc"], cache_salt="a", truncate_prompt_tokens=5,
    skip_special_tokens=False, include_stop_str_in_output=True, return_token_ids=True,
    return_tokens_as_token_ids=True, documents=[{"text": "a"}], guided_grammar='root ::= "a"+',
    reasoning_effort="high", add_special_tokens=True, previous_response_id="resp_a",
)  # fmt: skip
BLOCKS = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "b"}]},
]
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": "b"},
]
AGENT_ITEMS = [
    *ITEMS,
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
    {"type": "custom_tool_call", "call_id": "b", "name": "g", "namespace": "n", "input": "x"},
    {"type": "custom_tool_call_output", "call_id": "b", "output": "y"},
]
CUSTOM = {
    "type": "custom",
    "name": "g",
    "format": {"type": "grammar", "syntax": "regex", "definition": "a+"},
}
AGENT_TOOLS = [
    {"type": "namespace", "name": "n", "tools": [CUSTOM]},
    {"type": "web_search"},
    CUSTOM,
]
ALLOWED = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "g"}]}
DOCUMENT = {"type": "document", "source": {"type": "text", "data": "a"}, "title": "b"}
TOOL = {"name": "weather", "input_schema": WEATHER["parameters"]}
MESSAGE = dict(messages=BLOCKS, system="a", tools=[TOOL], tool_choice={"type": "any"})
RESPONSE = dict(input=ITEMS, tools=[{"type": "function", **WEATHER}], text={"format": SCHEMA})
VALID = [
    ("/v1/completions", dict(prompt=["a", "é"])),
    ("/v1/completions", dict(prompt=[5, 6])),
    ("/v1/chat/completions", dict(messages=HISTORY, tools=TOOLS, tool_choice="required")),
    ("/v1/chat/completions", dict(messages=HISTORY[:1], tools=TOOLS)),
    ("/v1/responses", RESPONSE | {"tool_choice": "auto", "reasoning": {"effort": "low"}}),
    ("/v1/messages", MESSAGE | {"thinking": {"type": "enabled"}, "stop_sequences": ["a"]}),
    ("/v1/responses", dict(input=AGENT_ITEMS, tools=AGENT_TOOLS, tool_choice=ALLOWED)),
    ("/v1/messages", dict(messages=[{"role": "user", "content": [DOCUMENT]}])),
    ("/v1/messages/count_tokens", MESSAGE),
    ("/tokenize", dict(prompt="a", return_token_strs=True)),
    ("/tokenize", dict(messages=HISTORY)),
    ("/detokenize", dict(tokens=[1, 200, 300])),
]
ODDITIES = [
    None, True, False, 0, 1, -1, 3, 258, 319, 320, 2**31, 2**63, 2**64, 10**30, 1e-40, 1e-5, 0.5,
    100, -100, 1e308, "", " ", "\0", "🦜", "</s>", "(", "{", '"', "a" * 2000, "object", "user",
    "assistant", '{"a": "\\ud800"}', [], [[]], [None], [""], [-1], [300], {}, {"type": None},
    {"$ref": "#"}, {"": {}},
]  # fmt: skip


def mutate(chance, value):
    if not isinstance(value, dict | list) or not value or chance.random() < 0.15:
        return copy.deepcopy(chance.choice(ODDITIES))
    key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if chance.random() < 0.15:
        del value[key]
    else:
        value[key] = mutate(chance, value[key])
    return value


def generate(chance):
    """A route, a body, and the format of the reply if the request is sure to be valid."""
    if chance.random() < 0.2:
        path, body, wanted = structured_request(chance)
        return path, json.dumps(body).encode(), wanted
    path, body = chance.choice(VALID)
    body = copy.deepcopy(body | dict(chance.sample(sorted(SAMPLING.items()), chance.randrange(5))))
    for _ in range(chance.randrange(3)):
        body = mutate(chance, body)
    if isinstance(body, dict):
        most = chance.choice([0, 1, 3, 3, 3, 6])
        body |= {"max_tokens": most, "max_output_tokens": most}
    data = json.dumps(body).encode()
    return path, data[: chance.randrange(len(data))] if chance.random() < 0.03 else data, None


@pytest.mark.timeout(max(300, COUNT // 4))
async def test_no_request_harms_the_server_or_another(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    edit(folder / "tokenizer_config.json", chat_template=TEMPLATES["hermes"])
    edit(folder / "config.json", max_position_embeddings=4096)  # a token a byte, and long schemas
    chance, statuses, controls = random.Random(0), collections.Counter(), set()
    requests = [generate(chance) for _ in range(COUNT)]

    async def send_all(http):
        while requests:
            path, data, wanted = requests.pop()
            async with http.post(path, data=data) as response:
                text = await response.text()
            statuses[response.status] += 1
            assert response.status in (200, 400), (path, data, text)
            assert (response.status == 400) == ('"error":{' in text), (path, data, text)
            if wanted is not None:
                assert response.status == 200, (path, data, text)
                if (reply := finished_reply(path, json.loads(text))) is not None:
                    assert fits(reply, wanted), (path, data, text)
                    statuses["finished and valid"] += 1

    async def control(http):
        body = dict(prompt="Hi", seed=1, max_tokens=30)
        async with http.post("/v1/completions", json=body) as response:
            controls.add((await response.json())["choices"][0]["text"])

    with serving(folder, "--device=cpu", "--dtype=float32", "--kv-cache-tokens=8192") as server:
        log = []
        threading.Thread(target=log.extend, args=[server.stderr], daemon=True).start()
        async with aiohttp.ClientSession(server.url) as http:
            await control(http)
            sending = asyncio.gather(*(send_all(http) for _ in range(8)))
            while not sending.done():
                await control(http)
            await sending
            async with http.get("/status") as response:
                assert (await response.json())["restarts"] == 0
        assert "Traceback" not in "".join(log)
    print(dict(statuses))
    assert len(controls) == 1 and min(statuses[200], statuses[400]) > COUNT // 5
    assert statuses["finished and valid"] > COUNT // 10
