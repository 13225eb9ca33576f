import random

import pytest
import torch
from transformers import generation

from aserve.core.capacity import Capacity
from aserve.core.sampling import Sampling
from aserve.core.steps import RowAdmission, StepPlan
from aserve.kernels.drafts.reference import Samples
from aserve.kernels.suite import torch_kernels, triton_kernels
from aserve.runner.tables import Tables
from tests.kernels.cases import DEVICE, ints, normal

PROMPT, REPLY = [3, 5, 5], [7, 7, 9, 3]
POSITION = len(PROMPT + REPLY)
both = pytest.mark.parametrize("kernels", [torch_kernels(), triton_kernels()], ids=lambda k: k.name)


def admitted(settings, vocabulary, rows):
    capacity = Capacity(rows=rows, step_tokens=1, max_model_len=48, pages=3, page_size=16)
    tables = Tables(capacity, vocabulary, torch.device(DEVICE))
    admissions = [
        RowAdmission(row, PROMPT + REPLY, len(PROMPT), Sampling(max_tokens=9, **each))
        for row, each in enumerate(settings)
    ]
    tables.apply(StepPlan(number=0, admissions=admissions))
    return tables


def sample(kernels, logits, settings, vocabulary=None, allowed=None, columns=None):
    """A row for each of `settings`. Returns tokens and logprobs."""
    count = len(settings)
    tables = admitted(settings, vocabulary or logits.shape[-1], count)
    if allowed is not None:
        tables.sampling.allowed[:] = allowed
    picks = ints([[-1] * count] * 2)
    logits = logits.expand(count, -1).contiguous()
    rows, positions = ints(range(count)), ints([POSITION] * count)
    kernels.sample(logits, rows, positions, tables.sampling, picks, columns)
    assert torch.equal(tables.rows.tokens[:count, POSITION], picks[0])
    return picks[0].tolist(), picks[1].view(torch.float32)


def random_settings(rng):
    choices = dict(
        temperature=[0, 1e-4, 0.7, 2.0],
        top_k=[1, 3, 50, 10**6],
        top_p=[1e-9, 0.3, 0.95],
        min_p=[0.02, 1.0],
        presence_penalty=[-2, 1.5],
        frequency_penalty=[-2, 0.5],
        repetition_penalty=[0.2, 1.8],
        logit_bias=[{7: 9.0, 4500: 11.0}],
        min_tokens=[4, 5],
        grammar=[""],
    )
    picked = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.4}
    return picked | dict(seed=rng.getrandbits(64), stop_token_ids=(7, 4500))


def test_triton_picks_what_the_reference_picks():
    rng = random.Random(0)
    settings = [random_settings(rng) for _ in range(60)]
    logits = 2.5 * normal(60, 5000, dtype=torch.bfloat16)
    logits[:, 4990:] = 30  # beyond the tokenizer
    allowed = ints([rng.getrandbits(32) - 2**31 for _ in range(156)])
    tokens, logprobs = sample(triton_kernels(), logits, settings, 4990, allowed)
    wanted, _ = sample(torch_kernels(), logits, settings, 4990, allowed)
    assert tokens == wanted and max(tokens) < 4990 and len(set(tokens)) > 30
    assert torch.allclose(logprobs, logits.float().log_softmax(-1)[range(60), tokens], atol=1e-4)


def verify(kernels, tables, logits, masks, drafts):
    """A step with a piece for each row. `logits` and `masks` are by row and position."""
    lines, ids = [], []
    for row, own in enumerate(drafts):
        length = int(tables.rows.lengths[row])
        tables.rows.tokens[row, length + 1 :][: len(own)] = ints(own)
        for offset, token in enumerate([0, *own]):
            lines.append((len(ids), row, length + offset + 1, -1 if offset else len(own)))
            ids.append(token)
    samples, picks = Samples(*map(ints, zip(*lines, strict=True))), ints([[0] * len(ids)] * 3)
    places = samples.rows, samples.positions
    tables.sampling.allowed[: len(ids)] = masks[places]
    kernels.sample(logits[places], *places, tables.sampling, picks, None)
    kernels.accept_drafts(samples, ints(ids), picks, tables.rows, tables.sampling)


def check_drafts_change_no_sample(kernels, seed):
    """Few tokens are likely, so that penalties decide among them."""
    rng, rows, size = random.Random(seed), 5, 70
    penalties = dict(presence_penalty=1.5, frequency_penalty=0.5, repetition_penalty=1.8)
    settings = [random_settings(rng) | dict([each]) for each in penalties.items()]
    settings += [random_settings(rng) | dict(grammar="") for _ in range(rows - len(settings))]
    logits = normal(rows, 48, size) + 3 * (torch.arange(size, device=DEVICE) % 8 == 7)
    masks = ints([rng.getrandbits(31) for _ in range(rows * 48 * 3)]).view(rows, 48, 3)
    plain, drafted = (admitted(settings, size, 6 * rows) for _ in range(2))
    plain.rows.lengths[:rows] = drafted.rows.lengths[:rows] = POSITION - 1
    histories = {}  # by length
    for length in range(POSITION, POSITION + 18):
        verify(torch_kernels(), plain, logits, masks, [[]] * rows)
        histories[length] = plain.sampling.history.clone()
    texts, accepted, rejected = plain.rows.tokens.tolist(), 0, 0
    for _ in range(3):
        before = drafted.rows.lengths[:rows].tolist()
        right = [texts[row][at + 1 :][: rng.randrange(6)] for row, at in enumerate(before)]
        drafts = [[t if rng.random() < 0.75 else rng.choice([7, 99]) for t in own] for own in right]
        verify(kernels, drafted, logits, masks, drafts)
        for row, length in enumerate(drafted.rows.lengths[:rows].tolist()):
            count = length - before[row] - 1
            assert drafts[row][:count] == right[row][:count]
            assert count == len(drafts[row]) or drafts[row][count] != right[row][count]
            assert drafted.rows.tokens[row, : length + 1].tolist() == texts[row][: length + 1]
            assert torch.equal(drafted.sampling.history[row], histories[length][row])
            accepted, rejected = accepted + count, rejected + len(drafts[row]) - count
    assert accepted > 5 and rejected > 2


@both
@pytest.mark.parametrize("seed", range(2 if DEVICE == "cuda" else 1))  # the interpreter is slow
def test_a_step_with_drafts_samples_and_counts_as_plain_steps_do(kernels, seed):
    check_drafts_change_no_sample(kernels, seed)


@both
def test_logits_of_some_tokens_are_sampled_as_if_the_others_were_impossible(kernels):
    rng = random.Random(1)
    settings, ids = [random_settings(rng) for _ in range(12)], rng.sample(range(5000), 300)
    logits, whole = normal(12, 300), normal(12, 5000).fill_(-torch.inf)
    columns, allowed = ints([-1] * 5000), ints([-1] * 157)
    whole[:, ids], columns[ids] = logits, ints(range(300))
    tokens, logprobs = sample(kernels, logits, settings, 5000, allowed, columns)
    wanted, wanted_logprobs = sample(torch_kernels(), whole, settings, 5000, allowed)
    assert tokens == wanted and len(set(tokens)) > 6
    assert torch.allclose(logprobs, wanted_logprobs, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        (dict(), []),
        (dict(temperature=0.6, top_k=4), [("Temperature", 0.6), ("TopK", 4)]),
        (dict(top_k=6, top_p=0.8), [("TopK", 6), ("TopP", 0.8)]),
        (dict(temperature=2.0, min_p=0.4), [("Temperature", 2.0), ("MinP", 0.4)]),
    ],
)
def test_draws_follow_the_distribution_of_transformers(settings, processors):
    logits = torch.linspace(-2, 2, 12, device=DEVICE)[None]
    scores = logits.clone()
    for name, value in processors:
        scores = getattr(generation, f"{name}LogitsWarper")(value)(None, scores)
    draws = 3000
    tokens, _ = sample(torch_kernels(), logits, [settings | {"seed": n} for n in range(draws)])
    expected = scores.softmax(-1)[0].cpu() * draws
    counts = torch.tensor(tokens).bincount(minlength=12)
    assert ((counts - expected).abs() <= 4 * expected.sqrt()).all()


@both
def test_penalties_bias_and_min_tokens(kernels):
    logits = torch.zeros(12, device=DEVICE)
    logits[[7, 5, 9, 1]] = torch.tensor([4.0, 3.0, 2.5, 2.2], device=DEVICE)
    cases = [
        (dict(frequency_penalty=0.4), 7),
        (dict(frequency_penalty=0.6), 5),  # 7 is in the reply twice, 5 only in the prompt
        (dict(presence_penalty=0.9), 7),
        (dict(presence_penalty=1.1), 5),
        (dict(repetition_penalty=2.0), 1),  # this one counts the prompt too
        (dict(logit_bias={2: 4.5}), 2),
        (dict(min_tokens=5, stop_token_ids=(7,)), 5),
        (dict(min_tokens=4, stop_token_ids=(7,)), 7),
        (dict(repetition_penalty=1e-300), 5),
    ]
    tokens, _ = sample(kernels, logits, [each | {"temperature": 0} for each, _ in cases])
    assert tokens == [token for _, token in cases]


@both
def test_a_tiny_temperature_is_greedy_in_half_precision(kernels):
    logits = 20 * normal(300, dtype=torch.float16)
    settings = [dict(temperature=t, top_p=p) for t in (1e-4, 1e-40) for p in (1.0, 0.9)]
    tokens, logprobs = sample(kernels, logits, settings)
    assert tokens == [logits.argmax()] * 4 and logprobs.isfinite().all()


@both
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_without_a_token_is_void_and_stays_in_bounds(kernels):
    logits = normal(4, 100)
    logits[0], logits[1, 4] = torch.nan, torch.inf
    settings = [dict(top_p=0.5), dict(top_k=3), dict(grammar="", top_p=0.5), dict()]
    tokens, logprobs = sample(kernels, logits, settings, allowed=0)
    assert logprobs.isnan().tolist() == [True, True, True, False]
    assert all(0 <= token < 100 for token in tokens)
