"""The engine's state as `/status` gives it. It is read from any thread, so it changes nothing."""

import itertools
from typing import Any

import msgspec

from aserve.llm.ledger import Ledger
from aserve.llm.supervisor import Supervisor


def describe(ledger: Ledger, supervisors: list[Supervisor]) -> dict[str, Any]:
    """Ranks and groups are numbered through all replicas, and every count is their sum."""
    groups = [group for supervisor in supervisors for group in _groups(supervisor)]

    def total(key: str) -> int:
        return sum(group[key] for group in groups)

    return {
        "ranks": [rank for supervisor in supervisors for rank in _ranks(supervisor)],
        "groups": groups,
        "running": total("running"),
        "waiting": max(0, len(ledger.open) - total("running")),
        "max_model_len": min(
            (each.ready.capacity.max_model_len for each in supervisors), default=None
        ),
        "cache_tokens": total("cache_tokens"),
        "free_cache_tokens": total("free_cache_tokens"),
        "restarts": sum(each.restarts for each in supervisors),
        "prompt_tokens": ledger.prompt_tokens,
        "cached_tokens": ledger.cached_tokens,
        "generated_tokens": total("generated_tokens"),
        "preemptions": sum(each.preemptions for each in supervisors),
        "drafted_tokens": sum(each.drafted_tokens for each in supervisors),
        "accepted_tokens": sum(each.accepted_tokens for each in supervisors),
        "takes_images": any(each.load.images for each in supervisors),
        "encoded_images": sum(each.encoded_images for each in supervisors),
    }


def _groups(supervisor: Supervisor) -> list[dict[str, Any]]:
    capacity = supervisor.ready.capacity
    return [
        {
            "group": group,
            "replica": supervisor.load.replica,
            "state": supervisor.state,
            "running": counters.running,
            "waiting": counters.waiting,
            "cache_tokens": capacity.cache_tokens,
            "free_cache_tokens": capacity.free_tokens(counters.free_pages),
            "generated_tokens": generated,
        }
        for group, counters, generated in zip(
            supervisor.groups, supervisor.counters, supervisor.generated_tokens, strict=True
        )
    ]


def _ranks(supervisor: Supervisor) -> list[dict[str, Any]]:
    options = supervisor.load.options
    first = supervisor.load.replica * options.ranks
    deployment = supervisor.deployment
    busy = itertools.chain(deployment.busy_seconds if deployment else (), itertools.repeat(0.0))
    return [
        msgspec.structs.asdict(rank)
        | {
            "rank": first + rank.rank,
            "group": (first + rank.rank) // (options.pp * options.tp),
            "layers": [*rank.layers],
            "busy_seconds": next(busy),
        }
        for rank in supervisor.ready.ranks
    ]
