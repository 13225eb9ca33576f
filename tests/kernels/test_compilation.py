import os
import subprocess
import sys

from aserve.kernels.hardware import HOPPER_SHARED_MEMORY


def test_every_kernel_compiles_for_hopper_and_fits():
    """The interpreter accepts much that the compiler does not."""
    run = subprocess.run(
        [sys.executable, "-m", "tests.kernels.compile_for_hopper"],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert run.returncode == 0, run.stderr
    kernels = [line.split() for line in run.stdout.splitlines()]
    names = {name for name, _ in kernels}
    assert {"_prefill", "_decode", "_rope_write", "_draw", "_multiply_mxfp4"} <= names
    assert {"_multiply", "_gemv", "_fused", "_merge_verified", "_propose_ngrams"} <= names
    assert {"_decode_latent", "_rope_queries", "_sigmoid_gate"} <= names
    assert {"_attend_sparse", "_select_entries", "_compress", "_collapse_streams"} <= names
    assert {"_send_tokens", "_barrier", "_return_sums", "_add_sums", "_quantize_blocks"} <= names
    assert all(int(shared) <= HOPPER_SHARED_MEMORY for _, shared in kernels), kernels
