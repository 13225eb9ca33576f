"""The code in the README, the manual and `examples/` runs as it is written."""

import json
import os
import re
import sys
import sysconfig
import urllib.request

import pytest

from tests.chat_model import capital_of_france
from tests.checkpoints import SMOLLM
from tests.cli.processes import serving, wait_until_ready
from tests.docs.pages import blocks, commands
from tests.workers.launching import family, running, survivors

# As a notebook runs a cell, with `await` allowed at the top level.
CELL = """
import ast, asyncio, sys
code = compile(sys.argv[1], "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if waiting := eval(code):
    asyncio.run(waiting)
"""


@pytest.fixture(autouse=True)
def on_the_cpu_of_an_activated_environment(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)


def output(*command):
    with running(*command) as process:
        printed, errors = process.communicate(timeout=120)
    assert (process.returncode, errors) == (0, "")
    return printed


def test_the_python_of_the_readme(smollm):
    (script,) = blocks("README.md", "python")
    printed = output(sys.executable, "-c", script.replace(SMOLLM, str(smollm)))
    assert capital_of_france(smollm) in printed


def test_the_python_of_the_api_page(checkpoint):
    cell = "\n".join(blocks("docs/python-api.md", "python")).replace(SMOLLM, str(checkpoint()))
    assert re.search(r"name=.* coastal=(True|False)\n$", output(sys.executable, "-c", CELL, cell))


def test_the_server_of_the_readme_with_its_page_its_request_and_the_openai_client(smollm):
    ((command, model, *flags),) = commands("".join(blocks("README.md", "sh")))
    assert (command, model) == ("serve", SMOLLM)
    with serving(smollm, *flags) as server:
        with urllib.request.urlopen(server.url, timeout=30) as page:
            assert b"<title>aserve" in page.read()
        offered = server.stderr.readline().strip()
        reply = json.loads(output("sh", "-c", f"{offered} --silent"))
        assert reply["choices"][0]["message"]["content"]
        printed = output(sys.executable, "examples/openai_client.py", f"{server.url}/v1")
        assert re.fullmatch(r".*Paris.*\n\{'city': .*\}\n", printed, re.S)


def test_the_script_for_several_hosts(checkpoint):
    hosts = "127.0.0.1,127.0.0.1"
    with running("examples/multi_host.sh", hosts, 1, checkpoint(), "--port", 0) as server:
        url, _ = wait_until_ready(server)
        with urllib.request.urlopen(f"{url}/status", timeout=30) as status:
            assert [rank["layers"][0] > 0 for rank in json.load(status)["ranks"]] == [False, True]
        processes = family(server)
        server.terminate()
        assert not survivors(processes, 15)
