"""The option `hosts`: which machine runs how many of the ranks."""

import re
from itertools import groupby
from typing import NamedTuple

from aserve.core.errors import StartupError

# A name cannot begin with a dash, which ssh would take for a flag.
_ENTRY = re.compile(r"(\w[\w.-]*)(?::([1-9][0-9]{0,3}))?", re.ASCII)


class HostShare(NamedTuple):
    """The ranks that one replica has on one host."""

    name: str
    ranks: int
    first: int  # its first rank's place among all that the host runs, and so that rank's GPU
    total: int  # of all replicas, on this host


def _entries(hosts: str) -> list[tuple[str, int]]:
    entries = []
    for text in filter(None, re.split(r"[,\s]+", hosts)):
        if not (entry := _ENTRY.fullmatch(text)):
            raise StartupError(
                f"hosts takes names and counts of ranks, as in a:8,b:8, not {text!r}."
            )
        entries.append((entry[1].lower(), int(entry[2] or 0)))
    if len(dict(entries)) < len(entries):
        raise StartupError("hosts names a host twice.")
    return entries


def ranks_named(hosts: str) -> int:
    """The number of ranks in a host list, counting one for a host that has no count."""
    return sum(count or 1 for _, count in _entries(hosts))


def host_of_each_rank(hosts: str, ranks: int) -> list[str]:
    """Hosts that have no count divide the ranks that the others leave."""
    entries = _entries(hosts)
    counts = [count for _, count in entries]
    each = max((ranks - sum(counts)) // max(counts.count(0), 1), 1)
    names = [name for name, count in entries for _ in range(count or each)]
    if len(names) != ranks:
        raise StartupError(
            f"hosts has places for {len(names)} ranks, and this layout has {ranks}. Change the "
            "counts, or tp, pp or dp."
        )
    return names


def host_shares(names: list[str], ranks: range) -> list[HostShare]:
    """Where these of the ranks run, given the host of each rank."""
    return [
        HostShare(name, len([*run]), names[: ranks.start].count(name), names.count(name))
        for name, run in groupby(names[ranks.start : ranks.stop])
    ]
