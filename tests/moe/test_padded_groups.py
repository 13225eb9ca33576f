"""Two groups in the GPU's padded shapes and Triton kernels, in Triton's interpreter."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from aserve.core.capacity import CacheSizes, Capacity
from aserve.core.messages import Submit
from aserve.core.sampling import Sampling
from aserve.core.steps import StepSize
from aserve.kernels.dispatch.triton import Workspace
from aserve.kernels.experts import reference
from aserve.kernels.suite import triton_kernels
from aserve.moe.dispatch import FixedAllToAll, VariableAllToAll
from aserve.moe.peer_dispatch import PeerDispatch
from aserve.runner import executor, inputs, runner
from aserve.runner.shapes import Shape, Shapes
from aserve.sched.lockstep import LockstepScheduler
from tests.engine import Oracle, Reply
from tests.moe.ranks_as_threads import CPU, Ranks
from tests.runner.test_interpreted import gpu_builder, padded_shapes
from tests.workers.harness import real_load

PREFILL, DECODE = Shape(8, "prefill"), Shape(1, "decode")
PROMPTS = [[5, 6, 7], [8, 9]]


class Graphs(dict):
    """Stands in for CUDA graphs: a replay runs the captured function again."""

    capture = dict.__setitem__

    def __init__(self):
        self.forwards = []

    def replay(self, key):
        self.forwards += [] if isinstance(key, int) else [key]  # a number is a tail's key
        self[key]()


def open_dispatch(kind, load, block, kernels, group, largest):
    if kind is not PeerDispatch:
        return kind(group, block.share)
    form, share = torch.empty(largest.tokens, block.hidden), block.share
    space = Workspace.create(group.shared, share.ep_rank, 2, form, block.routing, 1)
    return PeerDispatch(group, share, space)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run all this for real")
@pytest.mark.parametrize(
    ("kind", "replayed"),
    [
        (PeerDispatch, [[PREFILL, DECODE, PREFILL, DECODE]] * 2),
        (FixedAllToAll, None),  # eagerly
        # Like mega, this one takes any number of tokens from each group.
        (VariableAllToAll, [[PREFILL, DECODE, DECODE, "idle"], ["idle", "idle", PREFILL, DECODE]]),
    ],
)
def test_unequal_batches_and_idle_groups(checkpoint, monkeypatch, kind, replayed):
    folder = checkpoint("mixtral", num_hidden_layers=1, vocab_size=259)
    load = real_load(folder, dp=2, ep=2, max_num_seqs=1, max_num_batched_tokens=8)
    ranks, pairs = Ranks(monkeypatch, 2), []

    def mix_experts(x, choices, *rest):
        pairs.append(int((choices.experts >= 0).sum()))
        return reference.mix_experts(x, choices, *rest)

    kernels = replace(triton_kernels(), mix_experts=mix_experts, linear=torch.nn.functional.linear)
    monkeypatch.setattr(runner, "choose_kernels", lambda *_, **__: kernels)
    monkeypatch.setattr(runner, "choose_dispatch", partial(open_dispatch, kind))
    monkeypatch.setattr(inputs, "metadata_builder", gpu_builder)
    monkeypatch.setattr(executor, "Shapes", padded_shapes)
    monkeypatch.setattr(executor.Executor, "run_dummy_steps", lambda *_, **__: None)

    def start(rank):
        started = runner.Runner(load, rank, CPU, spanning=ranks.connect(rank))
        capacity, steps = started.start(CacheSizes(2, 1)), started.executor
        if replayed:
            steps.graphs = steps._forward._graphs = steps._tail._graphs = Graphs()
            steps.prepare_shapes(lambda *_: None)
        place = ranks.mesh.place(rank)
        return steps, LockstepScheduler(capacity, place, lambda v: schedulers[1 - rank].hear(v))

    executors, schedulers = zip(*ranks.each(start), strict=True)
    replies = [Reply(), Reply()]
    schedulers[0].submit(Submit(0, [*PROMPTS[0]], 3, Sampling(max_tokens=3, temperature=0.0)))
    plans = [[], []]
    for step in range(4):
        for rank in 0, 1, 0:
            plans[rank] += iter(schedulers[rank].plan, None)
        results = ranks.each(lambda rank, step=step: executors[rank].launch(plans[rank][step]))
        for scheduler, pending, reply in zip(schedulers, results, replies, strict=True):
            output = scheduler.retire(pending.wait())
            reply.tokens += output.tokens
            reply.logprobs += output.logprobs
        if step == 0:
            schedulers[1].submit(
                Submit(1, [*PROMPTS[1]], 2, Sampling(max_tokens=2, temperature=0.0))
            )
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        Oracle(folder).check_greedy(prompt, reply)
    assert [len(reply.tokens) for reply in replies] == [3, 2]
    assert sum(pairs) == 2 * (5 + 3)  # two experts for each real token, and none for padding
    assert [steps.graphs and steps.graphs.forwards for steps in executors] == (
        replayed or [None] * 2
    )


def test_the_shape_in_common_holds_every_groups_batch():
    capacity = Capacity(rows=32, step_tokens=256, max_model_len=512, pages=1, page_size=16)
    common = Shapes(capacity, padded=True, verifies=True).common
    decode, verify = StepSize(20, "decode"), StepSize(3, "verify")
    assert common([decode, StepSize(2, "decode")]) == Shape(24, "decode")
    assert common([decode, StepSize(2, "prefill")]) == Shape(32, "prefill")
    assert common([verify, verify]) == Shape(4, "verify")
    assert common([verify, decode]) is None
