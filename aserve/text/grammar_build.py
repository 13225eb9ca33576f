"""Write a request's grammar, and try it as the ranks will use it.

Any step of this can take minutes or gigabytes on a short input, so it runs under a budget: see
`grammar_worker.py`.
"""

import random
import re
from typing import TYPE_CHECKING

from aserve.core.errors import RequestError
from aserve.core.matchers import new_matcher
from aserve.text.call_rules import Inexpressible, call_rules
from aserve.text.dialects import JSON_LIST
from aserve.text.grammar import (
    MAX_GRAMMAR_CHARACTERS,
    ChoiceFormat,
    Grammar,
    GrammarFormat,
    GrammarSpec,
    GrammarTooLarge,
    ObjectFormat,
    RegexFormat,
    ResponseFormat,
    SchemaFormat,
)
from aserve.text.lark import LarkWriter, quoted, regex
from aserve.text.markup import Markup
from aserve.text.schema_checks import (
    ANY_OBJECT,
    parameters_of,
    patterns_in,
    reason_in,
    relaxed,
    schema_fault,
    shape_fault,
)
from aserve.text.schemas import Schema

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_TRIAL_TOKENS = 12
_REPETITION = re.compile(r'(?:\{|"min(?:Items|Length)":)\s*(?:[2-9]|\d\d)|%lark')
_NO_FORCING = '%llguidance {"no_forcing": true}\n'


def build_grammar(spec: GrammarSpec, vocabulary: "LLTokenizer") -> Grammar:
    schemas, relaxed_names = _enforceable_schemas(spec)
    as_json = False
    try:
        text = _tried(spec, schemas, vocabulary, as_json)
    except (Inexpressible, RequestError):
        as_json = bool(spec.markup.dialect and spec.markup.dialect.arguments)
        if not as_json:
            raise
        text = _tried(spec, schemas, vocabulary, as_json)
    for schema in schemas.values():
        _try_patterns(schema, vocabulary, "tools")
    if isinstance(spec.format, SchemaFormat):
        _try_patterns(spec.format.json_schema.definition, vocabulary, "response_format")
    return Grammar(text, as_json, relaxed_names)


def _enforceable_schemas(spec: GrammarSpec) -> tuple[dict[str, Schema], tuple[str, ...]]:
    schemas, changed = {}, []
    for name, given in spec.markup.functions.items():
        schemas[name] = schema = parameters_of(given)
        if spec.loose and name not in spec.strict:
            schemas[name] = ANY_OBJECT
            changed.append(name)
        elif fault := schema_fault(schema):
            if name in spec.strict:
                raise RequestError(
                    f"Invalid parameters of the strict tool {name}: {fault}", "tools"
                )
            schemas[name] = relaxed(schema)
            changed.append(name)
    return schemas, tuple(changed)


def _tried(
    spec: GrammarSpec, schemas: dict[str, Schema], vocabulary: "LLTokenizer", as_json: bool
) -> str:
    markup, channels = spec.markup, spec.markup.channels
    lark = LarkWriter({t: id for t, id in spec.tokens.items() if vocabulary.is_special_token(id)})
    answers = []
    if markup.dialect:
        dialect = JSON_LIST if as_json else markup.dialect
        dialect = channels.with_headers(dialect) if channels else dialect
        parallel = markup.parallel and not (channels and channels.single_call)
        calls = call_rules(lark, dialect, schemas, spec.strict, parallel)
        if channels and markup.continued:
            calls = f"{lark.literal(channels.end + channels.start)} {calls}"
        if dialect.lead and markup.thinking == "never":  # else the reasoning's rule allows it
            calls = f"{quoted(dialect.lead)}? {calls}"
        answers.append(calls)
    if not markup.forced:
        answer = _format_rule(lark, spec.format)
        if channels:
            header = "" if markup.continued else channels.text_header
            answer = f"{lark.literal(header)} {answer} {lark.literal(channels.last_end)}"
        answers.append(answer)
    answer = lark.either(answers)
    # Reasoning is free text, in which a trial would never get as far as the answer.
    _check_size(trial := lark.text(answer), spec.param)
    options = _NO_FORCING if _may_fix_long_text(trial) else ""
    if fault := _trial_fault(options + trial, vocabulary):
        if isinstance(spec.format, SchemaFormat) and not markup.forced:
            fault = schema_fault(spec.format.json_schema.definition) or fault
        raise RequestError(f"Invalid {spec.param}: {fault}", spec.param)
    return options + lark.text(f"{_reasoning_rule(lark, markup)} {answer}")


def _may_fix_long_text(grammar: str) -> bool:
    """Where a grammar leaves no choice, llguidance reads on to the next one before each mask, so as
    to allow only the usual tokens. That helps a model, but takes for ever on `(a{9999}){9999}`.
    """
    return (
        len(grammar) > 1 << 15 or grammar.count('"$ref"') > 16 or bool(_REPETITION.search(grammar))
    )


def _try_patterns(schema: Schema, vocabulary: "LLTokenizer", param: str) -> None:
    """A trial of the whole grammar seldom gets as far as a property's pattern."""
    for pattern in patterns_in(schema):
        lark = LarkWriter({})
        grammar = _NO_FORCING + lark.text(lark.json({"type": "string", "pattern": pattern}))
        if fault := _trial_fault(grammar, vocabulary):
            raise GrammarTooLarge(f"Invalid `pattern` {pattern[:80]!r} in {param}: {fault}", param)


def _format_rule(lark: LarkWriter, wanted: ResponseFormat) -> str:
    match wanted:
        case SchemaFormat():
            if fault := shape_fault(wanted.json_schema.definition):
                raise RequestError(fault, "response_format")
            return lark.json(wanted.json_schema.definition)
        case RegexFormat():
            return lark.rule(regex(wanted.regex))
        case ChoiceFormat():
            return lark.terminal(" | ".join(map(quoted, wanted.choices)))
        case GrammarFormat():
            return lark.rule(f"%lark {{\n{_as_lark(wanted.grammar)}\n}}")
    assert isinstance(wanted, ObjectFormat)
    return lark.json(ANY_OBJECT)


def _as_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    _check_size(grammar, "response_format")
    try:
        return any_to_lark(grammar)
    except Exception as error:  # the converter raises nothing more specific
        raise RequestError(f"Invalid grammar: {error!s:.300}", "response_format") from None


def _reasoning_rule(lark: LarkWriter, markup: Markup) -> str:
    if markup.thinking == "never":
        return ""
    if channels := markup.channels:
        thought = lark.text_before(channels.end + channels.start, channels.ends)
        return f"({lark.literal(channels.reasoning_header)} {thought})?"
    opening, closing = markup.think_tags
    thought = f"{lark.text_before(closing, [closing])} /\\n{{1,2}}/?"
    return thought if markup.thinking == "begun" else f"({lark.literal(opening)} {thought})?"


def _check_size(grammar: str, param: str) -> None:
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise GrammarTooLarge(
            f"{param} makes a grammar of {len(grammar)} characters, and the limit is "
            f"{MAX_GRAMMAR_CHARACTERS}.",
            param,
        )


def _trial_fault(grammar: str, vocabulary: "LLTokenizer") -> str | None:
    """Compile it, and sample a few tokens: llguidance does much of its work at the first masks."""
    matcher, chance = new_matcher(vocabulary, grammar), random.Random(0)
    if matcher.is_error():
        return reason_in(matcher.get_error())
    for _ in range(_TRIAL_TOKENS):
        allowed = matcher.compute_logit_bias()  # a byte for each token
        if matcher.is_stopped():
            break
        start = chance.randrange(len(allowed))
        rotated = allowed[start:] + allowed[:start]
        matcher.consume_token((start + len(rotated) - len(rotated.lstrip(b"\0"))) % len(allowed))
    if matcher.is_error():
        return f"No reply can follow it, or it is too complex. ({reason_in(matcher.get_error())})"
    return None
