"""One rank's share of a model, from loading its weights to freeing them."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from msgspec.structs import replace
from torch.distributed import ProcessGroup

from aserve.comm.all_reduce import ActivationSpec
from aserve.comm.tensor_group import TensorGroup
from aserve.comm.tensor_parallel import TensorParallelGroup
from aserve.core.errors import StartupError
from aserve.core.host_memory import free_host_memory
from aserve.core.messages import Load
from aserve.core.placement import Placement
from aserve.core.rank_plan import plan_rank
from aserve.core.steps import Capacity, StepPlan
from aserve.kernels.suite import choose_kernels
from aserve.layers.matrices import Matrices
from aserve.layers.parts import Parts
from aserve.layers.weights import Weights
from aserve.models.stage import ModelStage
from aserve.moe.backends import choose_backend
from aserve.runner import memory
from aserve.runner.device import check_capability, choose_cache_dtype, choose_dtype
from aserve.runner.executor import Executor
from aserve.runner.link import StageLink
from aserve.runner.logprobs import SCORED_AT_ONCE
from aserve.runner.pending import PendingStep


class Runner:
    """Call `measure`, then `start`, then `launch` for each plan, and at last `close`."""

    def __init__(
        self,
        load: Load,
        placement: Placement,
        device: torch.device,
        *,
        link: StageLink | None = None,
        group: ProcessGroup | None = None,
        sharers: int = 1,
        progress: Callable[[str, int, int], None] = lambda phase, done, total: None,
    ) -> None:
        self.asynchronous = device.type == "cuda"
        self._load = load
        self._device = device
        self._link = link
        self._sharers = sharers
        self._progress = progress
        self._undo = ExitStack()
        self._undo.callback(self._return_memory)
        self._undo.callback(vars(self).pop, "_parts", None)
        self._undo.callback(vars(self).pop, "_model", None)
        try:
            with self._memory_errors("the weights"):
                self._load_model(placement, group)
        except BaseException:
            self.close()
            raise

    def measure(self) -> int:
        """How many tokens this rank can cache."""
        load, device = self._load, self._device
        slot = sum(math.prod(spec.slot) for spec in self._model.cache_specs)
        if device.type == "cpu":
            room = free_host_memory() // 2 // self._sharers
        else:
            with self._memory_errors("the largest step"):
                working = self._working_memory()
            room = memory.free_gpu_memory(load.options.gpu_memory_utilization, self._sharers)
            room -= working
        return memory.cache_tokens(load, device, room, slot * self._parts.cache_dtype.itemsize)

    def start(self, cache_tokens: int) -> Capacity:
        capacity = memory.fit_capacity(self._load, self._device, cache_tokens)
        with self._memory_errors("the cache and the graphs"), torch.no_grad():
            self._undo.callback(vars(self).pop, "_executor", None)
            self._executor = Executor(self._load, self._parts, self._model, capacity)
            self._executor.rehearse(largest=False)
            if self._executor.graphs is not None:
                self._executor.capture(lambda done, total: self._progress("graphs", done, total))
                self.path["graphs"] = str(len(self._executor.graphs))
        if self.asynchronous:
            torch.cuda.current_stream().synchronize()
        return capacity

    def launch(self, plan: StepPlan) -> PendingStep:
        with torch.no_grad():
            return self._executor.launch(plan, self._link)

    def close(self) -> None:
        self._undo.close()

    def _load_model(self, placement: Placement, group: ProcessGroup | None) -> None:
        load, device = self._load, self._device
        memory.wanted_window(load)  # refuse before the weights are read
        dtype = choose_dtype(load.options, load.config, device)
        if self.asynchronous:
            check_capability(load.options, load.config, torch.cuda.get_device_capability(device))
            # Graphs cannot be captured on the default stream, and one stream keeps all in order.
            self._undo.callback(torch.cuda.set_stream, torch.cuda.current_stream())
            torch.cuda.set_stream(torch.cuda.Stream())
        kernels = choose_kernels(device, dtype, compiled=load.options.compile)
        self.path = {
            "device": str(device),
            "dtype": str(dtype).removeprefix("torch."),
            "kernels": kernels.name,
            "graphs": "0",
        }
        plan = plan_rank(load.config, load.options, placement)
        weights = Weights(Path(load.folder), plan.cuts, device, dtype)
        peers = TensorGroup(kernels)
        largest = ActivationSpec(
            memory.step_tokens(load, device), load.config.hidden_size, dtype, device
        )
        if group is not None:
            peers = TensorParallelGroup(kernels, group, placement, plan, load.options, largest)
            self.path["replicated"] = ", ".join(plan.replicated) or "none"
        self._undo.callback(peers.close)
        if self.asynchronous:  # no kernel may be using the workspaces when they go
            self._undo.callback(torch.cuda.synchronize)
        self.path |= peers.path
        kernels, backend = choose_backend(load, plan.experts, kernels, peers, largest)
        if plan.experts is not None or kernels.tiled:
            self.path["moe_backend"] = backend
        to_fp8 = load.options.quantization is not None
        matrices = Matrices(weights, load.config.quantization, to_fp8=to_fp8, tiled=kernels.tiled)
        cache_dtype = choose_cache_dtype(load.options, dtype)
        self._parts = Parts(
            load.config, weights, kernels, peers, matrices, cache_dtype, plan.experts
        )
        layers = len(placement.layers)
        try:
            self._model = ModelStage(
                self._parts, placement, lambda done: self._progress("weights", done, layers)
            )
        finally:
            weights.close_files()
        self.path["weights"] = ", ".join(sorted(matrices.forms))
        self.path["cache"] = str(cache_dtype).removeprefix("torch.")
        if load.options.compile:
            self._undo.callback(torch.compiler.reset)
            self._model.compile()

    def _working_memory(self) -> int:
        """What serving takes beside weights and cache, found by running the largest step."""
        load = self._load
        torch.cuda.empty_cache()  # what stacking and quantizing left would hide the step's needs
        torch.cuda.reset_peak_memory_stats()
        before, used = torch.cuda.memory_reserved(), torch.cuda.memory_allocated()
        capacity = memory.fit_capacity(load, self._device, memory.wanted_window(load))
        trial = Executor(load, self._parts, self._model, replace(capacity, pages=0))
        tables = torch.cuda.memory_reserved() - before
        with torch.no_grad():
            trial.rehearse(largest=True)
        peaks = torch.cuda.max_memory_reserved() - before, torch.cuda.max_memory_allocated() - used
        step = max(peaks) - tables
        del trial
        torch.cuda.empty_cache()
        logprobs = 12 * max(SCORED_AT_ONCE, capacity.rows) * load.config.vocab_size
        return int(tables + 2 * step + logprobs)  # the graphs' pool, and again outside it

    def _return_memory(self) -> None:
        gc.unfreeze()
        gc.collect()
        if self.asynchronous:
            torch.cuda.synchronize()
            torch._C._cuda_clearCublasWorkspaces()  # one for each stream that was ever used
            torch.cuda.empty_cache()

    @contextmanager
    def _memory_errors(self, purpose: str) -> Iterator[None]:
        try:
            yield
        except (torch.OutOfMemoryError, MemoryError):
            raise StartupError(
                f"Too little memory on {self._device} for {purpose}. Free some, lower "
                "max_num_seqs or max_num_batched_tokens, spread the model over more devices, or "
                "use a smaller one."
            ) from None
