"""What makes the pause after a failure short."""

import os
import signal

import psutil
import pytest

from aserve import LLM
from aserve.core.errors import StartupError
from tests.workers.launching import survivors

OPTIONS = dict(dtype="float32", kv_cache_tokens=4096, max_num_seqs=8, max_num_batched_tokens=256)


def rank_processes():
    children = psutil.Process().children()
    return {p for p in children if p.status() != "zombie" and "aserve.loop" in p.cmdline()}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_spare_rank_takes_over_and_no_reply_changes(checkpoint, monkeypatch, device):
    def streams():
        sizes = [(3, 30), (40, 20), (150, 10), (90, 25)]  # they need graphs of several sizes
        return [llm.generate([7] * n, seed=n, max_tokens=m, ignore_eos=True) for n, m in sizes]

    if device == "cpu":
        monkeypatch.setenv("ASERVE_SPARE_RANKS", "1")
    others = rank_processes()
    with LLM(checkpoint(), device=device, **OPTIONS) as llm:
        expected = [stream.result().token_ids for stream in streams()]
        (first,) = llm.status()["ranks"]
        (spare,) = {each.pid for each in rank_processes() - others} - {first["pid"]}
        os.kill(first["pid"], signal.SIGSTOP)
        running = streams()
        os.kill(first["pid"], signal.SIGKILL)
        assert [stream.result().token_ids for stream in running] == expected
        (second,) = llm.status()["ranks"]
        assert (second["pid"], second["path"], llm.status()["restarts"]) == (
            spare,
            first["path"],
            1,
        )
        processes = rank_processes() - others
        assert len(processes) == 2  # with the next spare
    assert not survivors(processes, 0)


def test_a_malformed_setting_is_refused(checkpoint, monkeypatch):
    monkeypatch.setenv("ASERVE_SPARE_RANKS", "2")
    with pytest.raises(StartupError, match="must be 0 or 1"), LLM(checkpoint()):
        pass
