"""Ranks on two hosts: network namespaces with their own host names, joined by one link."""

import json
import subprocess
import sys

import pytest

from aserve import LLM
from aserve.comm.hosts import HostInfo, thread_share
from tests.workers.launching import family, launcher, running, survivors
from tests.workers.network import ADDRESSES, network, on

PROMPT = list(range(3, 259)) * 2
ASK = """
import json, sys, time, urllib.request
def call(route, body=None):
    data = body and body.encode()
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request("http://127.0.0.1:8000" + route, data, headers)
    return json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
def sent():
    return int(open("/sys/class/net/link/statistics/tx_bytes").read())
before = sent()
text = call("/v1/completions", sys.argv[1])["choices"][0]["text"]
print(json.dumps({"text": text, "bytes": sent() - before, "ranks": call("/status")["ranks"]}))
"""


@pytest.fixture
def hosts():
    with network(2) as names:
        yield names


def test_two_hosts_serve_one_model(hosts, checkpoint, tmp_path):
    folder = checkpoint()
    with LLM(folder, device="cpu", dtype="float32") as llm:
        expected = llm.generate(PROMPT, max_tokens=8, temperature=0).result().text
    agent = tmp_path / "agent"  # in the place of ssh
    enter = f"ip netns exec {hosts[1]} unshare --uts"
    agent.write_text(f'#!/bin/sh\nshift\nexec {enter} sh -c "hostname {hosts[1]}; $*"\n')
    agent.chmod(0o755)
    mpiexec = [*on(hosts[0]), *launcher("openmpi"), "--bind-to", "none", "-n", 2]
    mpiexec += ["--host", ",".join(ADDRESSES[:2]), "--mca", "plm_rsh_agent", agent]
    mpiexec += ["--mca", "pml", "ob1", "--mca", "btl", "tcp,self"]
    serve = ["serve", folder, "--pp", 2, "--device", "cpu", "--dtype", "float32"]
    with running(*mpiexec, sys.executable, "-m", "aserve", *serve) as server:
        log = []
        while "Serving at" not in (line := server.stderr.readline()):
            assert line, "".join(log)
            log.append(line)
        processes = family(server)
        body = json.dumps(dict(model=str(folder), prompt=PROMPT, max_tokens=8, temperature=0))
        asked = subprocess.check_output(
            [*on(hosts[0]), sys.executable, "-c", ASK, body], timeout=60
        )
        answer = json.loads(asked)
        server.terminate()
        assert not survivors(processes, 15)
    assert answer["text"] == expected
    assert [rank["host"] for rank in answer["ranks"]] == hosts
    assert answer["bytes"] > len(PROMPT) * 64 * 4  # the prompt's activations


def test_ranks_divide_only_the_cores_that_they_share():
    def info(host, *cores):
        return HostInfo(host, frozenset(cores), None)

    hosts = [info("a", *range(8)), info("a", *range(8)), info("a", 8, 9), info("b", *range(8))]
    assert [thread_share(hosts, rank, 16) for rank in range(4)] == [4, 4, 2, 8]
    assert thread_share([info("a", 0)] * 3, 0, 16) == 1
