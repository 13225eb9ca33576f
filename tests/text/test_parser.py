import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aserve.text.dialects import DIALECTS
from aserve.text.markup import Markup
from aserve.text.parser import ReplyParser
from tests.text.folders import deepseek

BY_NAME = {dialect.name: dialect for dialect in DIALECTS}
OSLO, ODD = '{"city": "Oslo"}', r'{"city": "a \"}\" </tool_call> \\", "days": [1, {"x": null}]}'
ONE, TWO = (f'{{"name": "weather", "arguments": {arguments}}}' for arguments in (OSLO, ODD))
CALLS = [("call", "weather"), ("arguments", OSLO), ("call", "weather"), ("arguments", ODD)]
WRITTEN = [
    ("hermes", f"<tool_call>\n{ONE}\n</tool_call>\n<tool_call>\n{TWO}\n</tool_call>\n"),
    ("granite", f"<|tool_call|>[{ONE}, {TWO}]"),
    ("granite", f"<tool_call>[{ONE},{TWO}]"),
    ("llama3", f"<|python_tag|>{ONE}; {TWO}".replace("arguments", "parameters")),
    ("mistral", f"[TOOL_CALLS] [{ONE}, {TWO}]"),
    ("mistral", f"[TOOL_CALLS]weather[ARGS]{OSLO}[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{ODD}"),
    *(
        (
            "deepseek",
            deepseek(
                f"<|tool calls begin|><|tool call begin|>{call % OSLO}<|tool call end|>\n"
                f"<|tool call begin|>{call % ODD}<|tool call end|><|tool calls end|>"
            ),
        )
        for call in ("function<|tool sep|>weather\n```json\n%s\n```", "weather<|tool sep|>%s")
    ),
]


def markup(dialect, **fields):
    return Markup(dialect=BY_NAME.get(dialect), functions={"weather": {}}, **fields)


def parse(markup, pieces):
    parser, parts = ReplyParser(markup), []
    for index, piece in enumerate(pieces):
        for kind, text in parser.feed(piece, index == len(pieces) - 1):
            if kind != "call" and parts and parts[-1][0] == kind:
                text = parts.pop()[1] + text
            parts.append((kind, text))
    return parts


@pytest.mark.parametrize(("dialect", "text"), WRITTEN)
@pytest.mark.parametrize("cut", [list, lambda text: [text]])
def test_each_dialect_after_reasoning_and_text(dialect, text, cut):
    parts = parse(
        markup(dialect, thinking="maybe"), cut(f"<think>\nHm.\n</think>\n\nWait.\n{text}")
    )
    assert parts == [("reasoning", "Hm."), ("text", "Wait."), *CALLS]


@pytest.mark.parametrize("dialect", BY_NAME)
def test_a_dialect_reads_what_it_writes(dialect):
    assert parse(markup(dialect), list(BY_NAME[dialect].write("weather", OSLO))) == CALLS[:2]


@pytest.mark.parametrize(
    ("dialect", "text"),
    [
        ("llama3", '{"name": "Bob", "parameters": {"age": 3}}'),
        ("llama3", " [1, 2, 3] are numbers "),
        ("hermes", "Write <tool_call> and then an object."),
        ("hermes", '<tool_call>{"city": 1}'),
        ("hermes", "It ends in <tool_ca"),
        ("mistral", "[TOOL_CALLS] is a tag, and {} an object."),
        (None, f"<tool_call>{ONE}</tool_call> <think>no</think>"),
    ],
)
def test_what_is_no_call_stays_text(dialect, text):
    [(kind, read)] = parse(markup(dialect, thinking="maybe"), list(text))
    assert (kind, read.replace(" ", "")) == ("text", text.replace(" ", ""))


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        (f'{{"arguments": {OSLO}, "name": "weather"}}', OSLO),
        (f'{{"type": "function", "id": 7, "name": "weather", "arguments": {OSLO}}}', OSLO),
        (r'{"name": "weather", "arguments": "{\"city\": \"Oslo\"}"}', OSLO),
        ('{"name": "weather"}', "{}"),
        ('{"name": "weather", "arguments": {"ci', '{"ci'),
    ],
)
def test_calls_as_models_really_write_them(written, arguments):
    parts = parse(markup("hermes"), list(f"<tool_call>{written}"))
    assert parts == [("call", "weather"), ("arguments", arguments)]


def test_arguments_are_passed_on_before_their_call_ends():
    parts = ReplyParser(markup("hermes")).feed(f"<tool_call>{ONE[:-6]}", False)
    assert parts == [("call", "weather"), ("arguments", '{"city": "O')]


def test_a_tag_that_the_prompt_opened():
    parts = parse(markup(None, thinking="begun"), list("Hm.</think>Yes."))
    assert parts == [("reasoning", "Hm."), ("text", "Yes.")]


def test_forced_and_single_calls():
    assert parse(markup("hermes", forced=True), list(f"[{ONE}, {TWO}]")) == CALLS
    assert parse(markup("hermes", forced=True), list('[{"na')) == []
    assert parse(markup("hermes", parallel=False), list(WRITTEN[0][1])) == CALLS[:2]


FRAGMENTS = [
    *{tag for dialect in DIALECTS for tag in dialect.markup}, *(text for _, text in WRITTEN),
    *'{}[]",:;\\ \n<é', "<think>", "</think>", '"name"', '"weather"', '"arguments"', "weather",
    '{"name": "weather", "arguments": ', '"\\ud800"', "null", "x" * 250, ONE, OSLO,
]  # fmt: skip


@settings(max_examples=1500, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from(sorted(FRAGMENTS)), max_size=12).map("".join),
    st.builds(
        markup,
        st.sampled_from([None, *BY_NAME]),
        thinking=st.sampled_from(["never", "maybe", "begun"]),
        forced=st.booleans(),
        parallel=st.booleans(),
    ),
    st.lists(st.integers(0, 300), max_size=12).map(sorted),
)
def test_cuts_do_not_matter(text, markup, cuts):
    whole = parse(markup, [text])
    assert (
        parse(markup, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]) == whole
    )
    assert parse(markup, [*text, ""]) == whole
    kinds = [kind for kind, _ in whole]
    after_calls = [index + 1 for index, kind in enumerate(kinds) if kind == "call"]
    assert after_calls == [index for index, kind in enumerate(kinds) if kind == "arguments"]
