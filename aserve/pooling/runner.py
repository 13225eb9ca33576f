"""A pooling model on its rank. The rank's lifecycle drives it as it does a `Runner`."""

from collections.abc import Callable
from functools import partial

import torch

from aserve.core.capacity import CacheSizes, Capacity
from aserve.core.errors import StartupError
from aserve.core.messages import Load
from aserve.core.pooling import InputSpan, PoolingPlan
from aserve.core.pooling_files import ENCODERS
from aserve.pooling.executor import PoolingExecutor
from aserve.runner.device import choose_dtype, dtype_name, memory_errors, return_memory

_STEP_TOKENS = {"cpu": 2048, "cuda": 16384}
_MEMORY_REMEDY = (
    "Free some, lower max_model_len or max_num_batched_tokens, or raise gpu_memory_utilization."
)


class PoolingRunner:
    def __init__(
        self,
        load: Load,
        device: torch.device,
        sharers: int,  # the ranks on this device, of all replicas
        progress: Callable[[str, int, int], None],
    ) -> None:
        assert load.pooling is not None
        self._options, self._device, self._sharers = load.options, device, sharers
        self._memory_errors = partial(memory_errors, device, _MEMORY_REMEDY)
        self._capacity = _capacity(load, device)
        self.layers = range(load.config.num_hidden_layers)
        dtype = _choose_dtype(load, device)
        self.path = {"device": str(device), "dtype": dtype_name(dtype)}
        self.path["task"] = load.pooling.task
        if load.pooling.modes:
            self.path["pooling"] = " + ".join(load.pooling.modes)
        self.warnings: list[str] = []
        if load.pooling.assumed:
            self.warnings.append(
                "The checkpoint has no modules.json, so an embedding is the mean of the tokens' "
                "states and is not normalized, as in sentence-transformers."
            )
        progress("weights", 0, 1)
        with self._memory_errors("the weights"):
            self.executor = PoolingExecutor(load, device, dtype, self._capacity)
        self.path["steps"] = "in graphs" if self.executor.graphed else "eagerly"
        progress("weights", 1, 1)

    def measure(self) -> CacheSizes:
        """On a GPU, show that the largest step fits. There is no cache to size."""
        if self._device.type == "cuda":
            longest = self._capacity.max_model_len
            inputs = min(max(self._capacity.step_tokens // longest, 1), self._capacity.rows)
            share = self._options.gpu_memory_utilization / self._sharers
            with self._memory_errors("the largest step"):
                self._run_dummy_step(inputs, longest)
                if torch.cuda.memory_reserved() > share * torch.cuda.mem_get_info()[1]:
                    raise MemoryError
        return CacheSizes(pages=0, rows=self._capacity.rows)

    def start(self, sizes: CacheSizes) -> Capacity:
        self._run_dummy_step(1, 1)
        return self._capacity

    def close(self) -> None:
        vars(self).pop("executor", None)
        return_memory(self._device)

    def _run_dummy_step(self, inputs: int, length: int) -> None:
        spans = [InputSpan(length, length)] * inputs
        self.executor.launch(
            PoolingPlan(number=0, tokens=[0] * inputs * length, spans=spans)
        ).wait()


def _capacity(load: Load, device: torch.device) -> Capacity:
    options = load.options
    longest = options.max_model_len or load.config.context_length
    if (options.max_num_batched_tokens or longest) < longest:
        raise StartupError(
            f"max_num_batched_tokens={options.max_num_batched_tokens} is less than the {longest} "
            "tokens that an input may have, and an input is never split. Lower max_model_len too."
        )
    step_tokens = options.max_num_batched_tokens or _STEP_TOKENS[device.type]
    return Capacity(
        rows=options.max_num_seqs,
        step_tokens=step_tokens,
        max_model_len=longest,
        pages=0,
        page_size=max(step_tokens, longest) + 1,  # no pack fills one, so the router expects no hits
        pooling=True,
    )


def _choose_dtype(load: Load, device: torch.device) -> torch.dtype:
    dtype = choose_dtype(load.options, load.config, device)
    narrowed = load.options.dtype == "auto" and load.config.dtype == "float32"
    # An encoder's activations fit float16, which has three more bits of precision than BF16.
    if narrowed and dtype == torch.bfloat16 and load.config.model_type in ENCODERS:
        return torch.float16
    return dtype
