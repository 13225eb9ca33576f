"""Grammars that take llguidance minutes or gigabytes. The kernel ends their process."""

import psutil
import pytest

from aserve.core.convert import convert
from aserve.core.errors import RequestError
from aserve.core.matchers import load_vocabulary, new_matcher
from aserve.llm.params import Params
from aserve.llm.prepare import Preparer
from tests.text.test_grammar import schema


@pytest.fixture(scope="module")
def preparer(smollm):
    preparer = Preparer(smollm, 49152)
    preparer.window = 99
    yield preparer
    preparer.close()


def grammar_of(preparer, fields):
    return preparer.completion("Hi", convert(fields, Params)).sampling.grammar


def regex(pattern):
    return {"response_format": {"type": "regex", "regex": pattern}}


def workers(folder):
    children = psutil.Process().children()
    live = [child for child in children if child.status() != psutil.STATUS_ZOMBIE]
    return [c for c in live if c.cmdline()[-3:-1] == ["aserve.text.grammar_worker", str(folder)]]


def test_what_overruns_the_budget_is_refused_and_harms_no_other(preparer):
    with pytest.raises(RequestError, match="budget of 2 s of CPU time and 200 MB") as refusal:
        grammar_of(preparer, regex("a?" * 60_000))
    assert refusal.value.param == "response_format"
    assert "b+" in grammar_of(preparer, regex("b+"))


HUGE = "((a{1000}){1000}){1000}"
DOUBLING = "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(30))


@pytest.mark.parametrize(
    "fields",
    [
        regex(HUGE),
        regex(f"[bc]{{20}}{HUGE}"),
        schema({"type": "array", "items": {"const": 1}, "minItems": 10**8}),
        {"response_format": {"type": "grammar", "grammar": f'start: r0\n{DOUBLING}r30: "a"'}},
    ],
)
def test_a_grammar_that_fixes_a_huge_text_can_be_followed(preparer, smollm, fields):
    matcher = new_matcher(load_vocabulary(smollm, 49152), grammar_of(preparer, fields))
    for _ in range(50):
        allowed = matcher.compute_logit_bias()
        assert matcher.consume_token(len(allowed) - len(allowed.lstrip(b"\0")))
    assert not matcher.is_stopped()


def test_a_pattern_that_would_fail_late_in_a_reply_is_refused_first(preparer):
    properties = {"a": {"minLength": 200, "type": "string"}, "b": {"pattern": f"^{'a?' * 700}$"}}
    with pytest.raises(RequestError, match="`pattern`"):
        grammar_of(
            preparer, schema({"type": "object", "properties": properties, "required": ["a"]})
        )


def test_a_grammar_that_would_overflow_a_ranks_stack_is_refused(preparer):
    chain = "".join(f"A{n}: A{n + 1}\n" for n in range(15_000))
    grammar = f'start: A0\n{chain}A15000: "a"'
    with pytest.raises(RequestError):
        grammar_of(preparer, {"response_format": {"type": "grammar", "grammar": grammar}})


@pytest.mark.parametrize(("count", "required"), [(499, False), (2000, True)])
def test_many_properties_can_be_followed_to_the_end(preparer, smollm, count, required):
    properties = {f"p{n}": {"type": "boolean"} for n in range(count)}
    wanted = {"type": "object", "properties": properties, "additionalProperties": False}
    grammar = grammar_of(preparer, schema(wanted | {"required": [*properties] * required}))
    vocabulary = load_vocabulary(smollm, 49152)
    matcher = new_matcher(vocabulary, grammar)
    members = ", ".join(f'"{name}": true' for name in list(properties)[:: 1 if required else 50])
    for index, token in enumerate(vocabulary.tokenize_str(f"{{{members}}}")):
        assert index > 100 or matcher.compute_logit_bias()[token]
        assert matcher.consume_token(token)
    assert matcher.is_accepting()


def test_the_process_is_replaced_is_not_asked_twice_and_ends_on_close(smollm):
    others = workers(smollm)
    preparer = Preparer(smollm, 49152)
    preparer.window = 99

    def own():
        return [worker for worker in workers(smollm) if worker not in others]

    assert not own()
    first = grammar_of(preparer, regex("a+"))
    (worker,) = own()
    worker.kill()
    assert "c+" in grammar_of(preparer, regex("c+"))
    assert len(own()) == 1
    preparer.close()
    assert grammar_of(preparer, regex("a+")) == first and not own()
