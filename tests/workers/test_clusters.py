"""Ranks that aserve itself starts on other hosts, by ssh and by Ray."""

import asyncio
import json
import os
import random
import signal
import socket
import sys

import pytest

from aserve import LLM
from aserve.core.errors import RequestError, StartupError
from aserve.core.launchers import PLACE_VARIABLE, place_on_host
from aserve.workers.host_list import host_of_each_rank, host_shares
from aserve.workers.pool import Workers, launch_workers
from tests.workers.harness import ToyWorkers, living, toy_load
from tests.workers.launching import running
from tests.workers.network import ADDRESSES, on, ray_nodes, running_on, ssh_hosts, wait_for

OURS = "toy_rank", "aserve.workers.keeper", "hydra"


def frontend_on(host, environment, **options):
    command = [sys.executable, "-m", "tests.workers.cluster_frontend", json.dumps(options)]
    return running(*on(host), *command, **environment)


def said(frontend):
    """Ray prints lines of its own."""
    while not (line := frontend.stdout.readline()).startswith(("{", '"')):
        assert line, frontend.stderr.read()
    return json.loads(line)


@pytest.fixture(scope="module")
def reached():
    with ssh_hosts() as hosts:
        yield hosts


def replace_a_rank_then_kill_the_frontend(frontend, hosts, placed):
    served = said(frontend)
    assert served["right"] and served["hosts"] == placed
    old = running_on(hosts, *OURS)
    os.kill(served["pids"][-1], signal.SIGSTOP)  # from now on it can notice nothing by itself
    os.kill(served["pids"][0], signal.SIGKILL)
    assert "The ranks have ended" in said(frontend)
    served = said(frontend)
    assert served["right"] and served["hosts"] == placed
    assert not living(each.pid for each in old)
    os.kill(served["pids"][0], signal.SIGSTOP)
    frontend.kill()
    wait_for(lambda: not running_on(hosts, *OURS), 30)


def test_ranks_by_ssh_are_replaced_and_leave_nothing(reached):
    hosts, environment = reached
    places = f"{ADDRESSES[1]},{ADDRESSES[0]}"  # so that rank 0 is not beside its frontend
    with frontend_on(hosts[0], environment, pp=2, hosts=places) as frontend:
        replace_a_rank_then_kill_the_frontend(frontend, hosts, hosts[::-1])


def test_ranks_by_ray_are_replaced_and_leave_nothing():
    with (
        ray_nodes(1) as (hosts, environment),
        frontend_on(hosts[0], environment, distributed_executor_backend="ray") as frontend,
    ):
        replace_a_rank_then_kill_the_frontend(frontend, hosts, hosts)


@pytest.mark.skipif(not os.environ.get("ASERVE_TEST_SLOW"), reason="set ASERVE_TEST_SLOW=1")
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("way", "restarts"), [("ssh", 20), ("ray", 21)])
def test_twenty_kills_change_no_reply(way, restarts):
    with running(sys.executable, "-m", "tests.workers.cluster_drills", way) as drill:
        output, errors = drill.communicate()
    assert drill.returncode == 0, errors
    results = json.loads(output[output.index("{\n") :])
    assert results["restarts"] == restarts and results["replies"] >= 16
    assert [results[key] for key in ("changed", "strays", "left_at_exit", "exit_status")] == [0] * 4


@pytest.mark.parametrize(
    ("host", "ssh", "message"),
    [
        (ADDRESSES[1], "{} -p 23", f"the command on {ADDRESSES[1]} ended with status 255"),
        (ADDRESSES[1], "no-such-ssh", "Check ASERVE_SSH"),
        ("10.78.0.1", "{}", "hosts names 10.78.0.1, which cannot be reached"),
    ],
)
def test_a_host_that_cannot_be_reached_is_named(reached, host, ssh, message):
    hosts, environment = reached
    environment = {"ASERVE_SSH": ssh.format(environment["ASERVE_SSH"])}
    with frontend_on(hosts[0], environment, pp=2, hosts=f"{ADDRESSES[0]},{host}") as frontend:
        assert message in frontend.communicate(timeout=60)[1]
    assert not running_on(hosts, *OURS)


async def test_a_caller_without_the_secret_is_not_taken_for_rank_0(monkeypatch):
    monkeypatch.setattr(Workers, "_program", ToyWorkers._program)
    load = toy_load(hosts="127.0.0.1")

    async def call_first():
        while (listener := workers._launchers[0]._listener) is None:  # noqa: ASYNC110
            await asyncio.sleep(0)
        silent, wrong = (socket.create_connection(listener.getsockname()) for _ in range(2))
        wrong.sendall(b"0" * 32)
        return silent, wrong

    with launch_workers(load.options) as workers:
        calling = asyncio.create_task(call_first())
        connection = await workers._launchers[0].connect()
        rank_0 = connection.getpeername()
    silent, wrong = await calling
    with silent, wrong:
        assert rank_0 not in (silent.getsockname(), wrong.getsockname())
        assert silent.recv(1) == b""
        with pytest.raises(ConnectionResetError):
            wrong.recv(1)


def test_every_rank_gets_a_place_of_its_own(monkeypatch):
    chance = random.Random(0)
    for _ in range(200):
        size, replicas = chance.randint(1, 6), chance.randint(1, 4)
        names = sorted(chance.choices("abcd", k=size * replicas))
        text = ", ".join(f"{name.upper()}:{names.count(name)}" for name in dict.fromkeys(names))
        assert host_of_each_rank(text + ",", len(names)) == names
        places = []
        for replica in range(replicas):
            for share in host_shares(names, range(replica * size, (replica + 1) * size)):
                monkeypatch.setenv(PLACE_VARIABLE, f"{share.first},{share.total}")
                first, total = place_on_host(replica, replicas, share.ranks)
                assert total == names.count(share.name)
                places += [(share.name, first + rank) for rank in range(share.ranks)]
        assert places == [(name, names[:rank].count(name)) for rank, name in enumerate(names)]


@pytest.mark.parametrize(
    ("hosts", "message"),
    [
        ("", "places for 0 ranks"),
        ("a:8,b:8", "places for 16 ranks, and this layout has 4"),
        ("a,b,c", "places for 3 ranks"),
        ("a:2,A:2", "twice"),
        *((text, "as in a:8,b:8") for text in ("a:0", "a:x", "-v:4", "a;b:4", "me@a:4")),
    ],
)
def test_a_list_that_does_not_fit_is_refused(hosts, message):
    with pytest.raises(StartupError, match=message):
        host_of_each_rank(hosts, 4)


def test_only_one_thing_may_place_the_ranks(checkpoint, monkeypatch):
    with pytest.raises(RequestError, match="Ray chooses the hosts"):
        LLM(checkpoint(), hosts="127.0.0.1", distributed_executor_backend="ray")
    with ToyWorkers(1) as pool, pytest.raises(StartupError, match="already placed"):
        LLM(checkpoint(), hosts="127.0.0.1", workers=pool).__enter__()
    monkeypatch.setenv("PMI_SIZE", "1")
    with pytest.raises(StartupError, match="without mpiexec or srun"):
        launch_workers(toy_load(hosts="127.0.0.1").options)
