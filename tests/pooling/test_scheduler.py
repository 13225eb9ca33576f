from aserve.core.capacity import Capacity
from aserve.core.messages import Submit
from aserve.core.pooling import InputSpan, PoolingResult
from aserve.core.sampling import Sampling
from aserve.sched.pooling import PoolingScheduler


def scheduler_with(*packs):
    """Each pack is its inputs' lengths, and its tokens are its id."""
    capacity = Capacity(rows=3, step_tokens=10, max_model_len=20, pages=0, page_size=21)
    scheduler = PoolingScheduler(capacity)
    for id, lengths in enumerate(packs):
        spans = [InputSpan(length, length) for length in lengths]
        tokens = [id] * sum(lengths)
        scheduler.submit(Submit(id, tokens, len(tokens), Sampling(max_tokens=1), spans=spans))
    return scheduler


def test_steps_keep_to_their_limits_and_to_the_order_of_arrival():
    scheduler = scheduler_with([1, 1], [1], [1], [9], [1], [20], [1], [2])
    scheduler.abort(6)
    steps = []
    while plan := scheduler.plan():
        steps.append(sorted(set(plan.tokens)))
        scheduler.retire(PoolingResult(number=plan.number, vectors=b"", void=[]))
    assert steps == [[0, 1], [2, 3], [4], [5], [7]]
    assert scheduler.oldest_in_flight is None


def test_two_steps_are_in_flight_at_most():
    scheduler = scheduler_with([10], [10], [10])
    assert [plan and plan.number for plan in (scheduler.plan() for _ in range(3))] == [0, 1, None]
    assert (scheduler.counters().running, scheduler.counters().waiting) == (2, 1)


def test_a_result_that_is_not_finite_fails_only_its_own_pack():
    scheduler = scheduler_with([2], [3, 4])
    result = PoolingResult(number=scheduler.plan().number, vectors=b"aabbcc", void=[0])
    output = scheduler.retire(result)
    assert output.vectors == {1: b"bbcc"} and "not finite" in output.failed[0]
