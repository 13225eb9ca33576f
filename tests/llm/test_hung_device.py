import sys

import psutil
import pytest

from aserve import LLM, Workers


class HangingWorkers(Workers):
    _program = (sys.executable, "-m", "tests.llm.hanging_rank")


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "speculative": "ngram"}], ids=["one", "tp2"])
def test_a_device_thread_that_blocks_for_ever_costs_only_a_pause(
    layout, checkpoint, tmp_path, monkeypatch, caplog
):
    monkeypatch.setenv("VICTIM_FILE", str(tmp_path / "victim"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    options = dict(device="cpu", dtype="float32", kv_cache_tokens=2048, stall_timeout=4, **layout)
    pattern = {"type": "regex", "regex": "([a-z]{3},){20}"}

    def replies(llm):
        kinds = [{"temperature": 0}, {}, {"response_format": pattern}]
        streams = [llm.generate("Hi", seed=1, max_tokens=50, ignore_eos=True, **k) for k in kinds]
        return [[token.id for token in stream] for stream in streams]

    with (
        HangingWorkers(layout.get("tp", 1)) as pool,
        LLM(checkpoint(), workers=pool, **options) as llm,
    ):
        victim = llm.status()["ranks"][-1]
        (tmp_path / "victim").write_text(str(victim["pid"]))
        through_the_stall = replies(llm)
        assert llm.status()["restarts"] == 1 and not psutil.pid_exists(victim["pid"])
        assert through_the_stall == replies(llm)
    assert f"(pid {victim['pid']}) has been at `compute in step 10`" in caplog.text
    assert caplog.text.count("in hung_kernel") == 1
