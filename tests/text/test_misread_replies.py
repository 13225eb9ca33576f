"""No character that the model wrote may vanish, and no answer may be taken for a call."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from aserve.core.convert import convert
from aserve.llm.params import Params
from aserve.llm.prepare import Preparer
from aserve.text.argument_syntax import LiteralSyntax, TaggedSyntax
from aserve.text.channels import CHANNEL_FORMATS
from aserve.text.chat import Chat
from aserve.text.dialects import DIALECTS, Dialect
from aserve.text.markup import Markup
from aserve.text.parser import ReplyParser
from tests.text.folders import write_folder
from tests.text.replies import reply_of
from tests.text.test_parser import ONE, OSLO, parse

XML = Dialect(
    name="xml",
    head="<tool_call>\n<function=$name>\n",
    arguments=TaggedSyntax(
        before_key="<parameter=",
        before_string=">\n",
        before_other=">\n",
        after_value="\n</parameter>\n",
    ),
    tail="</function>\n</tool_call>",
    between="\n",
)
GEMMA = Dialect(
    name="gemma",
    head="<|tool_call>call:$name{",
    arguments=LiteralSyntax(assign=":", separator=",", quote='<|"|>', escapes=False),
    tail="}<tool_call|>",
)
FORMATS = {dialect.name: {"dialect": dialect} for dialect in (*DIALECTS, XML, GEMMA)}
FORMATS |= {c.dialect.name: {"dialect": c.dialect, "channels": c} for c in CHANNEL_FORMATS}
QUOTING = '\n "a" </parameter> or </tool_call>\n'
CALL = [("call", "weather"), ("arguments", OSLO)]


def markup(name, schema=None, **fields):
    schema = {"type": "string"} if schema is None else schema
    parameters = {"properties": {"city": schema}, "$defs": {"n": {"type": "integer"}}}
    return Markup(functions={"weather": parameters}, **FORMATS[name], **fields)


def read(markup, text):
    whole = parse(markup, [text])
    assert parse(markup, [*text, ""]) == whole
    return whole


def writer(name):
    channels, dialect = FORMATS[name].get("channels"), FORMATS[name]["dialect"]
    return channels.with_headers(dialect) if channels else dialect


@pytest.mark.parametrize("value", ["a\nb\tc", r"C:\users\dir", r"\d+"])
def test_what_a_string_can_only_mean_is_kept(value):
    _, (_, arguments) = read(markup("hermes"), f"<tool_call>{ONE}".replace("Oslo", value))
    assert json.loads(arguments) == {"city": value}


@pytest.mark.parametrize("name", [n for n in FORMATS if not FORMATS[n]["dialect"].arguments])
@pytest.mark.parametrize("faulty", ['{"city": "5" tall"}', '{"city": "5 tall}'])
def test_a_stray_quote_spoils_only_its_own_call(name, faulty):
    parts = read(markup(name), writer(name).write_all([("weather", faulty), ("weather", OSLO)]))
    assert parts[0] == CALL[0] and parts[1][1].startswith(faulty) and parts[2:] == CALL


def test_a_call_before_the_end_of_the_reasoning():
    thinking = markup("hermes", thinking="begun")
    for ending in ("", "\n</think>"):
        parts = read(thinking, f"Hm.\n<tool_call>{ONE}</tool_call>{ending}")
        assert parts == [("reasoning", "Hm."), *CALL]
    musing = f"Use <tool_call>, as in <tool_call>{ONE.replace('weather', 'NAME')}."
    assert read(thinking, musing + "</think>Yes") == [("reasoning", musing), ("text", "Yes")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama3", '{"name": "weather"}'),
        ("llama3", '{"name": "weather", "degrees": 3}'),
        ("hermes", ONE),
        ("hermes", '<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>'),
        ("xml", "Write <function=NAME><parameter=KEY>"),
        ("xml", "<tool_call> is a tag, <function=weather> too."),
        ("lfm2", '[weather(city="Oslo")]'),
        ("olmo3", "<function_calls>weather(today) is</function_calls>"),
        ("harmony", "No header, and <|message|> later"),
    ],
)
def test_an_answer_that_resembles_a_call(name, text):
    assert read(markup(name), text) == [("text", text)]


@pytest.mark.parametrize("after", ["[1] says so", "], ok", '{"name": "Bob"}', "\n```py"])
def test_text_after_a_call_is_kept(after):
    assert read(markup("hermes"), f"<tool_call>{ONE}</tool_call>{after}") == [
        *CALL,
        ("text", after),
    ]


def test_under_a_format_a_call_inside_the_answer_is_text():
    for text in (ONE, '["<tool_call>{"name": "weather"}"]'):
        assert read(markup("hermes", constrained=True), text) == [("text", text)]


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, QUOTING, QUOTING),
        ({"type": "integer"}, " 12 ", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"$ref": "#/$defs/n"}, "12", 12),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"type": "object"}, "{'a': False}", {"a": False}),
        ({"type": "array"}, '(1, None, "\\ud83e\\udd9c")', [1, None, "🦜"]),
        ({}, "[1]", [1]),
        ({}, "007", "007"),
    ],
)  # fmt: skip
def test_values_are_typed_by_the_schema(schema, written, value):
    text = f"<function=weather><parameter=city>\n{written}\n</parameter></function>"
    _, (_, arguments) = read(markup("xml", schema), text)
    assert arguments == json.dumps({"city": value}, ensure_ascii=False)


def test_a_value_whose_end_tag_is_missing():
    call = XML.write("weather", OSLO)
    faulty = call.replace("</parameter>\n", "")
    assert read(markup("xml"), f"{faulty}\n{call}") == CALL * 2


def test_a_tagged_string_is_passed_on_before_it_ends():
    parts = ReplyParser(markup("xml")).feed(XML.write("weather", OSLO).partition("lo")[0], False)
    assert parts == [("call", "weather"), ("arguments", '{"city": "Os')]


def test_harmony_as_its_models_write_it():
    text = (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{OSLO}"
    )
    assert read(markup("harmony"), text) == [("reasoning", "Hm."), ("text", "Wait."), *CALL]


@pytest.fixture
def preparer(tmp_path):
    inner = Tokenizer.from_file(str(write_folder(tmp_path) / "tokenizer.json"))
    inner.add_special_tokens(["[THINK]", "[/THINK]"])
    inner.save(str(tmp_path / "tokenizer.json"))
    preparer = Preparer(tmp_path, 320)
    preparer.window = 99
    return preparer


@pytest.mark.parametrize("streamed", [False, True])
def test_reasoning_between_special_tokens(preparer, streamed):
    job = preparer.chat(convert({"messages": [{"role": "user", "content": "Hi"}]}, Chat), Params())
    reply = reply_of(preparer, job, "[THINK]ab[/THINK]c", streamed)
    completion = reply.completion()
    assert (completion.reasoning, completion.text, reply.reasoning_tokens) == ("ab", "c", 4)
    assert reply_of(preparer, job, "abc", streamed).reasoning_tokens == 0


def test_a_special_token_in_stop(preparer):
    job = preparer.completion("Hi", Params(stop=["[ARGS]"]))
    reply = reply_of(preparer, job, "a[TOOL_CALLS]b[ARGS]c")
    assert (reply.completion().text, reply.generation.stop_string) == ("ab", "[ARGS]")


@st.composite
def damaged_replies(draw):
    """Well-formed markup, cut up and mixed. Cyrillic letters stand for the model's own words."""
    name = draw(st.sampled_from(sorted(FORMATS)))
    wanted = markup(name, thinking=draw(st.sampled_from(["never", "maybe", "begun"])))
    calls = writer(name).write_all([("weather", '{"city": "ж", "days": [1, "з"]}')] * 2)
    pieces = re.findall(r"<[^<>]*>|\[[A-Z_]+\]|\w+|.", calls, re.DOTALL)
    extras = st.sampled_from([*wanted.tags, *"\"'\\\n {}[](),", " и й ", calls])
    for _ in range(draw(st.integers(0, 4))):
        at = draw(st.integers(0, len(pieces)))
        pieces[at : at + draw(st.integers(0, 3))] = draw(st.lists(extras, max_size=2))
    return wanted, "".join(pieces)


@settings(max_examples=1000, deadline=None, derandomize=True)
@given(damaged_replies(), st.lists(st.integers(0, 400), max_size=8).map(sorted))
def test_any_cut_gives_the_same_and_no_word_is_lost(reply, cuts):
    wanted, text = reply
    parts = read(wanted, text)
    assert (
        parse(wanted, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]) == parts
    )
    assert re.findall("[ж-й]", "".join(part for _, part in parts)) == re.findall("[ж-й]", text)
    kinds = [kind for kind, _ in parts]
    after_calls = [index + 1 for index, kind in enumerate(kinds) if kind == "call"]
    assert after_calls == [index for index, kind in enumerate(kinds) if kind == "arguments"]
    if set(kinds) == {"text"} and wanted.thinking == "never" and not wanted.channels:
        assert parts == [("text", text)]


TEXTS = st.text("a1 \n\\\"'<>{}[](),:=é🦜", max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=5,
)


@settings(max_examples=500, deadline=None, derandomize=True)
@given(st.sampled_from(sorted(FORMATS)), TEXTS, VALUES)
def test_any_arguments_are_read_back(name, city, other):
    arguments = {"city": city, "other": [other]}
    parts = read(markup(name), writer(name).write_all([("weather", json.dumps(arguments))] * 2))
    assert [text if kind == "call" else json.loads(text) for kind, text in parts] == [
        "weather",
        arguments,
    ] * 2
