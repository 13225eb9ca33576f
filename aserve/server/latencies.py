"""Histograms of requests' times and lengths, each under aserve's name, vLLM's, or both."""

import time
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily

from aserve.llm.generation import Generation

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_TOKENS = [step * 10.0**power for power in range(7) for step in (1, 2, 5)]


class Histogram:
    """Unlike prometheus_client's, it takes a whole step's equal values at the cost of one."""

    def __init__(self, help: str, *names: str) -> None:
        self._help, self._names = help, names
        self._bounds = _SECONDS if names[0].endswith("_seconds") else _TOKENS
        self._counts, self._sum = [0] * (len(self._bounds) + 1), 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def families(self, vllm_labels: dict[str, str]) -> Iterator[HistogramMetricFamily]:
        buckets = [*zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True)]
        for name in self._names:
            labels = vllm_labels if name.startswith("vllm:") else {}
            family = HistogramMetricFamily(name, self._help, labels=[*labels])
            family.add_metric([*labels.values()], buckets, self._sum)
            yield family


class Latencies:
    def __init__(self) -> None:
        self._all: list[Histogram] = []
        add = self._add
        self.gap = add(
            "From each token to the next of its request.",
            "aserve_inter_token_seconds vllm:inter_token_latency_seconds "
            "vllm:time_per_output_token_seconds",
        )
        self._queue = add(
            "From a request's submission to its first step.",
            "aserve_queue_seconds vllm:request_queue_time_seconds",
        )
        self._first = add(
            "From a request's submission to its first token.",
            "aserve_first_token_seconds vllm:time_to_first_token_seconds",
        )
        self._mean_gap = add(
            "A request's mean time between tokens.",
            "aserve_token_gap_seconds vllm:request_time_per_output_token_seconds",
        )
        self._whole = add(
            "From a request's submission to its last token.",
            "aserve_request_seconds vllm:e2e_request_latency_seconds",
        )
        self._prefill = add("First step to first token.", "vllm:request_prefill_time_seconds")
        self._decode = add("First token to last token.", "vllm:request_decode_time_seconds")
        self._inference = add("First step to last token.", "vllm:request_inference_time_seconds")
        self._prompt = add("A request's prompt tokens.", "vllm:request_prompt_tokens")
        self._reply = add(
            "A request's generated tokens.",
            "vllm:request_generation_tokens vllm:request_max_num_generation_tokens",
        )

    def observe_first(self, generation: Generation) -> None:
        self._queue.observe(generation.admitted_at - generation.began)
        self._first.observe(generation.first_token_at - generation.began)
        self._prefill.observe(generation.first_token_at - generation.admitted_at)

    def observe_end(self, generation: Generation) -> None:
        now, made = time.monotonic(), len(generation.tokens)
        decoding = generation.last_token_at - generation.first_token_at
        if made > 1:
            self._mean_gap.observe(decoding / (made - 1))
        if generation.finish_reason:
            self._whole.observe(now - generation.began)
            self._decode.observe(decoding)
            self._inference.observe(now - generation.admitted_at)
            self._prompt.observe(len(generation.job.prompt))
            self._reply.observe(made)

    def families(self, vllm_labels: dict[str, str]) -> Iterator[HistogramMetricFamily]:
        return (family for each in self._all for family in each.families(vllm_labels))

    def _add(self, help: str, names: str) -> Histogram:
        self._all.append(histogram := Histogram(help, *names.split()))
        return histogram
