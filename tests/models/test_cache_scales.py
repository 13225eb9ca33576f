"""A checkpoint's scales for the FP8 cache."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from aserve import StartupError
from aserve.kernels.attention.reference import Softmax
from aserve.kernels.gemm.reference import FP8
from aserve.kernels.rope.reference import HeadNorms
from tests.engine import Oracle
from tests.kernels.cases import DEVICE, HALF, assert_near, normal, scattered_batch
from tests.kernels.test_matrix import REFERENCE, TRITON
from tests.models.test_quantization import scores
from tests.models.test_transformers import DEVICES, random_prompts

(PROMPT,) = random_prompts(60)


def with_wide_cache(source, folder, scales):
    """The same function, with keys that FP8 would saturate and values that it would lose."""
    tensors = load_file(shutil.copytree(source, folder) / "model.safetensors")
    for block in {name.rsplit(".", 2)[0] for name in tensors if "self_attn" in name}:
        for x, factor in dict(q=2.0**-10, k=2.0**10, v=2.0**-12, o=2.0**12).items():
            tensors[f"{block}.{x}_proj.weight"] *= factor
        tensors |= {f"{block}.{name}": torch.tensor(value) for name, value in scales.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("device", DEVICES)
def test_they_bring_keys_and_values_into_range(checkpoint, tmp_path, device):
    source = checkpoint(initializer_range=0.08)
    options = dict(kv_cache_dtype="fp8", device=device)
    usual, path = scores(source, PROMPT, **options)
    assert path["cache_scales"] == "none"
    written = {
        "compressed-tensors": {"k_scale": [2.0**10], "v_scale": [[[2.0**-13]], [[2.0**-12]]]},
        "modelopt": {"k_proj.k_scale": 2.0**10, "v_proj.v_scale": 2.0**-12},
    }
    for tool, scales in written.items():
        got, path = scores(with_wide_cache(source, tmp_path / tool, scales), PROMPT, **options)
        assert path["cache_scales"] == "the checkpoint's" and (got - usual).abs().mean() < 2e-3
    unscaled, _ = scores(with_wide_cache(source, tmp_path / "none", {}), PROMPT, **options)
    assert (unscaled - usual).abs().mean() > 0.1


def test_a_scale_of_zero_is_refused_only_where_it_would_be_used(checkpoint, tmp_path):
    folder = with_wide_cache(checkpoint(), tmp_path / "zero", {"k_scale": 0.0})
    with pytest.raises(StartupError, match="k_scale is not a positive number"):
        scores(folder, PROMPT, kv_cache_dtype="fp8")
    assert (scores(folder, PROMPT)[0] - Oracle(checkpoint()).scores(PROMPT)).abs().max() < 1e-3


@pytest.mark.parametrize("turned", [32, 16])
def test_the_kernels_apply_them(turned):
    batch, slots = scattered_batch([0, 300], [(100, 31)], 128, 2)
    scales, gain = torch.tensor([0.3, 7.0], device=DEVICE), normal(32)
    norms = HeadNorms(gain, gain, 1e-5, gain) if turned == 16 else None
    caches = normal(1, slots, 2, 2, 32).repeat(2, 1, 1, 1, 1)  # the interpreter misrounds FP8
    for kernels, cache in zip((TRITON, REFERENCE), caches, strict=True):
        qkv = normal(len(batch.slots), 8 * 32)
        queries = kernels.rope_write(qkv, cache, normal(301, turned), norms, batch, scales)
    assert_near(*caches)
    queries, softmax = (queries / 4).to(HALF).contiguous(), Softmax(normal(4), None, scales)
    arguments = cache.to(FP8), 0.2, None, batch, softmax
    assert_near(TRITON.attend(queries, *arguments), REFERENCE.attend(queries.float(), *arguments))
