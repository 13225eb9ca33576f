"""Images through the GPU's padded shapes and Triton kernels, in Triton's interpreter."""

import contextlib
from types import SimpleNamespace

import pytest
import torch

from aserve.core.model_config import read_model_config
from aserve.core.options import Options
from aserve.core.steps import StepSize
from aserve.kernels.suite import triton_kernels
from aserve.llm.image_sources import chat_from_python
from aserve.llm.params import Params
from aserve.llm.prepare import Preparer
from aserve.runner import executor, inputs, memory, runner
from aserve.runner.shapes import Shapes
from aserve.vision.config import OMNI
from tests.engine import Engine
from tests.runner.test_interpreted import gpu_builder, padded_shapes
from tests.vision.checkpoints import asking, picture
from tests.vision.oracle import Oracle
from tests.vision.test_families import slow

pytestmark = [
    pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU tests run all this for real"),
    pytest.mark.usefixtures("no_children"),
]


@pytest.mark.parametrize(
    ("family", "kernels"),
    [("qwen3_5", "torch")]
    + [pytest.param(each, "triton", marks=slow) for each in (OMNI, "qwen3_5", "gemma3")],
)
def test_a_decode_in_another_groups_prefill_graph_gets_no_image(
    seeing, monkeypatch, family, kernels
):
    folder, chat = seeing(family), asking("What is this?", picture(3, 20, 28))
    with contextlib.closing(Preparer(folder, 320)) as preparer:
        preparer.images.start(folder, read_model_config(folder), Options())
        preparer.window = 256
        job = preparer.chat(chat_from_python(chat, {}), Params())
    images = {each.image.digest: each.image for each in job.images}
    if kernels == "triton":
        monkeypatch.setattr(runner, "choose_kernels", lambda *_, **__: triton_kernels())
        monkeypatch.setattr(inputs, "metadata_builder", gpu_builder)
        monkeypatch.setattr(executor, "Shapes", padded_shapes)
        monkeypatch.setitem(memory._PAGE_SIZE, "cpu", 128)
    monkeypatch.setattr(
        Shapes, "of", lambda self, plan: self.common([plan.size, StepSize(1, "prefill")])
    )
    # The prompt's last chunk begins within the image, and the first decode follows it.
    sizes = dict(max_num_seqs=2, max_num_batched_tokens=job.image_spans[0].end - 2)
    with Engine(folder, images=preparer.images.support, kv_cache_tokens=256, **sizes) as engine:
        assert engine.runner.path["kernels"] == kernels
        pictured = dict(images=images, image_spans=[*job.image_spans])
        (got,) = engine.run([(job.prompt, dict(max_tokens=2), pictured)])
    usage = SimpleNamespace(prompt_tokens=len(job.prompt))
    reply = SimpleNamespace(token_ids=got.tokens, logprobs=got.logprobs, usage=usage)
    Oracle(folder).check_greedy(chat, reply, 320)
