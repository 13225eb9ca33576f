import re

import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer

from tests.engine import Engine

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
