"""The kernels that let the device decide how far each request has come."""

import random

import pytest
import torch

from aserve.core.capacity import Capacity
from aserve.kernels.drafts.reference import LONGEST_DRAFT, NGRAM_STATE, RoundLayout, Samples
from aserve.kernels.step_layout.reference import StepLayout
from aserve.kernels.suite import torch_kernels, triton_kernels
from aserve.runner.tables import Tables
from tests.kernels.cases import DEVICE, DTYPES, assert_near, ints, normal

KERNELS = torch_kernels(), triton_kernels()
both = pytest.mark.parametrize("kernels", KERNELS, ids=lambda kernels: kernels.name)
NAN = torch.tensor(torch.nan).view(torch.int32).item()


def whole_tables_of(*texts, windows=(None,)):
    longest = max(map(len, texts)) + 8
    sizes = dict(rows=len(texts), step_tokens=1, max_model_len=longest, pages=99, page_size=4)
    tables = Tables(Capacity(**sizes, windows=windows), 10, torch.device(DEVICE))
    for row, text in enumerate(texts):
        tables.rows.tokens[row, : len(text)] = ints(text)
        tables.rows.lengths[row] = len(text) - 1
    return tables


def tables_of(*texts, **options):
    return whole_tables_of(*texts, **options).rows


@both
def test_a_step_is_laid_out_from_the_lengths_on_the_device(kernels):
    tables = tables_of([10, 11, 12, 13], [20, 21], windows=(None, 4))
    tables.tokens[0, 4] = 14
    tables.pages[:2, :, :2] = ints([[[5, 6], [7, 8]], [[1, 2], [3, 4]]])
    out = StepLayout(ints([0] * 4), ints([0] * 4), ints([[0] * 4] * 2), ints([0] * 2))
    kernels.lay_out_step(
        ints([[1, 0], [0, 0], [0, 1], [2, 0]]), ints([[1, 0], [1, 2]]), tables, out
    )
    assert (out.ids.tolist(), out.positions.tolist()) == ([21, 13, 14, 0], [1, 3, 4, 0])
    assert out.slots.tolist() == [[5, 23, 24, 396], [13, 31, 32, 396]]
    assert out.sample_positions.tolist() == [2, 5]


@both
@pytest.mark.parametrize(
    ("sampled", "logprobs", "accepted", "length"),
    [
        ([7, 8, 9], [0, 0, 0], 2, 6), ([7, 0, 9], [0, 0, NAN], 1, 5), ([0, 8, 9], [0, 0, 0], 0, 4),
        ([0, 8, 9], [NAN, 0, 0], 0, 3), ([7, 8, 9], [NAN, 0, 0], 0, 3),
        ([7, 8, 9], [0, NAN, 0], 0, 4), ([7, 8, 9], [0, 0, NAN], 1, 5),
    ],
)  # fmt: skip
def test_a_piece_ends_at_a_wrong_draft_or_a_void_sample(
    kernels, sampled, logprobs, accepted, length
):
    tables = whole_tables_of([1, 2, 3, 4])
    samples = Samples(ints([0, 1, 2]), ints([0, 0, 0]), ints([4, 5, 6]), ints([2, -1, -1]))
    picks = ints([sampled, logprobs, [-1] * 3])
    kernels.accept_drafts(samples, ints([4, 7, 8]), picks, tables.rows, tables.sampling)
    assert (picks[2, 0], tables.rows.lengths[0]) == (accepted, length)


def propose(kernels, tables, state, accepted):
    """`accepted` has a count for each row, or None where the row's step had no drafts."""
    rows = ints(range(len(accepted)))
    samples = Samples(rows, rows, rows, ints([count is not None for count in accepted]))
    out = ints([[0] * (1 + LONGEST_DRAFT)] * len(accepted))
    kernels.propose_ngrams(samples, ints([count or 0 for count in accepted]), tables, state, out)
    return [line[1 : 1 + line[0]] for line in out.tolist()]


@both
def test_a_draft_grows_with_the_last_one_and_a_miss_raises_the_bar(kernels):
    tables, state = tables_of([*range(100), *range(4)]), ints([[0] * NGRAM_STATE])
    assert propose(kernels, tables, state, [None]) == [[4, 5, 6, 7]]
    assert propose(kernels, tables, state, [10]) == [[*range(4, 18)]]
    assert propose(kernels, tables, state, [0]) == [[]]


def test_both_proposers_agree_on_random_texts():
    rng = random.Random(0)
    texts = [rng.choices(range(rng.choice([1, 2, 3, 9])), k=rng.randint(1, 300)) for _ in range(24)]
    texts.append([*range(5000), 1, 2, 3, 4, 5])
    accepted = [rng.choice([None, 0, 1, 5]) for _ in texts]
    outcomes = []
    for kernels in KERNELS:
        tables, state = tables_of(*texts), ints([[0] * NGRAM_STATE] * len(texts))
        drafts = [propose(kernels, tables, state, accepted) for _ in range(2)]
        outcomes.append((drafts, state.tolist(), tables.tokens.tolist()))
    assert outcomes[0] == outcomes[1] and sum(map(bool, outcomes[0][0][1])) > 5


@both
@pytest.mark.parametrize("by_request", [False, True])
def test_a_round_begins_after_the_accepted_drafts_and_ends_at_the_limit(kernels, by_request):
    """The second request has room for two tokens, and the third is padding."""
    lengths, states = tables_of([0] * 6, [0] * 8).lengths, normal(6, 5)
    tokens = ints([[[9, 9]] * 3] * 3)
    tokens = tokens.transpose(0, 1) if by_request else tokens
    out = RoundLayout(normal(3, 5), tokens, ints([[[9] * 4] * 3] * 2), ints([[9] * 12] * 2))
    requests = ints([[0, 99, 0], [1, 9, 3], [2, 0, 0]])
    kernels.begin_round(requests, ints([2, 9, 9, 1]), lengths, states, out)
    assert torch.equal(out.states, states[[2, 4, 0]])
    assert out.tokens.transpose(0, 1).tolist() == [
        [[0, 0], [0, 1], [0, 2]], [[1, 0], [1, 1], [2, 0]], [[2, 0]] * 3
    ]  # fmt: skip
    assert out.samples[..., :3].tolist() == [
        [[0, 1, 2], [0, 2, 2], [0, 2, 2]], [[6, 8, 0], [7, 0, 0], [8, 0, 0]]
    ]  # fmt: skip
    assert out.lasts[:, :9].tolist() == [[0, 0, 0, 1, 1, 1, 2, 2, 2], [7, 7, 7, 8, 8, 8, 0, 0, 0]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_join_norms(dtype):
    operands = *normal(2, 3, 72, dtype=dtype), *normal(2, 72, dtype=dtype), 1e-5
    assert_near(*(kernels.join_norms(*operands) for kernels in KERNELS[::-1]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("requests", "rank"), [(1, 256), (18, 8)])
def test_add_markov_bias(dtype, requests, rank):
    table, weight = normal(2, 101, rank, dtype=dtype) * rank**-0.25
    logits, ids = normal(requests, 101, dtype=dtype), ints(range(100, 100 - requests, -1))
    assert_near(*(k.add_markov_bias(logits, ids, table, weight) for k in KERNELS[::-1]))
