import json
import random
import sys

import pytest

from aserve import EngineError, Workers
from aserve.comm.pace import PERIOD_VARIABLE, probe_period
from tests.workers.harness import real_load, serving
from tests.workers.launching import launcher, running

# A transport that copies straight from the sender's memory would hide the stall.
NO_SINGLE_COPY = {"MPIR_CVAR_CH4_CMA_ENABLE": "0"}


def outcome(*command, **environment):
    with running(*command, **environment) as process:
        output, errors = process.communicate(timeout=60)
    assert process.returncode == 0, errors
    return json.loads(output), errors


@pytest.mark.parametrize("ranks", [3, 4])
def test_large_messages_move_while_every_device_thread_is_blocked(ranks):
    ring = [*launcher("mpich"), "-n", ranks, sys.executable, "-m", "tests.comm.ring"]
    assert outcome(*ring, "control", **NO_SINGLE_COPY)[0] == [False] * ranks
    assert outcome(*ring, "pump", **NO_SINGLE_COPY)[0] == [True] * ranks


class UnpumpedWorkers(Workers):
    _program = (sys.executable, "-m", "tests.comm.unpumped_rank")


async def test_the_engine_needs_the_pump_for_a_large_plan(checkpoint, monkeypatch):
    """Rank 0 waits in an all-reduce for a rank that has yet to receive the step's plan."""
    monkeypatch.setenv(*next(iter(NO_SINGLE_COPY.items())))
    monkeypatch.setenv("OMPI_MCA_btl_vader_single_copy_mechanism", "none")
    folder = checkpoint(max_position_embeddings=16384, num_hidden_layers=1)
    prompt = random.Random(0).choices(range(128, 259), k=9000)
    load = real_load(folder, tp=2, kv_cache_tokens=10_000, stall_timeout=6)
    async with serving(load, None) as client:
        assert len(await client.generate(prompt, 4)) == 4
    with UnpumpedWorkers(2) as workers:
        async with serving(load, workers) as client:
            assert len(await client.generate(prompt[:9], 4)) == 4  # a small plan is sent at once
            with pytest.raises(EngineError, match=r"No progress .* `compute in step"):
                await client.generate(prompt, 4)


@pytest.mark.parametrize(
    ("written", "milliseconds", "logged"),
    [
        (None, 5, False),
        ("7", 7, False),
        (" 0.5 ", 0.5, False),
        ("abc", 5, True),
        ("nan", 5, True),
        ("inf", 5, True),
        ("0", None, True),
        ("-1", None, True),
        ("0.1", 0.5, True),
        ("5000", 1000, True),
    ],
)
def test_the_probes_period(caplog, written, milliseconds, logged):
    assert probe_period(written) == (milliseconds and milliseconds / 1000)
    assert [record.levelname for record in caplog.records] == ["ERROR"] * logged


@pytest.mark.parametrize(
    ("fault", "period", "probes", "message"),
    [
        ("none", "0", 0, "disables the idle probe"),
        ("thread level", "5", 0, "MPI's thread level is 0"),
        ("failed probe", "5", 1, "a probe failed"),
        ("finalized", "5", 0, "MPI has been finalized"),
    ],
)
def test_a_disarmed_pump_says_so_once_and_messages_still_arrive(fault, period, probes, message):
    command = [sys.executable, "-m", "tests.comm.disarming", fault]
    state, errors = outcome(*command, **{PERIOD_VARIABLE: period})
    assert state == {"probes": probes, "armed": False}
    assert errors.count(message) == 1


def test_an_armed_pump_probes_until_it_retires():
    state, errors = outcome(sys.executable, "-m", "tests.comm.disarming", "none")
    assert state["armed"] and state["probes"] > 1 and not errors
