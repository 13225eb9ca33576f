"""Starting programs as users do, and ending whatever they leave."""

import os
import subprocess
import sysconfig
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from shutil import which

import psutil
import pytest

from tests.workers.harness import living

ROOT = Path(__file__).parents[2]
LAUNCHERS = {
    "mpich": [which("mpiexec.hydra", path=sysconfig.get_path("scripts"))],
    "openmpi": [which("mpiexec.openmpi"), "--allow-run-as-root", "--oversubscribe"],
}


def launcher(name):
    if LAUNCHERS[name][0] is None:
        pytest.skip(f"{name} is not installed")
    return LAUNCHERS[name]


@contextmanager
def running(*command, **environment):
    process = subprocess.Popen(
        list(map(str, command)),
        cwd=ROOT,
        env=os.environ | environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    with process:
        try:
            yield process
        finally:
            for each in family(process):
                with suppress(psutil.Error):
                    each.kill()


def family(process):
    if process.poll() is not None:
        return []
    head = psutil.Process(process.pid)
    return [head, *head.children(recursive=True)]


def survivors(processes, seconds):
    """Those that still live after `seconds`. They are then killed."""
    deadline = time.monotonic() + seconds
    while (left := living(each.pid for each in processes)) and time.monotonic() < deadline:
        time.sleep(0.02)
    for each in processes:
        with suppress(psutil.Error):
            each.kill()
    return left
