import gc
import os
import signal
from collections import Counter

import pytest
import torch

from aserve import Workers
from tests.chat_model import fetch_chat_model
from tests.checkpoints import write_checkpoint

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
if "PYTEST_XDIST_WORKER" in os.environ:  # OpenMP's threads spin, which starves the other worker
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
# A shell starts a background job with Ctrl-C ignored, which the tests' children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Without bytecode, each of the tests' hundreds of child processes compiles aserve's sources again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

_pool_files = set()  # those whose tests take `pool`
_pool = None


def pytest_configure(config):
    config.option.loadscopereorder = False  # or xdist would undo the order of files that follows


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Files that share the pool run together. Then come those of few tests, which are the slow
    ones, so that two workers end on quick tests and at about the same time."""
    tests = Counter(item.path for item in items)
    takers = (item for item in items if "pool" in item.fixturenames)
    _pool_files.update(item.path for item in takers if not hasattr(item.module, "pool"))
    items.sort(key=lambda item: (item.path not in _pool_files, tests[item.path], item.path))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(nextitem):
    global _pool
    try:
        return (yield)
    finally:
        if _pool is not None and (nextitem is None or nextitem.path not in _pool_files):
            _pool.close()  # idle ranks poll, and hold memory
            _pool = None
        # Closing an engine collects garbage, which would walk torch and transformers every time.
        gc.collect()
        gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="module")
def pool():
    """Four ranks. Each takes seconds to import torch, so consecutive files share them."""
    global _pool
    _pool = _pool or Workers(4)
    return _pool


@pytest.fixture
def patient_masks(monkeypatch):
    """No mask of an `Engine` is late, so that its steps do not depend on the machine's load."""
    monkeypatch.setattr("aserve.runner.masks._WAIT", 200)
    monkeypatch.setattr("aserve.runner.masks._WAIT_ALONE", 200)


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
def smollm(tmp_path_factory):
    return fetch_chat_model(tmp_path_factory.mktemp("smollm"))
