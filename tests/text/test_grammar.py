import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from aserve.core.convert import convert
from aserve.core.errors import RequestError
from aserve.llm.params import Params, params_from_keywords
from aserve.llm.prepare import Preparer
from aserve.text.chat import Chat
from tests.text.folders import TEMPLATES, TOOLS, WEATHER, write_folder

OSLO = '{"city": "Oslo"}'
CALL = f'{{"name": "weather", "arguments": {OSLO}}}'

TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"


def schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.fixture(scope="module")
def accepts(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("grammar"), TEMPLATES["hermes"])
    preparer = Preparer(folder, 320)
    preparer.window = 1024
    vocabulary = LLTokenizer(str(folder / "tokenizer.json"), eos_token=2)

    def accepts(fields, text):
        fields = {"messages": [{"role": "user", "content": "Hi"}], **fields}
        job = preparer.chat(convert(fields, Chat), convert(fields, Params))
        matcher = LLMatcher(vocabulary, job.sampling.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        ids = preparer.tokenizer.encode(text, add_special_tokens=False, limit=1024)
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    return accepts


CITY = schema(WEATHER["parameters"])
REQUIRED = {"tools": TOOLS, "tool_choice": "required"}
REFERRING = {"properties": {"city": {"$ref": "#/$defs/a"}}, "$defs": {"a": {"enum": ["Oslo"]}}}


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"response_format": {"type": "json_object"}}, OSLO, "[1]"),
        (CITY, OSLO, '{"city":          "Oslo"}'),
        (CITY, f"<think>\nHm {{.</think>\n\n{OSLO}", "<think>Hm.</think>Oslo"),
        (
            CITY | {"chat_template_kwargs": {"enable_thinking": False}},
            OSLO,
            f"<think></think>{OSLO}",
        ),
        ({"response_format": {"type": "regex", "regex": r"^\d+/\d+\n?é$"}}, "1/2é", "1/é"),
        ({"response_format": {"type": "choice", "choices": ['"a"\n', "🦜", ""]}}, "🦜", "a"),
        ({"response_format": {"type": "grammar", "grammar": 'root ::= "a"+ "b"'}}, "aab", "b"),
        ({"response_format": {"type": "grammar", "grammar": 'start: "a"+ "b"'}}, "aab", "b"),
        (REQUIRED, f"{TAGGED}\n{TAGGED}", ""),
        (REQUIRED, TAGGED, TAGGED.replace('"Oslo"', '"Oslo", "x": 1')),
        (REQUIRED | {"parallel_tool_calls": False}, TAGGED, f"{TAGGED}\n{TAGGED}"),
        (CITY | {"tools": TOOLS}, TAGGED, "Oslo"),
        (CITY | {"tools": TOOLS}, OSLO, OSLO + TAGGED),
        (CITY | {"tools": TOOLS, "tool_choice": "none"}, OSLO, TAGGED),
        (
            {
                "tools": [
                    {"function": {"name": "weather", "parameters": REFERRING}},
                    *[{"function": {"name": "f"}}],
                ],
                "tool_choice": {"type": "function", "function": {"name": "weather"}},
            },
            TAGGED,
            '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>',
        ),
    ],
)
def test_what_a_grammar_allows(accepts, fields, good, bad):
    assert accepts(fields, good)
    assert not accepts(fields, bad)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (schema({"type": "nonsense"}), "nonsense"),
        (schema({"$ref": "#/nowhere"}), "nowhere"),
        (schema({"enum": ["x" * 300_000]}), "limit is 262144"),
        ({"response_format": {"type": "regex", "regex": "(a"}}, "Invalid response_format"),
        (schema({"properties": {str(n): True for n in range(2001)}}), "limit of 2000"),
        (
            schema(
                {
                    "$ref": "#/$defs/0",
                    "$defs": {str(n): {"items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(1900)},
                }
            ),
            "limit is 1000",
        ),
        ({"tool_choice": "required"}, "tools lacks"),
    ],
)
def test_a_bad_format_is_refused(accepts, fields, message):
    with pytest.raises(RequestError, match=message):
        accepts(fields, "")


class Mayor(pydantic.BaseModel):
    age: int


class Town(pydantic.BaseModel):
    mayor: Mayor
    votes: dict[str, int]


class OpenMayor(Mayor, extra="allow"):
    pass


@pytest.mark.parametrize(
    ("wanted", "text", "fits"),
    [
        (Mayor, '{"age": 1}', True),
        (Mayor, '{"age": 1, "other": 2}', False),
        (OpenMayor, '{"age": 1, "other": 2}', True),
        (Town, '{"mayor": {"age": 1}, "votes": {"other": 2}}', True),
        (Town, '{"mayor": {"age": 1, "other": 2}, "votes": {}}', False),
    ],
)
def test_a_pydantic_class_gets_only_the_keys_that_it_keeps(accepts, wanted, text, fits):
    converted = params_from_keywords({"response_format": wanted}).response_format
    assert accepts(schema(converted.json_schema.definition), text) == fits
