"""Carry out the frontend's commands on one rank, while no step runs there."""

import gc
from collections.abc import Callable
from pathlib import Path

import torch

from aserve.core.errors import StartupError
from aserve.core.messages import Command, Done, Load
from aserve.layers.loader import Loader
from aserve.models.sharded import ShardedModel
from aserve.runner.device import memory_errors
from aserve.runner.executor import Executor
from aserve.runner.sleep import CpuSleep, GpuSleep
from aserve.runner.vision_setup import load_tower_again
from aserve.runner.weight_update import load_again
from aserve.vision.tower import Tower


class Commands:
    """A change takes two: one that any rank may refuse, and one that none may.

    An error in the second fails the rank, and its replacement starts from a consistent state.
    """

    def __init__(
        self,
        load: Load,
        sharded: ShardedModel,
        loader: Loader,
        executor: Executor,
        tower: Tower | None = None,
    ) -> None:
        self._model, self._tower = (load, sharded, loader), (tower, loader)
        self._executor, self._device = executor, loader.checkpoint.device
        on_gpu = self._device.type == "cuda"
        self._sleep = GpuSleep(executor, self._device) if on_gpu else CpuSleep(executor)
        self.close = self._sleep.close

    def run(self, command: Command, advance: Callable[[], None]) -> Done:
        """`advance` tells the watchdog that a long command is getting on."""
        done, executor = Done(), self._executor
        self._synchronize()
        match command.action:
            case "keep adapters":
                executor.adapters.keep(command.adapters)
            case "update weights":
                load_again(*self._model, Path(command.folder), self._sleep.store, advance)
                load_tower_again(*self._tower, Path(command.folder), self._sleep.store)
            case "sleep":
                self._sleep.sleep(advance)
            case _:
                try:
                    self._attempt(command, advance)
                except StartupError as refusal:
                    done.refusal = str(refusal)
        gc.collect()  # an update's old tensors, for `empty_cache` to give back
        may_capture = command.action in ("keep adapters", "settle") and not self._sleep.asleep
        if may_capture and not executor.adapters.has_graphs:
            executor.capture_adapted(lambda *_: advance())
        self._synchronize()
        torch.cuda.empty_cache()
        return done

    def _attempt(self, command: Command, advance: Callable[[], None]) -> None:
        match command.action:
            case "read adapters":
                remedy = "Lower max_loras or gpu_memory_utilization, or name it in lora_modules."
                with memory_errors(self._device, remedy, "an adapter of this rank"):
                    self._executor.adapters.read(command.adapters)
            case "check weights":
                remedy = "Lower gpu_memory_utilization."
                with memory_errors(self._device, remedy, "a layer of the new weights"):
                    load_again(*self._model, Path(command.folder), None, advance)
                    load_tower_again(*self._tower, Path(command.folder), None)
            case "prepare to sleep":
                self._sleep.prepare()
            case "wake up":
                self._sleep.wake_up()

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
