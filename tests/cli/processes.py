import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run(*arguments, **options):
    command = [sys.executable, "-m", "aserve", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def wait_until_ready(server):
    """Its URL, and its log so far."""
    log = ""
    while not (found := re.search(r"Serving at (\S+)\. ", log)):
        line = server.stderr.readline()
        assert line, log
        log += line
    return found[1], log


@contextlib.contextmanager
def serving(model, *flags, module="aserve", **variables):
    """A server in a process of its own, once it is ready. The process has `url` and `log`."""
    command = [sys.executable, "-m", module, "serve", str(model), "--port", "0", *flags]
    environment = os.environ | variables
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, cwd=ROOT, env=environment
    ) as server:
        try:
            server.url, server.log = wait_until_ready(server)
            yield server
        finally:
            server.kill()
