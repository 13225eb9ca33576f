import sys

import pytest

from aserve import LLM, Workers


class FaultingWorkers(Workers):
    _program = (sys.executable, "-m", "tests.llm.faulting_rank")


@pytest.mark.gpu
def test_an_illegal_memory_access_costs_only_a_pause(checkpoint, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FAULT_MARKER", str(tmp_path / "faulted"))
    options = dict(device="cuda", dtype="float32", kv_cache_tokens=2048, max_num_seqs=8)

    def replies(llm):
        streams = [llm.generate("Hello", seed=n, max_tokens=50, ignore_eos=True) for n in range(4)]
        return [[token.id for token in stream] for stream in streams]

    with FaultingWorkers(1) as pool, LLM(checkpoint(), workers=pool, **options) as llm:
        through_the_fault = replies(llm)
        assert llm.status()["restarts"] == 1 and "illegal memory access" in caplog.text
        assert through_the_fault == replies(llm)
