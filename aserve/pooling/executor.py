"""A pooling model's steps: pack the inputs, run the backbone and its head, and fetch the result."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from aserve.core.capacity import Capacity
from aserve.core.messages import Load
from aserve.core.model_config import read_family_config, reading_config
from aserve.core.pooling import PoolingPlan, PoolingResult
from aserve.core.steps import StepPlan
from aserve.layers.checkpoint import Checkpoint
from aserve.pooling import bert, decoder, modernbert, mpnet
from aserve.pooling.base import Backbone, Encoder, Weights
from aserve.pooling.batch import PackedBatch
from aserve.pooling.head import EmbeddingHead
from aserve.runner.device import download

BACKBONES: dict[str, type[Backbone]] = {
    "bert": bert.Bert,
    "roberta": bert.Roberta,
    "xlm-roberta": bert.Roberta,
    "mpnet": mpnet.MPNet,
    "modernbert": modernbert.ModernBert,
    "llama": decoder.Llama,
    "mistral": decoder.Mistral,
    "qwen2": decoder.Qwen2,
    "qwen3": decoder.Qwen3,
}


class PendingVectors(NamedTuple):
    number: int
    vectors: Tensor  # on their way to the host
    done: torch.cuda.Event | None

    def wait(self) -> PoolingResult:
        if self.done is not None:
            torch.cuda.set_device(self.done.device)  # this thread has chosen none
            self.done.synchronize()
        rows = self.vectors.numpy()
        void = np.flatnonzero(~np.isfinite(rows).all(1)).tolist()
        return PoolingResult(number=self.number, vectors=rows.tobytes(), void=void)


class PoolingExecutor:
    def __init__(
        self, load: Load, device: torch.device, dtype: torch.dtype, capacity: Capacity
    ) -> None:
        assert load.pooling is not None
        self.asynchronous = device.type == "cuda"
        self._device, folder, kind = device, Path(load.folder), BACKBONES[load.config.model_type]
        checkpoint = Checkpoint(folder, device, dtype, lambda name: _declared(name, kind.prefix))
        weights = Weights(checkpoint)
        self._head: Callable[[Tensor, PackedBatch], Tensor]
        try:
            with reading_config(load.config.path):
                config = read_family_config(load.config, kind.Config)  # type: ignore[var-annotated]
                backbone = kind(config, weights, capacity.max_model_len)
                if load.pooling.task == "embed":
                    self._head = EmbeddingHead(load.pooling, folder, device)
                else:
                    assert isinstance(backbone, Encoder)
                    classify = backbone.read_classifier(weights)
                    function = getattr(torch.nn, load.pooling.activation)()
                    self._head = lambda states, batch: function(classify(states, batch).float())
        finally:
            checkpoint.close_files()
        self.graphed = self.asynchronous and not load.options.enforce_eager
        self._backbone: Callable[[PackedBatch], Tensor] = backbone
        if self.graphed:
            from aserve.pooling.graphed import GraphedBackbone  # it imports Triton

            self._backbone = GraphedBackbone(backbone, capacity, device)

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> PendingVectors:
        assert isinstance(plan, PoolingPlan)
        batch = PackedBatch(plan.tokens, plan.spans, self._device)
        vectors = download(self._head(self._backbone(batch), batch).contiguous())
        done = torch.cuda.current_stream().record_event() if self.asynchronous else None
        return PendingVectors(plan.number, vectors, done)


def _declared(stored: str, prefix: str) -> str:
    """The oldest checkpoints have TensorFlow's names for a norm's weight and bias."""
    name = stored.removeprefix(prefix)
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
