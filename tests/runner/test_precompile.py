"""With a cold cache, Triton's kernels are compiled side by side before the first step."""

import json
import os
import subprocess
import sys
import threading
from typing import NamedTuple

import pytest

from tests.engine import Engine, Oracle


class Outcome(NamedTuple):
    said: str
    rehearsals: int
    compiled: list  # the value, the stages, and whether it was on the pool
    garbage: bool
    error: str


def run(case, cache):
    child = subprocess.run(
        [sys.executable, "-m", "tests.runner.precompile_cases", case],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)},
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stderr
    return Outcome(*json.loads(child.stdout))


@pytest.mark.lengthy
def test_only_a_cold_cache_on_some_rank_makes_a_rehearsal(tmp_path):
    cold, warm, peer = (run(case, tmp_path) for case in ("plain", "plain", "cold peer"))
    assert cold.said.startswith("3 kernels on ") and not cold.garbage
    assert cold.compiled == [[value, 3, True] for value in range(3)]
    assert (cold.rehearsals, warm.rehearsals, peer.rehearsals) == (1, 0, 1)
    assert warm.said == peer.said == "cached"


@pytest.mark.lengthy
def test_a_small_card_gets_the_stages_that_fit_and_a_broken_kernel_raises_at_its_launch(tmp_path):
    outcome = run("small card, broken", tmp_path)
    assert [1, 2, True] in outcome.compiled and [1, 1, True] not in outcome.compiled
    assert "negative value" in outcome.error


@pytest.mark.gpu
def test_a_cold_start_compiles_nothing_on_the_device_thread(checkpoint, monkeypatch, tmp_path):
    import triton

    serial, own = [], threading.current_thread()

    def note(*, fn, **_):
        if threading.current_thread() is own:
            serial.append(fn.name)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", note)
    folder, prompt = checkpoint(intermediate_size=520), [*range(10, 90)]  # as in no other test
    with Engine(folder, device="cuda", kv_cache_tokens=8192) as engine:
        assert " kernels on " in engine.runner.path["compilation"] and serial == []
        Oracle(folder).check_greedy(prompt, *engine.generate([prompt]))
