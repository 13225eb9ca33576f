"""Check this machine or a cluster, and say what to do about each fault."""

import argparse
import asyncio
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Annotated, Literal

from msgspec import json
from pydantic import Field
from pydantic.dataclasses import dataclass

from aserve.cli.flags import add_flags, read_flags
from aserve.core.errors import StartupError
from aserve.core.findings import Begun, Examination, Finding, Finished, failure
from aserve.core.launchers import RANKS_VARIABLE, launched_size
from aserve.core.options import OPTIONS_CONFIG, Options
from aserve.workers.external import external_launcher, join_launcher
from aserve.workers.host_list import ranks_named
from aserve.workers.launcher import Launcher
from aserve.workers.pool import open_cluster
from aserve.workers.remote import RemoteLauncher

USAGE = ""
EXAMPLES = """
aserve doctor
aserve doctor --hosts a:8,b:8
mpiexec -n 16 --host a:8,b:8 aserve doctor
"""
_PROGRAM = (sys.executable, "-P", "-m", "aserve.doctor")
_IMPORT_SECONDS = 120.0  # of torch, from a cold network disk


@dataclass(frozen=True, kw_only=True, config=OPTIONS_CONFIG)
class DoctorOptions:
    ranks: Annotated[
        int | None, Field(ge=2, le=64, description="Default: one for each GPU, and at least 2.")
    ] = None
    device: Annotated[
        Literal["auto", "cpu", "cuda"], Field(description="With `cuda`, a lack of GPUs is a fault.")
    ] = "auto"
    hosts: Annotated[str | None, Field(description="Check these hosts, by ssh: a:8,b:8.")] = None
    distributed_executor_backend: Annotated[
        Literal["mpi", "ray"], Field(description="With `ray`, a Ray cluster places the ranks.")
    ] = "mpi"
    timeout: Annotated[
        float, Field(gt=0, le=3600, description="Seconds after which a check has hung.")
    ] = 60.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "doctor", DoctorOptions)


def run(arguments: argparse.Namespace) -> None:
    options = read_flags(arguments, DoctorOptions)
    ranks = options.ranks or (ranks_named(options.hosts) if options.hosts else None)
    try:
        layout = Options(
            pp=ranks or 2,
            device=options.device,
            hosts=options.hosts,
            distributed_executor_backend=options.distributed_executor_backend,
        )
    except ValueError:
        raise StartupError("Ray chooses the hosts: leave out --hosts.") from None
    cluster = open_cluster(layout) if layout.clustered else None
    if (launched_size() or 1) > 1:
        join_launcher(_PROGRAM)
    doctor = _Doctor(Examination(options.device, options.timeout, machine=True))
    if cluster:
        doctor.examine(lambda: RemoteLauncher(cluster, 0, _PROGRAM), "MPI")
    elif handed := os.environ.get(RANKS_VARIABLE):
        adopted = external_launcher(ranks or int(handed.partition(",")[0]))
        assert adopted is not None
        doctor.examine(lambda: adopted, "MPI")
    # One rank goes first, without MPI, so that a fault there hides no other.
    elif lone := doctor.examine(lambda: Launcher.launch(1, _PROGRAM), "software"):
        doctor.order = Examination("cuda" if lone.gpus else "cpu", options.timeout, machine=False)
        doctor.examine(lambda: Launcher.launch(ranks or max(lone.gpus, 2), _PROGRAM), "MPI")
    doctor.conclude()


class _Doctor:
    def __init__(self, order: Examination) -> None:
        self.order = order
        self._began = time.monotonic()
        self._verdicts: Counter[str] = Counter()
        self._check = ""  # the one that is running

    def examine(self, launch: Callable[[], Launcher], first_check: str) -> Finished | None:
        """None if the ranks did not come to the end. Either way, they have gone."""
        self._check, launcher, finished = first_check, None, None
        try:
            launcher = launch()
            finished = asyncio.run(self._listen(launcher))
        except StartupError as error:
            self._print(failure(self._check, str(error)))
        finally:
            for pause in launcher.ending(gently=finished is not None) if launcher else ():
                time.sleep(pause)
        return finished

    def conclude(self) -> None:
        counts = ", ".join(f"{self._verdicts[v]} {v}" for v in ("ok", "skip", "warn", "FAIL"))
        print(f"\n{counts}, in {time.monotonic() - self._began:.0f} s", flush=True)
        sys.exit(1 if self._verdicts["FAIL"] else 0)

    async def _listen(self, launcher: Launcher) -> Finished:
        reader, writer = await asyncio.open_connection(sock=(await launcher.connect()).dup())
        writer.write(json.encode(self.order) + b"\n")
        seconds = _IMPORT_SECONDS
        try:
            with closing(writer), suppress(ConnectionError):
                while line := await asyncio.wait_for(reader.readline(), seconds):
                    match json.decode(line, type=Begun | Finding | Finished):
                        case Begun(check):
                            self._check, seconds = check, self.order.timeout
                        case Finding() as finding:
                            self._print(finding)
                        case Finished() as finished:
                            return finished
        except TimeoutError:
            raise StartupError(f"it hung for {seconds:g} s. No later check ran") from None
        raise StartupError(f"the ranks ended: {await launcher.cause_of_death()} No later check ran")

    def _print(self, finding: Finding) -> None:
        self._verdicts[finding.verdict] += 1
        where = f"rank {','.join(map(str, finding.ranks))}: " * bool(finding.ranks)
        print(f"{finding.verdict:5} {finding.check:24} {where}{finding.detail}", flush=True)
        if finding.advice:
            print(f"{'':30} -> {finding.advice}", flush=True)
