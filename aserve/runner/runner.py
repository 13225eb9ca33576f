"""One rank's share of a model, from loading its weights to freeing them."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from msgspec import structs
from torch.distributed import ProcessGroup

from aserve.comm.all_reduce import ActivationSpec
from aserve.comm.expert_group import ExpertGroup, ExpertParallelGroup
from aserve.comm.tensor_group import TensorGroup
from aserve.comm.tensor_parallel import TensorParallelGroup
from aserve.core.capacity import CacheSizes, Capacity
from aserve.core.host_memory import free_host_memory
from aserve.core.messages import Load
from aserve.kernels.suite import Kernels, choose_kernels
from aserve.layers.attention import Attention
from aserve.layers.checkpoint import Checkpoint
from aserve.layers.loader import Loader
from aserve.layers.read_ahead import ReadAheadCheckpoint
from aserve.layers.recurrent import RecurrentMixer
from aserve.models.sharded import ShardedModel
from aserve.moe.backends import choose_backend, choose_dispatch
from aserve.moe.block import MoEBlock
from aserve.runner import memory
from aserve.runner.adapters import Adapters
from aserve.runner.commands import Commands
from aserve.runner.device import (
    check_capability,
    choose_cache_dtype,
    choose_dtype,
    dtype_name,
    memory_errors,
    return_memory,
)
from aserve.runner.drafter_setup import load_drafter
from aserve.runner.executor import Executor
from aserve.runner.gemm_plans import GemmPlanner
from aserve.runner.link import StageLink
from aserve.runner.lockstep import LockstepExecutor
from aserve.runner.precompile import precompile
from aserve.runner.states import state_bytes
from aserve.runner.step_bound import mixed_step_tokens
from aserve.runner.vision_setup import embedding_bytes, load_tower

_UNUSED_SHOWN = 3
_MEMORY_REMEDY = (
    "Free some, lower max_num_seqs or max_num_batched_tokens, spread the model over more devices, "
    "or use a smaller one."
)


class Runner:
    """Call `measure`, then `start`. `executor` then runs steps, until `close`."""

    executor: Executor
    commands: Commands

    def __init__(
        self,
        load: Load,
        rank: int,
        device: torch.device,
        *,
        link: StageLink | None = None,
        group: ProcessGroup | None = None,  # this stage's ranks in this data-parallel group
        spanning: ProcessGroup | None = None,  # and in all the groups that share their experts
        sharers: int = 1,  # the ranks on this device, of all replicas
        progress: Callable[[str, int, int], None] = lambda phase, done, total: None,
    ) -> None:
        self.path = {"device": str(device)}  # what runs here, for the status
        self.warnings: list[str] = []
        self._load = load
        self._device = device
        self._memory_errors = partial(memory_errors, device, _MEMORY_REMEDY)
        self._link = link
        self._sharers = sharers
        self._progress = progress
        self._undo = ExitStack()
        self._undo.callback(return_memory, device)
        self._undo.callback(vars(self).pop, "_loader", None)
        self._undo.callback(vars(self).pop, "_sharded", None)
        self._undo.callback(vars(self).pop, "_experts", None)
        self._undo.callback(vars(self).pop, "_tower", None)
        self._undo.callback(vars(self).pop, "_adapters", None)
        try:
            self._sharded = ShardedModel(load.config, load.options, rank, load.drafter)
            self.layers = self._sharded.layers
            self._wanted = memory.wanted_capacity(load, device, self._sharded)
            with self._memory_errors("the weights"):
                self._loader = self._prepare_loader(group, spanning or group)
                self._plan_gemms()
                self._load_weights()
                self._load_tower()
                self._bound_mixed_steps()
                self._adapters = Adapters(load, self._sharded, self._loader, self._wanted)
        except BaseException:
            self.close()
            raise

    def measure(self) -> CacheSizes:
        """What this rank would allocate. All ranks then take the least of each size."""
        if self._device.type == "cpu":
            room = free_host_memory() // 2 // self._sharers
        else:
            build_trial = partial(self._build_executor, self._wanted, None)
            with self._memory_errors("the largest step"):
                self.path["compilation"] = precompile(build_trial(), self._experts, self._progress)
                self._planner.finish()
                working = memory.working_memory(build_trial, self._wanted, self._load)
            working += embedding_bytes(self._wanted, self._sharded, self._tower)
            utilization = self._load.options.gpu_memory_utilization
            room = memory.free_gpu_memory(utilization, self._sharers, self._load.replicas) - working
        slot_bytes = self._sharded.cache_layout.numbers_per_slot * self._cache_dtype.itemsize
        mixers = [*self._sharded.model.find(RecurrentMixer)]
        states = state_bytes(mixers, self._wanted.rollback, self._loader.checkpoint.dtype)
        return memory.divide_memory(self._wanted, self._device, room, slot_bytes, states)

    def start(self, sizes: CacheSizes) -> Capacity:
        capacity = memory.fit_capacity(self._wanted, sizes, self._load.options)
        if capacity.rows < self._wanted.rows:
            self.warnings.append(
                f"max_num_seqs is cut from {self._wanted.rows} to {capacity.rows}, which is how "
                "many requests' recurrent states fit in memory."
            )
        if self._load.options.speculates and not capacity.drafts_each(1):
            self.warnings.append(
                "No token will be drafted: a step's drafts must fit in max_num_seqs and in "
                "max_num_batched_tokens. Raise them."
            )
        with self._memory_errors("the cache and the graphs"):
            self._undo.callback(vars(self).pop, "executor", None)
            self.executor = self._build_executor(capacity, self._link)
            self._undo.callback(self.executor.close)
            self.executor.run_dummy_steps(largest=False)
            if self._device.type == "cuda":
                self.executor.prepare_shapes(self._progress)
                self.path["graphs"] = str(len(self.executor.graphs or ()))
                torch.cuda.current_stream().synchronize()
        self._loader.checkpoint.finish(partial(self._progress, "weights"))
        self._undo.callback(vars(self).pop, "commands", None)
        self.commands = Commands(
            self._load, self._sharded, self._loader, self.executor, self._tower
        )
        self._undo.callback(self.commands.close)
        return capacity

    def close(self) -> None:
        self._undo.close()

    def _build_executor(self, capacity: Capacity, link: StageLink | None) -> Executor:
        kind = LockstepExecutor if self._sharded.placement.mesh.dp > 1 else Executor
        parts = self._load, self._sharded, self._loader, capacity, self._experts, self._adapters
        return kind(*parts, link, self._tower)

    def _prepare_loader(self, group: ProcessGroup | None, spanning: ProcessGroup | None) -> Loader:
        """Choose the kernels and the collectives. What cannot run is refused before any weight."""
        load, device, sharded = self._load, self._device, self._sharded
        options, dtype = load.options, choose_dtype(load.options, load.config, device)
        self._cache_dtype = choose_cache_dtype(options, dtype)
        if device.type == "cuda":
            capability = torch.cuda.get_device_capability(device)
            check_capability(options, load.config, sharded.cache_layout, capability)
            # Graphs cannot be captured on the default stream, and one stream keeps all in order.
            self._undo.callback(torch.cuda.set_stream, torch.cuda.current_stream())
            torch.cuda.set_stream(torch.cuda.Stream())
        kernels = self._base_kernels = choose_kernels(device, dtype, compiled=options.compile)
        self.path |= {"dtype": dtype_name(dtype), "kernels": kernels.name, "graphs": "0"}
        self.path |= kernels.details
        folder = Path(load.weights or load.folder)
        reader = ReadAheadCheckpoint if device.type == "cuda" else Checkpoint
        checkpoint = reader(folder, device, dtype, sharded.model.declared_name)
        self._undo.callback(checkpoint.abandon)
        hidden = sharded.model.hidden_size
        blocks = self._wanted.verify_tokens * sharded.draft_work.block if sharded.draft_work else 0
        largest = ActivationSpec(max(self._wanted.step_tokens, blocks), hidden, dtype, device)
        peers = self._join_peers(kernels, group, largest)
        kernels = self._join_experts(kernels, spanning, largest)
        to_fp8 = options.quantization is not None
        return Loader(checkpoint, kernels, peers, load.config.quantization, to_fp8)

    def _join_peers(
        self, kernels: Kernels, group: ProcessGroup | None, largest: ActivationSpec
    ) -> TensorGroup:
        peers, sharded = TensorGroup(kernels), self._sharded
        if group is not None:
            peers = TensorParallelGroup(
                kernels, group, sharded.placement, sharded.collectives, self._load.options, largest
            )
            self.path["replicated"] = ", ".join(sharded.replicated) or "none"
        self._undo.callback(peers.close)
        self.path |= peers.path
        return peers

    def _join_experts(
        self, kernels: Kernels, group: ProcessGroup | None, largest: ActivationSpec
    ) -> Kernels:
        """Give the MoE blocks their dispatch, and return the kernels with their back end."""
        load, device, sharded = self._load, self._device, self._sharded
        experts, block = ExpertGroup(device), sharded.moe_block
        if group is not None:
            patience = load.options.stall_timeout / 2
            experts = ExpertParallelGroup(
                device, group, sharded.placement, sharded.collectives, patience
            )
        self._experts = experts
        self._undo.callback(experts.close)
        if device.type == "cuda":  # no kernel may be using either group's workspaces when they go
            self._undo.callback(torch.cuda.synchronize)
        fp8_fits = partial(memory.fits_in_fp8, load, sharded, self._sharers)
        kernels, backend = choose_backend(load, block, kernels, experts, largest, fp8_fits)
        if block is not None or kernels.needs_tile_scales:
            self.path["moe_backend"] = backend
        if block is not None and isinstance(experts, ExpertParallelGroup) and load.options.ep > 1:
            dispatch = choose_dispatch(load, block, kernels, experts, largest)
            self.path["dispatch"] = dispatch.description
            for each in sharded.model.find(MoEBlock):
                each.dispatch = dispatch
        return kernels

    def _plan_gemms(self) -> None:
        load, self._planner = self._load, GemmPlanner(self._device)
        self._undo.callback(self._planner.abandon)
        quantized = load.config.quantization or load.options.quantization
        if self._device.type == "cuda" and not (quantized or load.hurried):
            self._planner.begin(self._sharded.model, self._wanted, self._loader.checkpoint.dtype)

    def _load_weights(self) -> None:
        loader, sharded, layers = self._loader, self._sharded, len(self.layers)
        try:
            sharded.model.load_stage(loader, lambda done: self._progress("weights", done, layers))
        finally:
            loader.checkpoint.close_files()
        if sharded.drafter is not None and self._load.drafter is not None:
            source = loader.checkpoint
            if self._load.weights and self._load.drafter.built_in:  # trainers save no draft layers
                names = sharded.model.declared_name
                source = Checkpoint(Path(self._load.folder), self._device, source.dtype, names)
            target = replace(loader, checkpoint=source)
            load_drafter(sharded.drafter, self._load.drafter, target, self._base_kernels)
        self._name_drafter()
        self.path |= sharded.model.path
        self.path["weights"] = ", ".join(sorted(loader.bytes_by_format))
        self.path["cache"] = dtype_name(self._cache_dtype)
        if self._load.options.kv_cache_dtype == "fp8":
            scaled = any(each.cache_scales is not None for each in sharded.model.find(Attention))
            self.path["cache_scales"] = "the checkpoint's" if scaled else "none"
        if sharded.placement.rank == 0 and (unused := sharded.unused_tensors(loader.checkpoint)):
            shown = ", ".join(sorted(unused)[:_UNUSED_SHOWN])
            self.warnings.append(
                f"{len(unused)} of the checkpoint's tensors are not used, such as {shown}. Check "
                "that config.json describes these weights."
            )
        if self._load.options.compile:
            self._undo.callback(torch.compiler.reset)
            sharded.model.compile()

    def _load_tower(self) -> None:
        options, step_tokens = self._load.options, self._wanted.step_tokens
        self._tower = tower = load_tower(self._load, self._sharded, self._loader)
        if tower is None:
            return
        self._wanted = structs.replace(self._wanted, encoder=tower.spec(step_tokens))
        graphed = tower.graphable and self._device.type == "cuda" and not options.enforce_eager
        self.path["encoder"] = f"{type(tower).__name__} {'in graphs' if graphed else 'eagerly'}"
        self.path["image_processor"] = tower.support.processor
        if step_tokens > (options.max_num_batched_tokens or step_tokens):
            self.warnings.append(
                f"max_num_batched_tokens is raised to {step_tokens}: an image's tokens attend to "
                "each other both ways, so one step must hold them all."
            )

    def _bound_mixed_steps(self) -> None:
        by_default = self._device.type == "cuda" and not self._load.options.max_num_batched_tokens
        if not (by_default and self._sharded.placement.embeds):  # the first stage schedules
            return
        fp8 = any("fp8" in name for name in self._loader.bytes_by_format)
        if (tokens := mixed_step_tokens(self._sharded, fp8=fp8)) < self._wanted.step_tokens:
            self._wanted = structs.replace(self._wanted, mixed_step_tokens=tokens)
            self.path["mixed_step_tokens"] = str(tokens)

    def _name_drafter(self) -> None:
        source, model = self._load.drafter, self._sharded.model
        if kind := source.kind if source else self._load.options.speculative:
            self.path["speculative"] = kind
        held = model.built_in_drafter and any(map(model.is_draft_tensor, self._loader.checkpoint))
        if held and not (source and source.built_in):
            self.path["unused_drafter"] = str(model.built_in_drafter)
