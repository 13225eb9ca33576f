"""The loader accounts for every tensor of published checkpoints, at their full size."""

import math
import re
from pathlib import Path

import pytest
import torch

from aserve.comm.tensor_group import TensorGroup
from aserve.core.model_config import parse_model_config
from aserve.core.options import Options
from aserve.kernels.suite import torch_kernels
from aserve.layers.checkpoint import Checkpoint
from aserve.layers.loader import Loader
from aserve.models.sharded import ShardedModel
from aserve.moe.stacks import ExpertStacks
from tests.models.published import PUBLISHED, expand

# Static scales of activations, which are not used, and those that only an FP8 cache takes.
UNUSED_SCALES = ".input_scale", ".k_scale", ".v_scale"


class Hollow(Checkpoint):
    """Tensors that have a dtype and a shape, and no memory."""

    def __init__(self, forms, declared_name):
        super().__init__(Path("published"), torch.device("meta"), torch.bfloat16, declared_name)
        self.forms, self.touched = forms, set()

    def _stored(self, name, **_):
        self.touched.add(name)
        dtype, *shape = self.forms[self._stored_names[name]]
        return torch.empty(shape, dtype=dtype, device="meta")


def kinds(names):
    return {re.sub(r"\.\d+\.", ".N.", name) for name in names}


@pytest.mark.parametrize("describe", PUBLISHED)
def test_every_tensor_is_read_or_knowingly_left(describe, monkeypatch):
    published = describe()
    forms = {name: form for pattern, form in published.tensors.items() for name in expand(pattern)}
    names = [*forms, *(name for pattern in published.unread for name in expand(pattern))]
    assert published.count or published.nbytes
    assert published.count in (None, len(set(names)))
    size = sum(dtype.itemsize * math.prod(shape) for dtype, *shape in forms.values())
    assert published.nbytes in (None, size)

    config = parse_model_config(published.config, Path("published/config.json"))
    monkeypatch.setattr("aserve.layers.checkpoint._locate_tensors", lambda *_: dict.fromkeys(names))
    whole = ShardedModel(config, Options(), 0)
    checkpoint = Hollow(forms, whole.model.declared_name)
    assert not whole.unused_tensors(checkpoint)
    for stacks in whole.model.find(ExpertStacks):
        stacks.follow_layout(checkpoint)
    declared = {weight.name for weight in whole.model.weights()}
    assert not [n for n in declared if n not in checkpoint and f"{n}_blocks" not in checkpoint]

    # Loading checks shapes and dtypes. One rank's share of six layers has every kind of tensor.
    ways = 4 if config.experts else 1
    model = ShardedModel(config, Options(ep=ways), 0).model
    del model.layers[6:]
    kernels = torch_kernels()
    loader = Loader(checkpoint, kernels, TensorGroup(kernels), config.quantization, False)
    model.load_stage(loader, lambda done: None)
    drafts = "mtp.", f"model.layers.{config.num_hidden_layers}."  # which only a drafter reads
    wanted = (n for n in checkpoint if not (n.startswith(drafts) or n.endswith(UNUSED_SCALES)))
    assert kinds(checkpoint.touched) == kinds(wanted)
