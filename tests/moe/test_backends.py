"""Every back end against the reference, and what a `mega` model leaves behind."""

from importlib.util import find_spec
from unittest.mock import Mock

import pytest
import torch

from aserve import LLM, StartupError, Workers
from aserve.comm.symmetric import SymmetricBuffer, SymmetricMemory
from tests.engine import Engine, Oracle
from tests.models.quantized import EXPERTS, write_quantized
from tests.models.test_transformers import random_prompts

DEEP = [pytest.mark.gpu, pytest.mark.skipif(not find_spec("deep_gemm"), reason="needs deep_gemm")]
# Every token takes every expert, so that rounding cannot change the choice.
SIZES = EXPERTS | dict(hidden_size=1024, moe_intermediate_size=512, initializer_range=0.03)
SIZES |= dict(n_routed_experts=4, num_experts_per_tok=4, n_group=1, topk_group=1)
SIZES |= dict(first_k_dense_replace=0)
OPTIONS = dict(device="cuda", dtype="bfloat16", kv_cache_tokens=512, max_model_len=512)
OPTIONS |= dict(max_num_seqs=1, max_num_batched_tokens=256, share_gpu=True)


@pytest.fixture(scope="module")
def twins(checkpoint, tmp_path_factory):
    source = checkpoint("deepseek_v3", **SIZES)
    return write_quantized(source, tmp_path_factory.mktemp("twins"), "deepseek")


@pytest.mark.parametrize(
    ("backend", "ep", "stored"),
    [
        pytest.param("triton", 1, True, marks=pytest.mark.gpu),
        pytest.param("deep_gemm", 1, True, marks=DEEP),
        pytest.param("deep_gemm", 2, False, marks=DEEP),
        pytest.param("mega", 1, False, marks=DEEP),
        pytest.param("mega", 2, False, marks=DEEP),
    ],
)
def test_as_near_to_exact_as_the_reference(twins, backend, ep, stored):
    folder, options = (twins[0], {}) if stored else (twins[1], dict(quantization="fp8"))
    (prompt,) = random_prompts(250)
    with LLM(folder, moe_backend=backend, ep=ep, **options, **OPTIONS) as llm:
        sampling = dict(max_tokens=20, ignore_eos=True, logprobs=0, prompt_logprobs=0, seed=0)
        reply = llm.generate(prompt, **sampling).result()
        for rank in llm.status()["ranks"]:
            assert rank["path"]["moe_backend"].startswith(backend)
    tokens = prompt + reply.token_ids
    with Engine(folder, **options) as engine:
        reference = engine.generate([tokens], max_tokens=1, prompt_logprobs=0)[0].prompt_logprobs
    exact = Oracle(twins[1]).scores(tokens)
    bound = 2 * (torch.tensor(reference) - exact).abs().mean()
    error = (torch.tensor(reply.prompt_logprobs[-249:] + reply.logprobs) - exact).abs()
    print(f"{backend} ep={ep}: {error[:-20].mean()}, {error[-20:].mean()}, bound {bound}")
    assert error[:-20].mean() < bound and error[-20:].mean() < bound


@pytest.mark.gpu
def test_precision_is_never_lowered_for_a_back_end(twins):
    with Engine(twins[1], **OPTIONS) as engine:
        assert engine.runner.path["moe_backend"].startswith("triton (DeepGEMM takes")
    with pytest.raises(StartupError, match="mega cannot run: DeepGEMM takes"):
        Engine(twins[1], moe_backend="mega", **OPTIONS)


@pytest.mark.parametrize("ep", [pytest.param(2, marks=DEEP)])
def test_ten_loads_leave_no_memory_behind(twins, ep):
    """Nothing else may use the GPU meanwhile."""
    options = OPTIONS | dict(max_num_batched_tokens=16, quantization="fp8", ep=ep)
    free = []
    with Workers(ep) as pool:
        for _ in range(10):
            with LLM(twins[1], workers=pool, **options) as llm:
                assert llm.generate([5, 6], max_tokens=1).result().token_ids
                assert llm.status()["ranks"][0]["path"]["moe_backend"] == "mega"
            free.append(torch.cuda.mem_get_info()[0])
            print(f"{free[0] - free[-1]} bytes fewer are free than after the first load")
    assert free[0] - free[-1] < 64e6


@pytest.mark.parametrize("failing", ["compiler", "group", "memory"])
def test_teardown_keeps_its_order_past_a_failure(checkpoint, monkeypatch, failing):
    ran = []

    def step(name):
        def run(*_):
            ran.append(name)
            if name == failing:
                raise OSError(name)

        return run

    monkeypatch.setattr("torch.compile", lambda function, **_: function)
    monkeypatch.setattr("torch.compiler.reset", step("compiler"))
    monkeypatch.setattr("aserve.comm.tensor_group.TensorGroup.close", step("group"))
    monkeypatch.setattr("aserve.runner.runner.return_memory", step("memory"))
    runner = Engine(checkpoint("mixtral"), compile=True, kv_cache_tokens=64).runner
    with pytest.raises(OSError, match=failing):
        runner.close()
    runner.close()
    assert ran == ["compiler", "group", "memory"]
    assert not {"executor", "_sharded", "_loader"} & vars(runner).keys()


def test_a_view_that_cannot_be_emptied_spares_no_other():
    memory, broken = SymmetricMemory(None, None), Mock(**{"set_.side_effect": OSError})
    tensors = [torch.ones(3) for _ in range(3)]
    for views, own in ([tensors[0]], tensors[1]), ([broken], tensors[2]):
        memory._held.append((SymmetricBuffer(views, own, multicast=False), None))
    with pytest.raises(OSError):
        memory.close()
    memory.close()
    assert not any(tensor.numel() for tensor in tensors)
