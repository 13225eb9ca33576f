"""Every way to start ranks, and every way for their frontend to go."""

import json
import os
import signal
import sys
import time

import pytest

from aserve.core.errors import StartupError
from aserve.core.launchers import launched_size
from aserve.workers.pool import Workers
from tests.workers.harness import ToyWorkers, serving, toy_load
from tests.workers.launching import family, launcher, running, survivors

FRONTEND = [sys.executable, "-m", "tests.workers.toy_frontend"]


def first_line(process):
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return json.loads(line)


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_a_script_starts_its_own_ranks_and_ends_in_silence(mpi):
    with running(*FRONTEND, 3, ASERVE_MPIEXEC=launcher(mpi)[0]) as frontend:
        output, errors = frontend.communicate(timeout=90)
    assert (frontend.returncode, errors) == (0, "")
    assert json.loads(output)["right"]


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_the_launchers_own_processes_become_the_ranks(mpi):
    with running(*launcher(mpi), "-n", 2, *FRONTEND, 2, "linger") as mpiexec:
        served = first_line(mpiexec)
        processes = family(mpiexec)
        ranks = [each for each in processes if "tests.workers.toy_rank" in each.cmdline()]
        assert served["right"] and {each.pid for each in ranks} == set(served["pids"])
        (frontend,) = (child for rank in ranks for child in rank.children())
        assert frontend.ppid() == served["pids"][0]
        os.kill(served["pids"][0], signal.SIGINT)
        assert mpiexec.communicate(timeout=30) == ("interrupted\n", "")
        assert mpiexec.returncode == 0 and not survivors(processes, 5)


def test_a_stall_under_a_launcher_ends_everything_with_an_error():
    with running(*launcher("mpich"), "-n", 2, *FRONTEND, 2, "linger") as mpiexec:
        pid = first_line(mpiexec)["pids"][0]
        processes = family(mpiexec)
        os.kill(pid, signal.SIGSTOP)
        _, errors = mpiexec.communicate(timeout=60)
        assert mpiexec.returncode != 0 and not survivors(processes, 5)
    assert f"rank 0 (pid {pid}) has not answered" in errors


def test_a_world_of_the_wrong_size_is_an_error():
    with running(*launcher("mpich"), "-n", 2, *FRONTEND, 3) as mpiexec:
        _, errors = mpiexec.communicate(timeout=60)
    assert mpiexec.returncode != 0
    assert errors.count("The launcher started 2 ranks, and this layout needs 3") == 1


def test_the_wrong_mpi_library_gives_an_error_and_no_lone_servers():
    launcher("openmpi")
    with running(
        *launcher("mpich"), "-n", 2, *FRONTEND, 2, MPI4PY_LIBMPI="libmpi.so.40"
    ) as mpiexec:
        output, errors = mpiexec.communicate(timeout=60)
    assert mpiexec.returncode != 0 and "right" not in output
    assert "2 ranks were launched, but Open MPI sees a world of 1" in errors


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("moment", ["starting", "serving"])
def test_sigkill_to_the_front_leaves_no_process(ranks, moment):
    with running(*FRONTEND, ranks, "linger") as frontend:
        if moment == "serving":
            first_line(frontend)
        while len(processes := family(frontend)) < 2 * ranks:
            assert frontend.poll() is None
            time.sleep(0.01)
        frontend.kill()
        assert not survivors(processes, 5)


def test_ctrl_c_is_clean():
    with running(*FRONTEND, 2, "linger") as frontend:
        first_line(frontend)
        processes = family(frontend)
        os.killpg(frontend.pid, signal.SIGINT)  # as a terminal does
        assert frontend.communicate(timeout=30) == ("interrupted\n", "")
        assert not survivors(processes, 0)


def test_a_launcher_that_is_missing_is_named(monkeypatch):
    monkeypatch.setenv("ASERVE_MPIEXEC", "no-such-mpiexec")
    with pytest.raises(StartupError, match="no-such-mpiexec was not found"):
        Workers(2)


@pytest.mark.parametrize(
    ("script", "message"), [("exit 3", "exited with status 3"), ("sleep 600", "MPI did not start")]
)
async def test_a_launcher_that_fails_or_hangs_gives_an_error(
    monkeypatch, tmp_path, script, message
):
    mpiexec = tmp_path / "mpiexec"
    mpiexec.write_text(f"#!/bin/sh\n{script}\n")
    mpiexec.chmod(0o755)
    monkeypatch.setenv("ASERVE_MPIEXEC", str(mpiexec))
    monkeypatch.setattr("aserve.workers.launcher._CONNECT_SECONDS", 1.0)
    with ToyWorkers(2) as workers, pytest.raises(StartupError, match=message):
        async with serving(toy_load(pp=2), workers):
            pass


@pytest.mark.parametrize(
    ("environment", "size"),
    [
        ({}, None),
        ({"PMI_SIZE": "1"}, 1),
        ({"SLURM_NTASKS": "8"}, None),  # a batch script, before any srun
        ({"SLURM_STEP_NUM_TASKS": "1"}, None),
        ({"SLURM_STEP_NUM_TASKS": "4"}, 4),
        ({"SLURM_STEP_NUM_TASKS": "2", "OMPI_COMM_WORLD_SIZE": "8"}, 8),
    ],
)
def test_what_counts_as_a_launched_world(monkeypatch, environment, size):
    monkeypatch.setattr(os, "environ", environment)
    assert launched_size() == size


@pytest.mark.parametrize("size", [0, -1, 1.5, "2", True])
def test_a_pool_needs_a_number_of_ranks(size):
    with pytest.raises(ValueError, match="number of ranks"):
        Workers(size)
