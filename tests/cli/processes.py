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


@contextlib.contextmanager
def serving(model, *flags, module="aserve", **variables):
    """A server in a process of its own, once it is ready. The process has `url` and `log`."""
    command = [sys.executable, "-m", module, "serve", str(model), "--port", "0", *flags]
    environment = os.environ | variables
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, cwd=ROOT, env=environment
    ) as server:
        try:
            server.log = ""
            while not (found := re.search(r"Serving at (\S+)\. ", server.log)):
                line = server.stderr.readline()
                assert line, server.log
                server.log += line
            server.url = found[1]
            yield server
        finally:
            server.kill()
