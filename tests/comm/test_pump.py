import json
import sys

import pytest

from aserve.comm.pace import PERIOD_VARIABLE, probe_period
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
