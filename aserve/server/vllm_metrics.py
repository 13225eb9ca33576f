"""The gauges and counters that vLLM's Grafana dashboard and the inference gateway read."""

import time
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import Metric

from aserve.llm.engine import Engine

_FROM_STATUS = [
    ("gauge", "num_requests_running", "running"),
    ("gauge", "num_requests_waiting", "waiting"),
    ("gauge", "kv_cache_usage_perc", "cache_use_ratio"),
    ("gauge", "gpu_cache_usage_perc", "cache_use_ratio"),  # its name in older dashboards
    ("counter", "prompt_tokens", "prompt_tokens"),
    ("counter", "generation_tokens", "generated_tokens"),
    ("counter", "prefix_cache_queries", "prompt_tokens"),
    ("counter", "prefix_cache_hits", "cached_tokens"),
    ("counter", "num_preemptions", "preemptions"),
    ("counter", "spec_decode_num_draft_tokens", "drafted_tokens"),
    ("counter", "spec_decode_num_accepted_tokens", "accepted_tokens"),
]


def vllm_families(
    engine: Engine, status: dict[str, Any], ended: Mapping[str, int], labels: dict[str, str]
) -> Iterator[Metric]:
    """All groups count as one engine, since the gateway reads only one series of a name."""
    for kind, name, key in _FROM_STATUS:
        yield _with(Metric(f"vllm:{name}", f"As aserve_{key}.", kind), labels, status[key])
    success = Metric("vllm:request_success", "As aserve_requests.", "counter")
    for reason in "stop", "length", "abort", "error":
        _with(success, labels | {"finished_reason": reason}, ended.get(reason, 0))
    yield success
    if status["groups"]:
        size = engine.supervisors[0].ready.capacity.page_size
        sizes = {"block_size": str(size), "num_gpu_blocks": str(status["cache_tokens"] // size)}
        info = Metric("vllm:cache_config_info", "The cache's size, in its labels.", "gauge")
        yield _with(info, labels | sizes, 1)
    # The gateway refuses a server without this one, and takes the series with the latest time.
    adapters = Metric("vllm:lora_requests_info", "The time. Labels name the adapters.", "gauge")
    yield _with(adapters, _adapters_in_use(engine), time.time())


def _adapters_in_use(engine: Engine) -> dict[str, str]:
    held = engine.admin.adapters.held
    running, waiting = set[str](), set[str]()
    for generation in engine.open if held else ():
        if source := held.get(generation.job.sampling.adapter):
            (running if generation.admitted_at else waiting).add(source.name)
    return {
        "max_lora": str(engine.supervisors[0].load.options.max_loras if engine.supervisors else 0),
        "running_lora_adapters": ",".join(sorted(running)),
        "waiting_lora_adapters": ",".join(sorted(waiting)),
    }


def _with(family: Metric, labels: dict[str, str], value: float) -> Metric:
    family.add_sample(family.name + "_total" * (family.type == "counter"), labels, value)
    return family
