"""A rank's part of one model, and all that it holds. Methods run on the device thread."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import torch

from aserve.comm.groups import Groups
from aserve.comm.hosts import HostInfo, thread_share
from aserve.core.errors import EngineError
from aserve.core.messages import Load
from aserve.core.placement import place
from aserve.core.steps import Capacity, StepPlan, StepResult
from aserve.pp.activations import Activations
from aserve.pp.timeline import Kind, Timeline
from aserve.runner.device import choose_device
from aserve.runner.runner import Runner

OnProgress = Callable[[str, int, int], None]


class Opening(NamedTuple):
    device: str
    address: str  # where the ranks are to meet; rank 0 gives it


class Queued(NamedTuple):
    number: int
    wait: Callable[[], StepResult]


class Stage:
    def __init__(self, load: Load, rank: int, hosts: list[HostInfo], timeline: Timeline) -> None:
        self.placement = place(load.config, load.options, rank)
        self.path: dict[str, str] = {}
        self._load = load
        self._hosts = hosts
        self._timeline = timeline
        own = (hosts[rank].host, hosts[rank].gpus)
        self._near = [each for each, info in enumerate(hosts) if (info.host, info.gpus) == own]
        self._sharers = 1
        self._launched = 0
        self._link: Activations | None = None
        self._undo = ExitStack()

    def open(self) -> Opening:
        """Take a device and a share of the cores."""
        rank, options = self.placement.rank, self._load.options
        self._device = choose_device(options, self._near.index(rank), len(self._near))
        if "OMP_NUM_THREADS" not in os.environ:
            threads = torch.get_num_threads()
            self._undo.callback(torch.set_num_threads, threads)
            torch.set_num_threads(thread_share(self._hosts, rank, threads))
        self.path["threads"] = str(torch.get_num_threads())
        if len(self._hosts) == 1:
            return Opening(str(self._device), "")
        self._groups = Groups(self._hosts, rank)
        self._undo.callback(self._groups.close)
        return Opening(str(self._device), self._groups.address)

    def connect(self, openings: list[Opening]) -> None:
        devices = [openings[rank].device for rank in self._near]
        self._sharers = devices.count(str(self._device))
        shared = len(set(devices)) < len(devices)
        self._groups.connect(openings[0].address, self.placement, self._device, shared=shared)
        if self.placement.stages > 1:
            self._link = Activations(self._groups.world, self.placement, self._timeline)
            self._undo.callback(self._link.close)
            self._link.greet(self._device)
            self.path["activations"] = self._groups.backend

    def load_weights(self, progress: OnProgress) -> None:
        self._runner = self._build_runner(progress)
        self._undo.callback(self._runner.close)

    def measure(self) -> int:
        return self._runner.measure()

    def start(self, cache_tokens: int) -> Capacity:
        capacity = self._runner.start(cache_tokens)
        self.path = self._runner.path | self.path
        return capacity

    def launch(self, plan: StepPlan) -> StepResult | Queued:
        # Peers would take this step's tensors for those of the failed one, and sample from them.
        if plan.number != self._launched:
            raise EngineError(f"Step {plan.number} cannot run, for step {self._launched} failed.")
        outcome: StepResult | Queued
        if self._runner.asynchronous:
            kind: Kind = "cpu" if self._load.options.compile else "gpu"  # a new shape may compile
            with self._timeline.doing("launch", kind, plan.number):
                outcome = Queued(plan.number, self._runner.launch(plan).wait)
        else:
            with self._timeline.doing("compute", "cpu", plan.number):
                outcome = self._runner.launch(plan).wait()
        self._launched += 1
        return outcome

    def wait(self, queued: Queued) -> StepResult:
        with self._timeline.doing("wait for the GPU", "gpu", queued.number):
            return queued.wait()

    def finish(self) -> None:
        """Return when every step launched so far has run."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def close(self) -> None:
        """In reverse order, and each part even if the one before it raised."""
        self._undo.close()

    def _build_runner(self, progress: OnProgress) -> Runner:
        return Runner(
            self._load,
            self.placement,
            self._device,
            link=self._link,
            group=self._groups.stage if len(self._hosts) > 1 else None,
            sharers=self._sharers,
            progress=progress,
        )
