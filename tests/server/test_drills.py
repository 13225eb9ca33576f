"""Short runs of the drills."""

from tests.server.drills import conduct, faults, soak


async def test_faults_change_no_reply(checkpoint, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    results = await conduct(faults, checkpoint(), ["--device=cpu"], count=2)
    assert results["restarts"] == 2 and results["replies"] >= 16
    assert (results["changed"], results["strays"], results["exit_status"]) == (0, 0, 0)


async def test_aborts_and_preemptions_leave_every_page_free(checkpoint, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    results = await conduct(soak, checkpoint(), ["--device=cpu", "--kv-cache-tokens=1024"], count=3)
    assert results["left"] and results["preemptions"]
    assert (results["running"], results["waiting"], results["restarts"]) == (0, 0, 0)
