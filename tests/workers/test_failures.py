"""Ranks that die, stop or hang are named, ended and replaced."""

import asyncio
import os
import signal

import psutil
import pytest

from aserve.core.errors import EngineError, StartupError
from aserve.core.messages import Report
from aserve.core.options import Options
from aserve.workers.watchdog import Watchdog
from tests.workers.harness import ToyWorkers, living, real_load, serving, toy_load
from tests.workers.toy_rank import expected_reply


@pytest.fixture(scope="module")
def pools():
    with ToyWorkers(1) as one, ToyWorkers(2) as two:
        yield {1: one, 2: two}


async def fail(workers, script=None, strike=lambda pids: None):
    """The error that a fault gives. Whatever it was, nothing may be left of the ranks."""
    async with serving(toy_load(script, pp=workers.size, stall_timeout=2), workers) as client:
        assert await client.generate([1], 2) == expected_reply([1], 2, workers.size)
        processes = [*client.pids, workers._launchers[0]._child.pid]
        mapped = {part.path for pid in client.pids for part in psutil.Process(pid).memory_maps()}
        strike(client.pids)
        with pytest.raises(EngineError) as error:
            await client.generate([2], 10_000)
    assert not any(map(psutil.pid_exists, processes))
    assert not mapped & {f"/dev/shm/{name}" for name in os.listdir("/dev/shm")}
    return str(error.value)


@pytest.mark.parametrize(
    ("size", "rank", "number", "message"),
    [
        (1, 0, signal.SIGKILL, "rank 0 was ended by signal 9"),
        (2, 1, signal.SIGKILL, "rank 1 (pid {pid}) crashed or was killed"),
        (2, 1, signal.SIGSTOP, "rank 1 (pid {pid}) has not answered"),
        (2, 0, signal.SIGSTOP, "rank 0 (pid {pid}) has not answered"),
    ],
)
async def test_a_signalled_rank_is_named(pools, size, rank, number, message):
    struck = []

    def strike(pids):
        struck.append(pids[rank])
        os.kill(pids[rank], number)

    error = await fail(pools[size], strike=strike)
    assert message.format(pid=struck[0]) in error


async def test_a_blocked_device_thread_is_diagnosed_once_with_stacks(pools, caplog):
    error = await fail(pools[2], {"rank": 0, "step": 5, "fault": "block"})
    assert "has been at `compute in step 5`" in error
    assert "has been at `receive from rank 0 in step 5`" in error
    (record,) = caplog.records
    assert error in record.message and "time.sleep(3600)" in record.message


async def test_a_wait_that_spins_on_a_hung_kernel_is_a_stall(pools):
    script = {"rank": 0, "step": 5, "fault": "spin", "asynchronous": True}
    assert "`wait for the GPU in step 5`" in await fail(pools[1], script)


async def test_a_native_call_that_keeps_the_gil_is_a_stall(capfd):
    with ToyWorkers(1) as workers:
        assert "has not answered" in await fail(workers, {"rank": 0, "step": 5, "fault": "hold"})
    assert "in hold_gil" in capfd.readouterr().err


async def test_an_error_in_a_step_arrives_with_its_traceback(pools, caplog):
    error = await fail(pools[2], {"rank": 1, "step": 5, "fault": "raise"})
    assert error == "Rank 1 failed: ZeroDivisionError: a bug"
    assert "in suffer" in caplog.text


@pytest.mark.parametrize(
    ("name", "rank"),
    [("pump_mpi", 1), ("run_steps", 0), ("relay_samples", 1), ("stream_tokens", 0)],
)
async def test_an_error_in_any_coroutine_has_the_same_fate(monkeypatch, caplog, name, rank):
    monkeypatch.setenv("TOY_BROKEN", f"{name} {rank}")
    with ToyWorkers(2) as workers:
        async with serving(toy_load(pp=2), workers) as client:
            with pytest.raises(EngineError) as error:
                await client.generate([1], 100_000)
        assert not living(client.pids)
    assert str(error.value) == f"Rank {rank} failed: ZeroDivisionError: a bug in {name}"
    assert "in broken" in caplog.text


async def test_a_panic_in_a_native_library_is_an_error_and_no_stall(pools):
    error = await fail(pools[1], {"rank": 0, "step": 5, "fault": "panic"})
    assert error == "Rank 0 failed: BaseException: a native library's panic"


async def test_no_step_follows_one_that_failed(pools, tmp_path):
    diary = tmp_path / "diary"
    script = {"rank": 0, "step": 0, "fault": "raise", "diary": str(diary)}
    async with serving(toy_load(script, pp=2, max_num_batched_tokens=4), pools[2]) as client:
        with pytest.raises(EngineError, match="a bug"):
            await client.generate([1] * 16, 2)
        await asyncio.sleep(0.2)
    assert not diary.exists()


async def test_a_long_computation_is_no_stall(pools):
    script = {"rank": 0, "step": 0, "fault": "spin", "seconds": 3}
    async with serving(toy_load(script, pp=2, stall_timeout=1.5), pools[2]) as client:
        assert await client.generate([1], 2) == expected_reply([1], 2, 2)


async def test_a_rank_that_exits_while_it_starts_is_named(pools):
    with pytest.raises(StartupError, match=r"rank 1 .* crashed"):
        async with serving(toy_load({"rank": 1, "step": "load", "fault": "exit"}, pp=2), pools[2]):
            pass


async def test_ranks_that_could_not_free_a_model_get_no_other(pools):
    script = {"rank": 0, "step": "close", "fault": "raise"}
    async with serving(toy_load(script), pools[1]) as client:
        pass
    assert not living(client.pids)


def report(rank, activity="", advanced=False):
    return Report(
        rank=rank, pid=1, activity=activity, activity_seconds=0, advanced=advanced, busy_seconds=0
    )


@pytest.mark.parametrize(
    ("reports", "serving", "seconds"),
    [
        ([report(0), report(1)], True, None),
        ([report(0, "compute", advanced=True), report(1, "receive")], True, None),
        ([report(0, "wait for a result"), report(1)], True, 4),
        ([report(0, "compute", advanced=True)], True, 4),
        ([report(0, "start-up"), report(1, "start-up")], False, 120),
    ],
)
def test_when_the_watchdog_calls_a_stall(reports, serving, seconds):
    watchdog = Watchdog(Options(pp=2, stall_timeout=4))
    watchdog.serving = serving

    def stalled():
        for each in reports:
            watchdog.hear(each)
        return watchdog.tick()

    assert next((tick * watchdog.period for tick in range(1000) if stalled()), None) == seconds


async def test_a_rank_that_only_lost_its_peer_is_not_blamed(checkpoint, caplog):
    load = real_load(checkpoint(), pp=3, kv_cache_tokens=1024)
    async with serving(load, None) as client:
        request = client.submit([1], 200)
        await client.until(lambda: len(client.tokens[request]) > 5)
        os.kill(client.pids[1], signal.SIGKILL)
        error = await client.deployment.failure()
    assert f"rank 1 (pid {client.pids[1]}) crashed or was killed" in str(error)
    assert "Traceback" not in caplog.text
