"""`/metrics`, for Prometheus. Nothing here runs per token."""

import time
from collections import Counter, deque
from collections.abc import Iterator
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from aserve.llm.engine import Engine
from aserve.llm.generation import Generation
from aserve.server.latencies import Latencies
from aserve.server.vllm_metrics import vllm_families

_COUNTERS = {
    "prompt_tokens": "Prompt tokens taken in.",
    "cached_tokens": "Prompt tokens that the prefix cache supplied.",
    "generated_tokens": "Tokens generated.",
    "preemptions": "Times that a running request gave up its cache.",
    "drafted_tokens": "Draft tokens that were verified.",
    "accepted_tokens": "Draft tokens that were accepted.",
    "restarts": "Times that new ranks were started after a failure.",
}
_SHORTEST_SPAN = 2.0  # seconds over which a busy share is taken, since ranks report twice a second


class Metrics:
    def __init__(self, engine: Engine, model: str) -> None:
        self._engine = engine
        self._registry = registry = prometheus_client.CollectorRegistry()
        self._scrapes: deque[tuple[float, dict[int, float]]] = deque([(time.monotonic(), {})])
        self._vllm_labels = {"engine": "0", "model_name": model}
        self._ended = Counter[str]()
        self.refused = prometheus_client.Counter(
            "aserve_refusals", "Requests turned away, by status.", ["status"], registry=registry
        )
        self._latencies = Latencies()
        registry.register(self)  # type: ignore[arg-type]
        engine.ledger.on_first_token = self._latencies.observe_first
        engine.ledger.on_gaps = self._latencies.gap.observe
        engine.ledger.on_end = self._observe

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        status = self._engine.status()
        status["cache_use_ratio"] = _cache_use(status)
        ended = CounterMetricFamily("aserve_requests", "Requests that ended.", labels=["outcome"])
        for outcome, count in self._ended.items():
            ended.add_metric([outcome], count)
        yield ended
        for name, help in _COUNTERS.items():
            yield CounterMetricFamily(f"aserve_{name}", help, status[name])
        for name, help, value in [
            ("running", "Requests in the batch.", status["running"]),
            ("waiting", "Requests in the queue.", status["waiting"]),
            ("cache_tokens", "The cache's size.", status["cache_tokens"]),
            ("cache_use_ratio", "The cache's share in use.", status["cache_use_ratio"]),
        ]:
            yield GaugeMetricFamily(f"aserve_{name}", help, value)
        yield from _groups(status["groups"])
        yield from self._ranks(status["ranks"])
        yield from self._latencies.families(self._vllm_labels)
        yield from vllm_families(self._engine, status, self._ended, self._vllm_labels)

    def _ranks(self, ranks: list[dict[str, Any]]) -> Iterator[Metric]:
        now, scrapes = time.monotonic(), self._scrapes
        while len(scrapes) > 1 and now - scrapes[1][0] >= _SHORTEST_SPAN:
            scrapes.popleft()
        then, before = scrapes[0]
        scrapes.append((now, {rank["pid"]: rank["busy_seconds"] for rank in ranks}))
        total = CounterMetricFamily("aserve_rank_busy_seconds", "Time at work.", labels=["rank"])
        share = GaugeMetricFamily(
            "aserve_rank_busy_ratio",
            "Share of time at work since the last scrape.",
            labels=["rank"],
        )
        for rank in ranks:
            worked = rank["busy_seconds"] - before.get(rank["pid"], 0.0)
            total.add_metric([str(rank["rank"])], rank["busy_seconds"])
            share.add_metric([str(rank["rank"])], min(max(worked / (now - then), 0.0), 1.0))
        yield from (total, share)

    def _observe(self, generation: Generation) -> None:
        self._ended["error" if generation.error else generation.finish_reason or "abort"] += 1
        self._latencies.observe_end(generation)


def _groups(groups: list[dict[str, Any]]) -> Iterator[Metric]:
    for name, help, values in [
        ("ready", "1 while the group serves.", [group["state"] == "ready" for group in groups]),
        ("running", "Requests in the group's batch.", [group["running"] for group in groups]),
        ("waiting", "Requests in the group's queue.", [group["waiting"] for group in groups]),
        ("cache_use_ratio", "The share of its cache in use.", [*map(_cache_use, groups)]),
    ]:
        gauge = GaugeMetricFamily(f"aserve_group_{name}", help, labels=["group"])
        for index, value in enumerate(values):
            gauge.add_metric([str(index)], float(value))
        yield gauge


def _cache_use(counts: dict[str, Any]) -> float:
    size: int = counts["cache_tokens"]
    return float(size - counts["free_cache_tokens"]) / (size or 1)
