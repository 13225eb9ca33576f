"""Ranks on two hosts: network namespaces with their own host names, joined by one link."""

import json
import os
import secrets
import shutil
import subprocess
import sys

import pytest

from aserve import LLM
from aserve.comm.hosts import HostInfo, thread_share
from tests.workers.launching import family, launcher, running, survivors

ADDRESSES = ["10.77.0.1", "10.77.0.2"]  # they exist only within the namespaces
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


def ip(command):
    subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@pytest.fixture
def hosts():
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("namespaces need root and iproute2")
    names, made = [f"aserve-{secrets.token_hex(3)}-{end}" for end in "ab"], []
    try:
        for name in names:
            try:
                ip(f"netns add {name}")
            except subprocess.CalledProcessError as error:
                pytest.skip(f"no network namespaces here: {error.stderr}")
            made.append(name)
        ip(f"link add name link netns {names[0]} type veth peer name link netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip(f"-n {name} address add {address}/24 dev link")
            ip(f"-n {name} link set dev link up")
            ip(f"-n {name} link set dev lo up")
        yield names
    finally:
        for name in made:
            ip(f"netns delete {name}")


def on(host):
    name_it = f'hostname {host} && exec "$@"'
    return ["ip", "netns", "exec", host, "unshare", "--uts", "sh", "-c", name_it, "sh"]


def test_two_hosts_serve_one_model(hosts, checkpoint, tmp_path):
    folder = checkpoint()
    with LLM(folder, device="cpu", dtype="float32") as llm:
        expected = llm.generate(PROMPT, max_tokens=8, temperature=0).result().text
    agent = tmp_path / "agent"  # in the place of ssh
    enter = f"ip netns exec {hosts[1]} unshare --uts"
    agent.write_text(f'#!/bin/sh\nshift\nexec {enter} sh -c "hostname {hosts[1]}; $*"\n')
    agent.chmod(0o755)
    mpiexec = [*on(hosts[0]), *launcher("openmpi"), "--bind-to", "none", "-n", 2]
    mpiexec += ["--host", ",".join(ADDRESSES), "--mca", "plm_rsh_agent", agent]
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
