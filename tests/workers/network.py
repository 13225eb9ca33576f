"""Hosts for tests: network namespaces with their own names, on one bridge, with no route out."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.workers.launching import ROOT

ADDRESSES = ["10.77.0.1", "10.77.0.2", "10.77.0.3"]  # they exist only within the namespaces
SSHD = shutil.which("sshd", path="/usr/sbin")


def ip(command):
    return subprocess.run(["ip", *command.split()], check=True, capture_output=True).stdout


def processes_on(*hosts):
    """Only the test starts processes in its namespaces."""
    found = []
    for pid in (pid for host in hosts for pid in ip(f"netns pids {host}").split()):
        with suppress(psutil.Error):
            found.append(psutil.Process(int(pid)))
    return found


def running_on(hosts, *words):
    """The processes there whose command has any of these words."""
    found = []
    for process in processes_on(*hosts):
        with suppress(psutil.Error):
            if any(word in " ".join(process.cmdline()) for word in words):
                found.append(process)
    return found


def kill_all_on(host):
    for process in processes_on(host):
        with suppress(psutil.Error):
            process.kill()


@contextmanager
def network(count):
    """The hosts' names. The first holds the bridge."""
    if os.geteuid() or not shutil.which("ip"):
        pytest.skip("namespaces need root and iproute2")
    names = [f"aserve-{secrets.token_hex(3)}-{end}" for end in "abc"[:count]]
    with ExitStack() as undo:
        for name in names:
            try:
                ip(f"netns add {name}")
            except subprocess.CalledProcessError as error:
                pytest.skip(f"no network namespaces here: {error.stderr}")
            undo.callback(ip, f"netns delete {name}")
            undo.callback(kill_all_on, name)
        ip(f"-n {names[0]} link add name link type bridge")
        for index, name in enumerate(names[1:]):
            ip(f"link add name port{index} netns {names[0]} type veth peer name link netns {name}")
            ip(f"-n {names[0]} link set dev port{index} master link up")
        for name, address in zip(names, ADDRESSES, strict=False):
            ip(f"-n {name} address add {address}/24 dev link")
            ip(f"-n {name} link set dev link up")
            ip(f"-n {name} link set dev lo up")
        yield names


def on(host):
    name_it = f'hostname {host} && exec "$@"'
    return ["ip", "netns", "exec", host, "unshare", "--uts", "sh", "-c", name_it, "sh"]


def start_on(host, *command, **environment):
    quiet = dict(stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    command = [*on(host), *map(str, command)]
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | environment, **quiet)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return outcome


@contextmanager
def ssh_hosts():
    """Two hosts, the second with a real sshd. Also the environment in which to reach it."""
    if not SSHD:
        pytest.skip("sshd is not installed")
    with tempfile.TemporaryDirectory() as scratch, network(2) as names:
        key, known, pid = (Path(scratch, name) for name in ("key", "known", "pid"))
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        known.write_text(f"* {key.with_suffix('.pub').read_text()}")
        settings = f"-oAuthorizedKeysFile={key}.pub -oStrictModes=no -oPidFile={pid}"
        own_folders = "mount -t tmpfs run /run && mkdir /run/sshd && mount -t tmpfs shm /dev/shm"
        sshd = f"{own_folders} && exec {SSHD} -D -f /dev/null -h {key} {settings}"
        with start_on(names[1], "unshare", "--mount", "sh", "-c", sshd) as server:
            try:
                wait_for(pid.exists)
                yield (
                    names,
                    {"ASERVE_SSH": f"ssh -F /dev/null -i {key} -oUserKnownHostsFile={known}"},
                )
            finally:
                server.kill()


@contextmanager
def ray_nodes(count):
    """A Ray cluster with one CPU on each node. Also the environment in which to reach it."""
    if not (ray := shutil.which("ray", path=Path(sys.executable).parent)):
        pytest.skip("Ray is not installed")
    with tempfile.TemporaryDirectory() as scratch, network(count) as names:
        environment = dict(
            RAY_ADDRESS=f"{ADDRESSES[0]}:6379", RAY_TMPDIR=scratch, RAY_USAGE_STATS_ENABLED="0",
            RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(),
        )  # fmt: skip
        for name, address in zip(names, ADDRESSES, strict=False):
            role = ["--head", "--include-dashboard=false"] * (name == names[0])
            role = role or ["--address", environment["RAY_ADDRESS"]]
            sizes = ["--num-cpus=1", "--num-gpus=0", f"--object-store-memory={80 << 20}"]
            start = [ray, "start", *role, "--node-ip-address", address, *sizes]
            assert start_on(name, *start, **environment).wait(120) == 0
        yield names, environment
