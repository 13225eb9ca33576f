import math
import random
import re
import signal

import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from aserve.core.matchers import load_vocabulary, new_matcher
from aserve.core.sampling import Sampling
from aserve.runner.mask_worker import ReplyConstraint
from tests.engine import Engine
from tests.workers.harness import real_load, serving

PATTERN = "[a-f]{20}-[0-9]{1,4}"
STOP = 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_masks_hold_in_a_mixed_batch_and_through_preemption(checkpoint, device):
    page = {"cpu": 16, "cuda": 128}[device]
    free = dict(temperature=1.0, max_tokens=30)
    held = free | dict(grammar=LLMatcher.grammar_from_regex(PATTERN), stop_token_ids=(STOP,))
    requests = [([9 + n] * (page - 4), (held if n else free) | dict(seed=n)) for n in range(4)]
    options = dict(tokenizer_size=259, device=device, max_num_seqs=4)
    with Engine(checkpoint(), kv_cache_tokens=5 * page, **options) as engine:
        replies = engine.run(requests)
        assert engine.scheduler.counters().preemptions
        alone = [engine.run([request])[0] for request in requests]
    tokenizer = Tokenizer.from_file(str(checkpoint() / "tokenizer.json"))
    for reply in replies[1:]:
        assert reply.tokens[-1] == STOP
        assert re.fullmatch(PATTERN, tokenizer.decode(reply.tokens[:-1]))
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in alone]


def test_a_grammar_that_cannot_be_followed_fails_its_own_request_only(checkpoint):
    short = dict(grammar=LLMatcher.grammar_from_regex("ab"), stop_token_ids=(STOP,))
    requests = [dict(grammar="nonsense"), short | dict(min_tokens=5), short]
    with Engine(checkpoint(), tokenizer_size=259) as engine:
        broken, stuck, sound = engine.run([([5, 6], sampling) for sampling in requests])
    assert "grammar" in broken.failure and "rule out" in stuck.failure
    assert len(sound.tokens) == 3 and sound.failure is None


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_allowed_tokens_and_bad_words(checkpoint, device):
    few = dict(allowed_token_ids=(40, 41, 42), temperature=50.0, max_tokens=120)
    requests = [few, few | dict(bad_words=((42,), (40, 40), (41, 40, 41)))]
    with Engine(checkpoint(), device=device, kv_cache_tokens=1024, max_num_seqs=2) as engine:
        replies = engine.run([([5, 6], sampling) for sampling in requests])
    free, held = ("".join("abc"[token - 40] for token in reply.tokens) for reply in replies)
    assert len(free) == 120 and all(word in free for word in ("c", "aa", "bab"))
    # Only "ba" leaves no token that is allowed, and that fails the request.
    assert re.fullmatch("a?b+a", held) and "rule out" in replies[1].failure


@pytest.mark.parametrize(
    "grammar",
    [
        'start: ("a" W "," | "b" W ";")+\nW: /[x-z]+/',  # a rollback leaves a wrong mask for this
        'start: a "x" a\na[stop="c"]: /[a-c]*/',  # and is refused for this
        LLMatcher.grammar_from_json_schema({"type": "array", "items": {"type": "boolean"}}),
    ],
    ids=["alternatives", "stop", "json"],
)
def test_masks_after_drafts_are_those_of_a_reply_that_has_them(checkpoint, grammar):
    rng, sampling = (
        random.Random(0),
        Sampling(max_tokens=99, grammar=grammar, stop_token_ids=(STOP,)),
    )
    compiled = new_matcher(load_vocabulary(checkpoint(), 259), grammar)

    def follow(tokens):
        constraint = ReplyConstraint(sampling, 259)
        return constraint, constraint.advance(tokens, lambda _: compiled.deep_copy())

    def continued(tokens, count):
        """With a stop token or an unknown one, where no other may follow."""
        for _ in range(count):
            choices = [token for token in follow(tokens)[1].nonzero()[0].tolist() if token != STOP]
            if not choices:
                return [*tokens, rng.choice([STOP, 300])]
            tokens = [*tokens, rng.choice(choices)]
        return tokens

    for _ in range(40):
        (constraint, allowed), reply = follow([]), []
        while len(reply) < 9 and not {STOP, 300} & {*reply}:
            drafts = continued(reply, 3)[len(reply) :]
            masks = [*constraint.look_ahead(allowed, [*drafts, 9], math.inf)]
            assert len(masks) == len([draft for draft in drafts if draft not in (STOP, 300)])
            for count, mask in enumerate(masks, 1):
                assert (mask == follow(reply + drafts[:count])[1]).all()
            assert not [*constraint.look_ahead(allowed, drafts, deadline=0)]
            known, reply = len(reply), continued(reply, rng.randint(1, 3))
            if reply[-1] != 300:
                allowed = constraint.advance(reply[known:], None)
                assert (allowed == follow(reply)[1]).all()


def held_and_free():
    held = dict(grammar=LLMatcher.grammar_from_regex(PATTERN), stop_token_ids=(STOP,))
    free = dict(temperature=1.0, max_tokens=30)
    return [([5, 6], free | held), ([7, 8], free)]


def test_a_late_mask_delays_its_own_request_alone_and_changes_no_token(checkpoint, monkeypatch):
    with Engine(checkpoint(), tokenizer_size=259) as engine:
        wanted = engine.run(held_and_free())
        began, retire = engine.scheduler.counters().steps, engine.scheduler.retire
        worker = engine.runner.executor._masks._worker._process

        def resume_once_the_other_has_finished(result):
            if (output := retire(result)).finished:
                worker.send_signal(signal.SIGCONT)
            return output

        monkeypatch.setattr(engine.scheduler, "retire", resume_once_the_other_has_finished)
        worker.send_signal(signal.SIGSTOP)
        held, free = engine.run(held_and_free())
    assert [held.tokens, free.tokens] == [reply.tokens for reply in wanted]
    assert free.last_step == began + 30 and held.last_step >= free.last_step + len(held.tokens)
    assert worker.poll() is not None


def test_a_dead_mask_worker_fails_only_requests_that_it_had(checkpoint):
    with Engine(checkpoint(), tokenizer_size=259) as engine:
        wanted = engine.run(held_and_free())
        engine.runner.executor._masks._worker._process.kill()
        held, free = engine.run(held_and_free())
        again, _ = engine.run(held_and_free())
    assert "has died" in held.failure and free.tokens == wanted[1].tokens
    assert again.tokens == wanted[0].tokens


async def test_ranks_that_share_a_stage_defer_the_same_samples(pool, checkpoint):
    with Engine(checkpoint(), tokenizer_size=259) as engine:
        wanted = engine.run(held_and_free())
    async with serving(real_load(checkpoint(), tp=2, pp=2), pool) as client:
        ids = [client.submit(prompt, **sampling) for prompt, sampling in held_and_free()]
        await client.until(lambda: len(client.ended) == 2)
    assert [client.tokens[id] for id in ids] == [reply.tokens for reply in wanted]
