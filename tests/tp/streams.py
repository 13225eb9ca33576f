"""Ranks as streams of one process, which truly run side by side on one GPU.

As a program, `python -m tests.tp.streams RANKS CALLS` checks that many calls of changing size.
"""

import random
import sys

import torch

from aserve.kernels.all_reduce.triton import Workspace, all_reduce
from aserve.kernels.norm.reference import Norm, add_norm, quantize_rows
from tests.kernels.cases import assert_near

OUTPUTS = [None, "plain", "fp8", "both"]  # None is the sum alone


def make_workspaces(ranks, width, dtype, patience=20.0):
    processors = torch.cuda.get_device_properties(0).multi_processor_count // ranks
    shape = Workspace.inbox_shape(ranks, processors, width)
    inboxes = [torch.empty(shape, dtype=dtype, device="cuda") for _ in range(ranks)]
    return [Workspace.create(rank, inboxes, patience) for rank in range(ranks)]


def load_kernels(ranks, x, weight):
    """Loading a kernel waits for the GPU, and so for a rank that is waiting for this one."""
    lonely = make_workspaces(ranks, x.shape[1], x.dtype, patience=1e-6)[0]
    for two_shot in False, True:
        for output in OUTPUTS:
            fused = (x, Norm(weight, 1e-5, output)) if output else (None, None)
            all_reduce(x, *fused, lonely, two_shot=two_shot)
    torch.cuda.synchronize()


def make_terms(ranks, tokens, width, dtype, seed):
    """Each rank's input, a residual and a norm's weight. Negative zeros are everywhere."""
    generator = torch.Generator("cuda").manual_seed(seed)
    drawn = torch.randn(ranks + 2, tokens, width, generator=generator, device="cuda").to(dtype)
    drawn[:ranks, :, ::5] = -0.0
    drawn[0, -1] = -0.0
    return [term.clone() for term in drawn[:ranks]], drawn[ranks].clone(), drawn[-1, 0].clone()


def check(out, terms, residual, norm):
    summed = sum(term.float() for term in terms).to(terms[0].dtype)
    if norm is None:
        assert torch.equal(out.total, summed)
        return
    wanted = add_norm(summed, residual, norm._replace(output="plain"))
    assert torch.equal(out.total, wanted.total)
    assert (out.plain is None) == (norm.output == "fp8")
    if out.plain is not None:
        assert_near(out.plain, wanted.plain)
    if norm.output == "both":
        fp8, scales = quantize_rows(out.plain)
        assert torch.equal(out.fp8.float(), fp8.float()) and torch.equal(out.scales, scales)
    if norm.output == "fp8":
        error = out.fp8.float() * out.scales - wanted.plain
        assert (error.norm(dim=1) < 0.07 * wanted.plain.float().norm(dim=1)).all()


def same_bits(one, other):
    pairs = [pair for pair in zip(one, other, strict=True) if pair[0] is not None]
    return all(torch.equal(a.view(torch.uint8), b.view(torch.uint8)) for a, b in pairs)


def exercise(ranks, calls, width=2880, batch=100):
    """A graph for each stream holds a batch of calls, so no rank waits for the host."""
    rng, dtype = random.Random(ranks), torch.bfloat16
    terms, residual, weight = make_terms(ranks, 200, width, dtype, seed=0)
    load_kernels(ranks, residual, weight)
    spaces = make_workspaces(ranks, width, dtype)
    streams = [torch.cuda.Stream() for _ in spaces]
    for _ in range(0, calls, batch):
        cases = []
        for _ in range(min(batch, calls)):
            start, output = rng.randrange(50), rng.choice(OUTPUTS)
            rows = slice(start, start + rng.choice([1, 2, ranks - 1, rng.randint(1, 150)]))
            fused = (residual[rows], Norm(weight, 1e-5, output)) if output else (None, None)
            cases.append((rows, fused, rng.random() < 0.5))
        graphs, outs = [torch.cuda.CUDAGraph() for _ in spaces], []
        for graph, stream, space, x in zip(graphs, streams, spaces, terms, strict=True):
            with torch.cuda.stream(stream):
                graph.capture_begin()
                outs.append([all_reduce(x[r], *f, space, two_shot=two) for r, f, two in cases])
                graph.capture_end()
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert not any(space.lanes[:, 1].any() for space in spaces), "a rank gave up"
        for (rows, fused, _), (first, *others) in zip(cases, zip(*outs, strict=True), strict=True):
            check(first, [term[rows] for term in terms], *fused)
            assert all(same_bits(first, other) for other in others)
        torch.cuda.empty_cache()  # the pools of earlier graphs, which no later graph can use


if __name__ == "__main__":
    exercise(*map(int, sys.argv[1:]))
    print("passed")
