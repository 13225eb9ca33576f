"""The interpreter accepts much that the compiler does not, and has no shared memory to outgrow."""

import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import triton

import aserve
from aserve.kernels import hardware
from aserve.kernels.gemm.reference import Matrix
from aserve.kernels.gemm.ring_gemv import fits_ring
from aserve.kernels.suite import choose_kernels

SOURCE = "".join(path.read_text() for path in Path(aserve.__file__).parent.rglob("*.py"))
KERNELS = {*re.findall(r"@(?:triton|gluon)\.jit.*\ndef (\w+)", SOURCE)}
LAUNCHED = KERNELS & {
    *re.findall(r"^ +(?:fitted\()?(\w+)(?:\[.*\]\(|, .*device\)\()", SOURCE, re.M)
}
ONLY_FP8 = [
    "_quantize",
    "_quantize_blocks",
    "_quantize_queries",
    "_copy_contexts",
    "_multiply_by_group",
]
ONLY_HOPPER = {"_prefill_hopper", "_multiply_experts", "_ring_gemv", "_skinny"}
ONLY_HOPPER |= {"_multiply_packed_hopper", "_ring_gemm"}
# Without Hopper's shared memory, cuBLAS and an activation stand in for `_fused`.
UNUSED = {
    "sm_80": {"_fused", *ONLY_FP8, *ONLY_HOPPER},
    "sm_89": {"_fused", *ONLY_HOPPER},
    "sm_90": {"_prefill_latent"},  # at DeepSeek's sizes, `_prefill_hopper` takes its place
    "sm_100": ONLY_HOPPER,
}


def compile_for(card, cases):
    """By outcome, the kernels that had it."""
    run = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_kernels", card, cases],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stderr
    outcomes = defaultdict(set)
    for name, outcome in re.findall(r"^(_\w+) (\w+)", run.stdout, re.M):
        outcomes[outcome].add(name)
    assert not outcomes["overflows"], run.stdout
    return outcomes


@pytest.mark.parametrize("card", ["sm_89", "sm_90"])
@pytest.mark.lengthy
def test_every_kernel_compiles_and_fits(card):
    assert compile_for(card, "EACH_KERNEL")["fits"] == LAUNCHED - UNUSED.get(card, set())


@pytest.mark.parametrize("card", ["sm_80", "sm_100"])
@pytest.mark.lengthy
def test_a_small_step_compiles_for_other_cards_and_fits(card):
    assert compile_for(card, "TIGHTEST")["fits"] == {"_multiply", "_prefill", "_decode"}


@pytest.mark.skipif(not os.environ.get("ASERVE_TEST_SLOW"), reason="set ASERVE_TEST_SLOW=1")
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("card", ["sm_80", "sm_89", "sm_90", "sm_100"])
def test_every_tiling_compiles_and_fits(card):
    assert compile_for(card, "EACH_TILING")["fits"] == LAUNCHED - UNUSED.get(card, set())


@pytest.mark.parametrize(
    ("release", "state"), [("3.6.0", "on"), ("3.7.1", "off (they need Triton 3.6)")]
)
def test_hoppers_kernels_run_only_with_the_gluon_that_they_are_written_in(
    monkeypatch, release, state
):
    monkeypatch.setattr(triton, "__version__", release)
    monkeypatch.setattr(hardware, "card_of", lambda device: hardware.Card((9, 0), 227 << 10, 132))
    kernels = choose_kernels(torch.device("cuda"), torch.bfloat16, compiled=False)
    assert kernels.details == {"hopper_kernels": state}
    weights = torch.zeros(64, 1024, dtype=torch.bfloat16)
    assert fits_ring(weights[:1], Matrix.plain(weights)) == (state == "on")
