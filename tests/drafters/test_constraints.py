"""Requests with penalties and masks get drafts, and their replies stay as they are."""

import shutil

import pytest
import torch
from llguidance import LLMatcher
from safetensors.torch import load_file, save_file

from aserve.runner.masks import TokenMasks
from aserve.sched.draft_budget import DraftBudget
from tests.engine import Engine
from tests.models.test_transformers import DEVICES

pytestmark = pytest.mark.usefixtures("patient_masks")

A, B, C, STOP = 67, 68, 69, 2
# So few tokens are left that n-grams match, and that even a bad drafter is sometimes right.
BIAS = {A: 20.0, B: 20.0, C: 19.0} | dict.fromkeys(range(70, 78), 16.5)
FEW = dict(logit_bias=BIAS, max_tokens=40, top_logprobs=2)
PROMPT = [A, B, A, A, B, B, A, B, A, B, C, A, A, A, B, B, B, C, C, A, B] * 5
KINDS = {
    "presence": dict(presence_penalty=4.0),
    "frequency": dict(frequency_penalty=0.5),
    "repetition": dict(repetition_penalty=1.3),
    "grammar": dict(grammar=LLMatcher.grammar_from_regex("([ab]{5}c){6}"), stop_token_ids=(STOP,)),
    "allowed": dict(allowed_token_ids=(A, C)),
    "bad words": dict(bad_words=((A, A, A), (B, B), (C, C))),
}


def requests_of(kind):
    """A greedy one and a seeded one, with the constraint or with none."""
    ways = dict(temperature=0.0), dict(temperature=1.0, seed=7)
    return [(PROMPT, FEW | KINDS.get(kind, {}) | way | dict(cache_salt=kind)) for way in ways]


def options_for(device):
    """The cache holds three prompts, but only two with their replies."""
    room = {"cpu": 400, "cuda": 640}[device]
    return dict(device=device, tokenizer_size=259, kv_cache_tokens=room, max_num_seqs=8)


@pytest.fixture(scope="module")
def plain_replies():
    return {}


@pytest.fixture
def wanted(checkpoint, plain_replies, device):
    if device not in plain_replies:
        with Engine(checkpoint(), **options_for(device)) as engine:
            plain_replies[device] = {kind: engine.run(requests_of(kind)) for kind in [None, *KINDS]}
    return plain_replies[device]


@pytest.fixture
def blurred(checkpoint, tmp_path, monkeypatch):
    """Makes the options for a drafter that is the model itself, with noise in its weights."""
    monkeypatch.setattr(DraftBudget, "choose", lambda budget, requests, most: most)

    def write(noise):
        path = shutil.copytree(checkpoint(), tmp_path / "drafter") / "model.safetensors"
        weights, rng = load_file(path), torch.Generator().manual_seed(0)
        for each in weights.values():
            each += noise * each.std() * torch.randn(each.shape, generator=rng)
        save_file(weights, path)
        return dict(draft_model=str(path.parent), num_speculative_tokens=3)

    return write


def run(engine, requests, wanted):
    """Checks the replies, and returns how many drafts were accepted, and how many rejected."""
    before = engine.scheduler.counters()
    for got, reply in zip(engine.run(requests), wanted, strict=True):
        assert got.tokens == reply.tokens and got.failure is None
        assert got.logprobs == pytest.approx(reply.logprobs, abs=1e-3)
        for line, wanted_line in zip(got.alternatives, reply.alternatives, strict=True):
            assert dict(line) == pytest.approx(dict(wanted_line), abs=1e-3)
    after = engine.scheduler.counters()
    accepted = after.accepted_tokens - before.accepted_tokens
    return accepted, after.drafted_tokens - before.drafted_tokens - accepted


def drafts_after_a_preemption(plans):
    resumed, drafts = set(), 0
    for plan in plans:
        resumed |= {each.row for each in plan.admissions if len(each.tokens) > len(PROMPT)}
        pieces = zip(plan.rows, plan.counts, strict=True) if plan.drafts else ()
        drafts += sum(count - 1 for row, count in pieces if row in resumed)
    return drafts


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("proposer", ["n-grams", "mostly right", "mostly wrong"])
def test_each_constraint_takes_drafts(checkpoint, blurred, wanted, proposer, device):
    noise = {"mostly right": 0.1, "mostly wrong": 3.0}.get(proposer)
    options = blurred(noise) if noise else dict(speculative="ngram")
    with Engine(checkpoint(), **options, **options_for(device)) as engine:
        counts = {kind: run(engine, requests_of(kind), wanted[kind]) for kind in KINDS}
        for mixed in (None, "grammar", "presence"), ("frequency", None, "bad words"):
            engine.plans.clear()
            requests = [requests_of(kind)[1] for kind in mixed]
            counts[mixed] = run(engine, requests, [wanted[kind][1] for kind in mixed])
            assert drafts_after_a_preemption(engine.plans)
    assert all(accepted and rejected for accepted, rejected in counts.values()), counts
    accepted, rejected = map(sum, zip(*counts.values(), strict=True))
    assert not noise or (accepted > rejected) == (proposer == "mostly right")
    for kind in KINDS:
        assert [each.tokens for each in wanted[kind]] != [each.tokens for each in wanted[None]]


@pytest.mark.parametrize("device", DEVICES)
def test_late_masks_of_other_drafts_are_not_used(checkpoint, blurred, wanted, monkeypatch, device):
    """Every other step's masks are late, and were asked for with drafts that then change."""
    collect = TokenMasks._collect

    def late_and_for_other_drafts(masks, due, ids, step, words):
        if step.number % 2:
            return collect(masks, due, ids, step, words)
        unseen = {piece: each for piece, each in due.items() if each.sampled_in}
        other = [{A: B, B: A}.get(id, id) if at % 4 == 2 else id for at, id in enumerate(ids)]
        collect(masks, unseen, other, step, words.copy())
        for each in unseen.values():
            each.sampled_in = None
        return step.deferred.update(piece.start for piece in due)

    monkeypatch.setattr(TokenMasks, "_collect", late_and_for_other_drafts)
    with Engine(checkpoint(), **blurred(0), **options_for(device)) as engine:
        assert all(run(engine, requests_of("bad words"), wanted["bad words"]))
        assert all(run(engine, requests_of("grammar"), wanted["grammar"]))
        # A drafter counts its own drafts, so with the model's weights it is never wrong. That takes
        # a page to look ahead in, for which two requests would leave no room.
        accepted, rejected = run(engine, requests_of("frequency")[1:], wanted["frequency"][1:])
    assert accepted and not rejected
