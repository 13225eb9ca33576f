"""The time of a GPU function inside a CUDA graph, as a step would run it."""

import statistics

import torch

REPLAYS = 5


def microseconds(calls):
    """Each of `calls` should read weights of its own, so that none finds them in the L2 cache."""
    for call in calls:  # compiles
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    times = map(torch.cuda.Event.elapsed_time, events, events[1:])
    return 1e3 * statistics.median(times) / len(calls)
