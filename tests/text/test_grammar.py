import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from aserve.core.convert import convert
from aserve.core.errors import RequestError
from aserve.core.matchers import load_vocabulary, new_matcher
from aserve.llm.params import Params, params_from_keywords
from aserve.llm.prepare import Preparer
from aserve.text.chat import Chat
from tests.checkpoints import TEMPLATE, write_tokenizer
from tests.text.folders import TEMPLATES, TOOLS, WEATHER, edit, write_folder

OSLO = '{"city": "Oslo"}'
CALL = f'{{"name": "weather", "arguments": {OSLO}}}'

TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"


def schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


@pytest.fixture(scope="module")
def accepts(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("grammar"), TEMPLATES["hermes"])
    preparer = Preparer(folder, 320)
    preparer.window = 400_000
    vocabulary = LLTokenizer(str(folder / "tokenizer.json"), eos_token=2)

    def accepts(fields, text):
        fields = {"messages": [{"role": "user", "content": "Hi"}], **fields}
        job = preparer.chat(convert(fields, Chat), convert(fields, Params))
        matcher = LLMatcher(vocabulary, job.sampling.grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        ids = preparer.tokenizer.encode(text, add_special_tokens=False, limit=1024)
        return matcher.consume_tokens(ids) and matcher.is_accepting()

    yield accepts
    preparer.close()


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
        (schema({"$ref": "#"}), "leads back to itself"),
        (schema({"properties": {"a": {"$ref": "#/properties/a"}}}), "leads back to itself"),
        (schema({"enum": ["x" * 5_000_000]}), "limit of 4 MiB"),
        (schema({"const": "\ud800"}), "Invalid response_format"),
        ({"response_format": {"type": "grammar", "grammar": "root ::= a"}}, "Invalid grammar"),
        ({"response_format": {"type": "grammar", "grammar": "start: start"}}, "No reply can"),
    ],
)
def test_a_bad_format_is_refused(accepts, fields, message):
    with pytest.raises(RequestError, match=message):
        accepts(fields, "")


UNENFORCEABLE = [
    ("propertyNames", {"type": "object", "propertyNames": {"pattern": "^a"}}, '{"a": 1}'),
    ("not", {"anyOf": [{"not": {}}, {"type": "string"}]}, '"a"'),
    ("uniqueItems", {"type": "array", "uniqueItems": True}, "[1]"),
    ("format", {"type": "string", "format": "uuid4"}, '"a"'),
    ("format", {"type": "string", "format": "path"}, '"a"'),
    ("pattern", {"type": "string", "pattern": "^(?!b)"}, '"a"'),
    ("pattern", {"type": "object", "patternProperties": {"(?<=a)": {}}}, '{"a": 1}'),
    ("minimum", {"type": "string", "allOf": [{"type": "integer", "minimum": "1"}]}, '"a"'),
]


@pytest.mark.parametrize(("keyword", "odd", "value"), UNENFORCEABLE)
def test_what_cannot_be_enforced_is_relaxed_unless_it_is_strict(accepts, keyword, odd, value):
    def forcing(strict):
        parameters = {"properties": {"odd": odd}, "required": ["odd"]}
        tool = {"function": {"name": "f", "parameters": parameters, "strict": strict}}
        return REQUIRED | {"tools": [*TOOLS, tool]}

    call = '<tool_call>\n{"name": "f", "arguments": {"odd": %s}}\n</tool_call>'
    assert accepts(forcing(False), call % value) and accepts(forcing(False), TAGGED)
    assert not accepts(forcing(False), call % "true")
    for fields in (forcing(True), schema(odd)):
        with pytest.raises(RequestError, match=keyword):
            accepts(fields, "")


def test_tools_too_large_for_a_grammar_are_still_forced(accepts):
    parameters = {"properties": {"a": {"enum": ["x" * 300_000]}}}
    assert accepts(
        REQUIRED | {"tools": [{"function": WEATHER | {"parameters": parameters}}]}, TAGGED
    )


def test_reasoning_cannot_end_unseen_by_the_grammar(tmp_path):
    """The tags are plain text here, as they are to a model that spells them out."""
    write_tokenizer(write_folder(tmp_path))
    edit(tmp_path / "tokenizer_config.json", chat_template=TEMPLATE + "<think>")
    preparer = Preparer(tmp_path, 320)
    preparer.window = 1024
    fields = CITY | {"messages": [{"role": "user", "content": "Hi"}]}
    grammar = preparer.chat(convert(fields, Chat), convert(fields, Params)).sampling.grammar
    preparer.close()
    vocabulary = load_vocabulary(tmp_path, 320)
    for text, allowed in ((f"a<b</think>\n{OSLO}", True), ("a</think>b", False)):
        assert (
            new_matcher(vocabulary, grammar).consume_tokens(vocabulary.tokenize_str(text))
            == allowed
        )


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
