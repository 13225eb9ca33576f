import os
import signal
from pathlib import Path

import pytest
import torch

from tests.checkpoints import SMOLLM, write_checkpoint

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
if "PYTEST_XDIST_WORKER" in os.environ:  # OpenMP's threads spin, which starves the other worker
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
# A shell starts a background job with Ctrl-C ignored, which the tests' children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """`checkpoint("qwen3", head_dim=32)` is the folder of a small random model. Do not alter it."""
    folders = {}

    def build(family="llama", **config):
        key = repr((family, config))
        if key not in folders:
            folders[key] = write_checkpoint(
                tmp_path_factory.mktemp(family.replace("/", "-")), family, **config
            )
        return folders[key]

    return build


@pytest.fixture(scope="session")
def smollm():
    """The folder of a real chat model. ASERVE_TEST_SMOLLM names a copy, for offline machines."""
    from huggingface_hub import snapshot_download

    files = ["*.json", "model.safetensors"]
    return Path(
        os.environ.get("ASERVE_TEST_SMOLLM") or snapshot_download(SMOLLM, allow_patterns=files)
    )
