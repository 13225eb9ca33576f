"""Every request field of OpenAI, Anthropic and vLLM is obeyed, refused by name, or harmless.

An obeyed field changes what the ranks are asked or what the client gets. A harmless one changes
neither. The official clients' types say which fields exist; vLLM's are those of its release 0.36.
"""

import json
import re

import msgspec
import pytest
from anthropic.types.beta import message_count_tokens_params, message_create_params
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from tokenizers import Tokenizer, processors

from tests.text.folders import TEMPLATES, TOOLS, WEATHER

TEMPLATE = "{{ reasoning_effort }}{{ mood }}{{ documents or '' }}" + TEMPLATES["hermes"]
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
REPLY = f"<think>Hm.</think>Hi<s> there{CALL}{CALL}"
ASKED = [{"role": "user", "content": "Hello"}]
OTHER = [{"role": "user", "content": "Bye"}]
SCHEMA = {"type": "json_schema", "name": "a", "schema": WEATHER["parameters"]}
FLAT_TOOLS = [{"type": "function", **WEATHER}]
ANTHROPIC_TOOLS = [{"name": "weather", "input_schema": WEATHER["parameters"]}]


class Beside(dict):
    """A field's `value`, and the other fields without which it has no effect."""


SAMPLING = dict(
    max_tokens=3, min_tokens=2, temperature=0.5, top_p=0.5, top_k=5, min_p=0.1, seed=2,
    presence_penalty=1, frequency_penalty=1, repetition_penalty=1.5, logit_bias={"5": 1}, stop="i",
    stop_token_ids=[9], ignore_eos=Beside(value=True, max_tokens=3), allowed_token_ids=[5],
    bad_words=["no"], cache_salt="salt", response_format={"type": "json_object"},
    structured_outputs={"grammar": 'root ::= "a"'}, skip_special_tokens=False,
    include_stop_str_in_output=Beside(value=True, stop="i"), truncate_prompt_tokens=3,
    truncation_side=Beside(value="right", truncate_prompt_tokens=3), stream=True,
)  # fmt: skip
CHOICES = dict(
    n=2, top_logprobs=2, prompt_logprobs=1, return_token_ids=True,
    return_tokens_as_token_ids=Beside(value=True, logprobs=True),
    stream_options=Beside(value={"include_usage": True}, stream=True), guided_regex="a",
    guided_json={"const": 1}, guided_choice=["a"], guided_grammar='start: "a"',
)  # fmt: skip
TEMPLATED = dict(chat_template_kwargs={"mood": "glad"})
CHAT_PROMPT = TEMPLATED | dict(
    messages=OTHER, tools=TOOLS, add_generation_prompt=False, continue_final_message=True,
    documents=[{"text": "Snow"}], reasoning_effort="high", add_special_tokens=True,
    tool_choice=Beside(value="none", tools=TOOLS), enable_thinking=False,
)  # fmt: skip
MESSAGES_PROMPT = TEMPLATED | dict(
    messages=[{"role": "user", "content": "Goodbye"}], system="Be brief.", tools=ANTHROPIC_TOOLS,
    tool_choice=Beside(value={"type": "none"}, tools=ANTHROPIC_TOOLS),
    thinking={"type": "disabled"}, output_config={"effort": "high"}, enable_thinking=False,
)  # fmt: skip
REFUSED = """chat_template ec_transfer_params kv_transfer_params logits_processors logprob_token_ids
    moderation repetition_detection return_weight_versions thinking_token_budget use_beam_search
    watermarking adapter"""
CHOICES_REFUSED = f"{REFUSED} best_of guided_whitespace_pattern prompt_embeds suffix"
LOGPROBS = "logprobs top_logprobs prompt_logprobs"
HARMLESS = """model user metadata priority request_id session_id service_tier vllm_xargs mm_payload
    length_penalty spaces_between_special_tokens return_mm_kwargs mm_processor_kwargs
    media_io_kwargs return_token_offsets routed_experts_prompt_start stream_interval
    guided_decoding_backend prompt_cache_key prompt_cache_options prompt_cache_retention
    safety_identifier"""
ANTHROPIC_HARMLESS = """betas billing_policy cache_control context_management diagnostics fallbacks
    fallback_credit_token inference_geo resumption server_timeout_minutes speed user_profile_id
    workspace_id"""
# By route: a plain request, the official client's type, and what is obeyed, refused and harmless.
TABLE = {
    "/v1/completions": (
        dict(prompt="Hello", max_tokens=99),
        completion_create_params.CompletionCreateParamsBase,
        SAMPLING | CHOICES | dict(prompt="Bye", echo=True, logprobs=1, add_special_tokens=False),
        CHOICES_REFUSED,
        HARMLESS,
    ),
    "/v1/chat/completions": (
        dict(messages=ASKED),
        chat_create_params.CompletionCreateParamsBase,
        SAMPLING | CHOICES | CHAT_PROMPT | dict(
            logprobs=True, max_completion_tokens=3, include_reasoning=False,
            parallel_tool_calls=Beside(value=False, tools=TOOLS),
        ),
        f"""{CHOICES_REFUSED} audio echo functions modalities return_prompt_text
        web_search_options""",
        f"{HARMLESS} function_call prediction store verbosity",
    ),
    "/v1/responses": (
        dict(input="Hello"),
        response_create_params.ResponseCreateParamsBase,
        SAMPLING | TEMPLATED | dict(
            input="Bye", instructions="Be brief.", max_output_tokens=3, tools=FLAT_TOOLS,
            tool_choice=Beside(value="none", tools=FLAT_TOOLS), text={"format": SCHEMA},
            parallel_tool_calls=Beside(value=False, tools=FLAT_TOOLS), metadata={"a": "b"},
            reasoning={"effort": "high"}, include_reasoning=False, store=False,
            previous_response_id="the first response's", add_special_tokens=True,
            add_generation_prompt=False, continue_final_message=True, enable_thinking=False,
            reasoning_effort="high", documents=[{"text": "Snow"}],
        ),
        f"""{REFUSED} {LOGPROBS} background conversation enable_response_messages include prompt
        previous_input_messages truncation""",
        f"""{HARMLESS.replace("metadata", "")} access_programs background_options context_management
        image max_tool_calls storage_routing stream_options""",
    ),
    "/v1/messages": (
        dict(messages=ASKED),
        message_create_params.MessageCreateParamsBase,
        SAMPLING | MESSAGES_PROMPT | dict(
            stop_sequences=["i"], output_format=SCHEMA, add_special_tokens=True,
        ),
        f"{REFUSED} {LOGPROBS} compaction container mcp_servers thread",
        f"{HARMLESS} {ANTHROPIC_HARMLESS}",
    ),
    "/v1/messages/count_tokens": (
        dict(messages=ASKED),
        message_count_tokens_params.MessageCountTokensParams,
        MESSAGES_PROMPT,
        "mcp_servers",
        f"model compaction {ANTHROPIC_HARMLESS}",
    ),
    "/tokenize": (
        dict(messages=ASKED),
        None,
        CHAT_PROMPT | dict(prompt="Bye", return_token_strs=True),
        "chat_template",
        "model media_io_kwargs mm_processor_kwargs response_format parallel_tool_calls",
    ),
}  # fmt: skip
# Fields with a type need a value of it. Any other field that is refused or harmless gets an object.
TYPED_VALUES = dict(
    best_of=2, modalities=["audio"], include=["message.output_text.logprobs"], truncation="auto",
    logprobs=True, top_logprobs=1, prompt_logprobs=1, parallel_tool_calls=False,
)  # fmt: skip


@pytest.mark.parametrize("path", TABLE)
async def test_each_field_is_obeyed_refused_by_name_or_harmless(start, path):
    plain, official, obeyed, refused, harmless = TABLE[path]
    server = await start(TEMPLATE, alter=add_bos)
    server.ranks.step_seconds = 0.0001
    server.ranks.say(REPLY)

    async def ask(**fields):
        server.ranks.submits.clear()
        body = plain | {"seed": 1} | fields
        async with server.http.post(path, json=body, headers={"X-Request-Id": "a"}) as response:
            return response.status, await response.text()

    async def outcome(**fields):
        status, text = await ask(**fields)
        assert status == 200, (fields, text)
        asked = [(s.tokens[: s.prompt_length], msgspec.to_builtins(s.sampling)) for s in ranks]
        return asked, re.sub(r'"(id|\w+_id|created|created_at)":[^,]*', "", text)

    ranks = server.ranks.submits
    for name, value in obeyed.items():
        beside = dict(value) if isinstance(value, Beside) else {"value": value}
        value = beside.pop("value")
        if name == "previous_response_id":
            value = json.loads((await ask())[1])["id"]
        without, given = await outcome(**beside), await outcome(**beside | {name: value})
        # A response echoes some fields, which would show a change even if they were ignored.
        echoed = path == "/v1/responses" and name not in ("metadata", "store", "stream")
        assert unechoed(without) != unechoed(given) if echoed else without != given, name
    for name in refused.split():
        status, text = await ask(**{name: TYPED_VALUES.get(name, {"a": 1})})
        assert (status, json.loads(text).get("error", {}).get("param"), ranks) == (400, name, [])
    usual = await outcome()
    for name in harmless.split():
        assert await outcome(**{name: TYPED_VALUES.get(name, {"a": 1})}) == usual, name

    listed = [*obeyed, *refused.split(), *harmless.split()]
    assert len(listed) == len(set(listed))
    assert set(official.__annotations__ if official else ()) <= set(listed)


def unechoed(outcome):
    asked, text = outcome
    return asked, text.partition('"output":')[2]


def add_bos(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<unk> $A", None, [("<unk>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))


async def test_the_openapi_document_has_the_routes_and_their_fields(server):
    async with server.http.get("/openapi.json") as response:
        document = await response.json()
    schemas = document["components"]["schemas"]
    assert set(re.findall(r"#/components/schemas/(\w+)", json.dumps(document))) <= schemas.keys()
    for path, (_, _, obeyed, refused, harmless) in TABLE.items():
        body = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        fields = schemas[body["schema"]["$ref"].rpartition("/")[2]]["properties"].keys()
        assert obeyed.keys() <= fields <= {*obeyed, *refused.split(), *harmless.split()}
        assert fields.isdisjoint(set(refused.split()) - TYPED_VALUES.keys())
    assert schemas["ChatBody"]["properties"]["n"]["maximum"] == 128
    assert document["paths"]["/v1/responses/{id}"].keys() == {"get", "delete"}
    assert "get" in document["paths"]["/v1/models/{name}"]
