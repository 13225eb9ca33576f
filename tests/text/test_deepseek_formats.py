"""The prompt formats that aserve ships, for DeepSeek V3.2 and V4."""

import json

import pytest
from tokenizers import Tokenizer

from aserve.core.convert import convert
from aserve.core.errors import RequestError
from aserve.core.matchers import load_vocabulary, new_matcher
from aserve.llm.params import Params
from aserve.llm.prepare import Preparer
from aserve.server.messages_input import MessagesPrompt
from aserve.server.tokens import count_tokens
from aserve.text.chat import Chat
from aserve.text.chat_format import ChatFormat
from tests.text.folders import TOOLS, WEATHER, edit, write_folder
from tests.text.replies import reply_of

BAR = "\uff5c"
BOS, EOS = (f"<{BAR}{word}\u2581of\u2581sentence{BAR}>" for word in ("begin", "end"))
USER, ASSISTANT, DSML = f"<{BAR}User{BAR}>", f"<{BAR}Assistant{BAR}>", f"{BAR}DSML{BAR}"
CALLS_TAGS = {"deepseek_v4": "tool_calls", "deepseek_v32": "function_calls"}
both = pytest.mark.parametrize("model", CALLS_TAGS, indirect=True)
v4, v32 = (pytest.mark.parametrize("model", [name], indirect=True) for name in CALLS_TAGS)
VOCAB_SIZE = 320


class Model:
    def __init__(self, folder, model_type):
        self.folder, self.calls_tag = write_folder(folder, None), CALLS_TAGS[model_type]
        edit(folder / "config.json", model_type=model_type)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens([BOS, EOS, USER, ASSISTANT, DSML])
        tokenizer.save(str(folder / "tokenizer.json"))
        self.preparer = Preparer(folder, VOCAB_SIZE)
        self.preparer.window = 100_000

    def job(self, *messages, **fields):
        fields["messages"] = list(messages)
        return self.preparer.chat(convert(fields, Chat), convert(fields, Params))

    def prompt(self, *messages, **fields):
        tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        return tokenizer.decode(self.job(*messages, **fields).prompt, skip_special_tokens=False)

    def calls(self, *bodies):
        invokes = "".join(f'<{DSML}invoke name="weather">\n{b}\n</{DSML}invoke>\n' for b in bodies)
        return f"\n\n<{DSML}{self.calls_tag}>\n{invokes}</{DSML}{self.calls_tag}>"

    def allows(self, job, text):
        matcher = new_matcher(load_vocabulary(self.folder, VOCAB_SIZE), job.sampling.grammar)
        ids = self.preparer.tokenizer.encode(text, add_special_tokens=False, limit=9999)
        return matcher.consume_tokens(ids) and matcher.is_accepting()


@pytest.fixture(scope="module")
def model(request, tmp_path_factory):
    model = Model(tmp_path_factory.mktemp(request.param), request.param)
    yield model
    model.preparer.close()


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def parameter(name, string, value):
    return f'<{DSML}parameter name="{name}" string="{string}">{value}</{DSML}parameter>'


def calling(*arguments):
    calls = [
        {"id": f"call{n}", "function": {"name": "weather", "arguments": json.dumps(each)}}
        for n, each in enumerate(arguments)
    ]
    return said("assistant", "", reasoning="R", tool_calls=calls)


ASK = said("user", "Q")
OSLO = parameter("city", "true", "Oslo")
ROUND = [
    ASK,
    calling({"city": "Oslo", "items": [1, "é"]}, {}),
    said("tool", "second", tool_call_id="call1"),
    said("tool", "first", tool_call_id="call0"),
]
ROUND_CALLS = (OSLO + "\n" + parameter("items", "false", '[1, "é"]'), "")


@both
def test_thinking_is_off_by_default_and_earlier_reasoning_is_dropped(model):
    chat = [said("system", "S"), ASK, said("assistant", "A", reasoning="R"), said("user", "Q2")]
    past = f"{BOS}S{USER}Q{ASSISTANT}</think>A{EOS}{USER}Q2{ASSISTANT}"
    for fields in [{}, {"enable_thinking": False}, {"reasoning_effort": "none"}]:
        assert model.prompt(*chat, **fields) == past + "</think>"
    switches = [{"thinking": True}, {"thinking_mode": "thinking"}, {"reasoning_effort": "high"}]
    ways = [{"enable_thinking": True}, {"reasoning_effort": "low"}]
    for fields in ways + [{"chat_template_kwargs": each} for each in switches]:
        assert model.prompt(*chat, **fields) == past + "<think>"


@v4
def test_v4s_highest_effort_stands_before_the_system_message(model):
    for effort in ("xhigh", "max"):
        prompt = model.prompt(said("system", "S"), ASK, reasoning_effort=effort)
        assert prompt.startswith(f"{BOS}Reasoning Effort: Absolute maximum")
        assert prompt.endswith(f"left unchecked.\n\nS{USER}Q{ASSISTANT}<think>")
    assert "Effort" not in model.prompt(ASK, reasoning_effort="max", enable_thinking=False)
    with pytest.raises(RequestError, match="reasoning_effort must be"):
        model.prompt(ASK, reasoning_effort="utmost")


@v4
def test_v4_puts_results_in_a_user_turn_and_keeps_reasoning_beside_tools(model):
    prompt = model.prompt(*ROUND, said("user", "Q2"), tools=TOOLS, enable_thinking=True)
    instructions, _, chat = prompt.partition(USER)
    assert instructions.startswith(f"{BOS}\n\n## Tools\n\nYou have")
    assert f"Schemas\n\n{json.dumps(WEATHER)}\n\nYou MUST" in instructions
    assert chat == (
        f"Q{ASSISTANT}<think>R</think>{model.calls(*ROUND_CALLS)}{EOS}{USER}"
        "<tool_result>first</tool_result>\n\n<tool_result>second</tool_result>\n\n"
        f"Q2{ASSISTANT}<think>"
    )
    assert "<think>R" not in model.prompt(*ROUND, enable_thinking=True)
    kept = {"thinking": True, "drop_thinking": False}
    assert "<think>R" in model.prompt(*ROUND, chat_template_kwargs=kept)


@v32
def test_v32_keeps_results_and_reasoning_in_the_turn_until_the_next_question(model):
    instructions, _, chat = model.prompt(*ROUND, tools=TOOLS, enable_thinking=True).partition(USER)
    assert instructions.endswith(f"<functions>\n{json.dumps(WEATHER)}\n</functions>\n")
    called = (
        f"</think>{model.calls(*ROUND_CALLS)}{EOS}\n\n<function_results>\n"
        "<result>first</result>\n<result>second</result>\n</function_results>\n\n"
    )
    assert chat == f"Q{ASSISTANT}<think>R{called}<think>"
    later = [*ROUND, said("assistant", "A", reasoning="R2"), said("user", "Q2")]
    assert model.prompt(*later, tools=TOOLS, enable_thinking=True).endswith(
        f"Q{ASSISTANT}{called}</think>A{EOS}{USER}Q2{ASSISTANT}<think>"
    )


@both
def test_an_agents_instructions_and_split_turns_take_the_formats_shape(model):
    chat = [said("developer", "D"), said("system", "S"), ASK, said("assistant", "A")]
    chat += [said("assistant", "B"), said("system", "L"), said("user", "Q2")]
    assert model.prompt(*chat) == (
        f"{BOS}D\n\nS{USER}Q{ASSISTANT}</think>A\n\nB{EOS}{USER}L\n\nQ2{ASSISTANT}</think>"
    )
    continued = model.prompt(ASK, said("assistant", "Well"), continue_final_message=True)
    assert continued == f"{BOS}{USER}Q{ASSISTANT}</think>Well"


@both
def test_the_model_is_shown_the_schema_that_it_is_held_to(model):
    schema = {"type": "object", "required": ["n"]}
    wanted = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    assert f"schema to reply:\n{json.dumps(schema)}{USER}" in model.prompt(ASK, **wanted)
    assert "to reply:" not in model.prompt(ASK, tools=TOOLS, tool_choice="required", **wanted)
    asked = {"messages": [ASK], "output_config": {"format": {"schema": schema}}}
    counted = count_tokens(model.preparer, convert(asked, MessagesPrompt))
    assert counted["input_tokens"] == len(model.job(ASK, **wanted).prompt)


@both
@pytest.mark.parametrize("streamed", [False, True])
def test_a_reply_is_parsed_and_renders_again_as_it_was_written(model, streamed):
    written = "R</think>Looking." + model.calls(*ROUND_CALLS)
    job = model.job(ASK, tools=TOOLS, enable_thinking=True)
    reply = reply_of(model.preparer, job, written, streamed).completion()
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("R", "Looking.", "tool_calls")
    arguments = [json.loads(call.arguments) for call in reply.tool_calls]
    assert arguments == [{"city": "Oslo", "items": [1, "é"]}, {}]
    again = [ASK, calling(*arguments) | {"content": reply.text}, *ROUND[2:]]
    assert f"<think>{written}{EOS}" in model.prompt(*again, tools=TOOLS, enable_thinking=True)


@both
@pytest.mark.parametrize("thought", ["", "R</think>"])
def test_a_forced_call_is_written_as_the_model_would_write_it(model, thought):
    job = model.job(ASK, tools=TOOLS, tool_choice="required", enable_thinking=bool(thought))
    written = thought + model.calls(OSLO)
    assert model.allows(job, written)
    assert not model.allows(job, thought + model.calls("")) and not model.allows(job, "Hi")
    (call,) = reply_of(model.preparer, job, written).completion().tool_calls
    assert (call.name, call.arguments) == ("weather", '{"city": "Oslo"}')


def test_a_checkpoints_own_template_comes_first(tmp_path):
    folder = write_folder(tmp_path, "{{ messages[0].content }}!", model_type="deepseek_v4")
    assert ChatFormat(folder).render(convert({"messages": [ASK]}, Chat))[0] == "Q!"
