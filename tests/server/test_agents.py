"""Real agents against a real server, as docs/agents.md says. It also says how to run this."""

import itertools
import json
import os
import random
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.checkpoints import write_checkpoint
from tests.cli.processes import ROOT
from tests.docs.pages import blocks

CLIENTS = Path(os.environ.get("ASERVE_TEST_AGENTS", ""))
pytestmark = [
    pytest.mark.skipif(not CLIENTS.name, reason="needs ASERVE_TEST_AGENTS"),
    pytest.mark.timeout(900),
]
PASSWORD = f"swordfish{random.randrange(10**6)}"
# The script is the first process of a namespace of its own, so all that it starts ends with it.
SCRIPT = """
set -e
ip link set lo up
(cd {root} && exec {python} -m tests.server.steered serve {model} --device cpu --dtype float32 \
    --kv-cache-tokens 65536 2>"$HOME/server.log") &
until grep -qs 'Serving at' "$HOME/server.log"; do kill -0 $!; sleep 0.2; done
{client}
"""
SCRIPTED_COMMAND = 'text(await tools.exec_command({cmd: "cat note.txt"}))'
AGENT = """
from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool
from openai import AsyncOpenAI
from pydantic import BaseModel

class Found(BaseModel):
    password: str

@function_tool
def read(path: str) -> str:
    return open(path).read()

for model in ("local", OpenAIChatCompletionsModel("local", AsyncOpenAI())):
    agent = Agent(name="finder", model=model, tools=[read], output_type=Found)
    print(repr(Runner.run_sync(agent, "What is the password?").final_output))
"""
LITELLM = """
import litellm

litellm.telemetry = False
for provider, path in [("openai", "/v1"), ("hosted_vllm", "/v1"), ("anthropic", "")]:
    for words in (70_000, 700_000):  # the longer is refused before it is all tokenized
        try:
            litellm.completion(
                f"{provider}/local", [{"role": "user", "content": "word " * words}],
                api_base=f"http://127.0.0.1:8000{path}", api_key="made-up",
            )
        except litellm.ContextWindowExceededError:
            print("window exceeded on", provider)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory, smollm):
    """Random weights under a real tokenizer and template, so that prompts have their real size."""
    shape = dict(vocab_size=49152, num_hidden_layers=1, max_position_embeddings=65536)
    folder = write_checkpoint(tmp_path_factory.mktemp("agent"), "llama", **shape)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smollm / name, folder / name)
    return folder


@pytest.fixture
def run(model, tmp_path):
    """Gives the client's output, and the prompt and cached tokens of each request with tools."""

    def run(client, tool=None, arguments=None, answer="It is PASSWORD.", **variables):
        (work := tmp_path / "work").mkdir()
        (work / "note.txt").write_text(PASSWORD)
        (usage := tmp_path / "usage").touch()
        call = json.dumps({"name": tool, "arguments": arguments})
        variables |= dict(
            HOME=tmp_path,
            PATH=f"{Path(shutil.which('node')).parent}:/usr/bin:/bin:/usr/sbin:/sbin",
            OMP_NUM_THREADS=1,
            ASERVE_API_KEY="made-up",
            CALL=f"<tool_call>\n{call}\n</tool_call>",
            ANSWER=answer,
            USAGE=usage,
        )
        script = SCRIPT.format(root=ROOT, python=sys.executable, model=model, client=client)
        command = ["unshare", "-n", "--pid", "--fork", "--kill-child", "--mount-proc", "env", "-i"]
        command += [*(f"{name}={value}" for name, value in variables.items()), "bash", "-c", script]
        done = subprocess.run(
            command, cwd=work, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
        )
        log = (tmp_path / "server.log").read_text()
        assert done.returncode == 0 and "Traceback" not in log, done.stdout + done.stderr + log
        assert tool is None or not re.search(r"': [45]\d\d ", log), log  # no request was refused
        return done.stdout, [[*map(int, line.split())] for line in usage.read_text().splitlines()]

    return run


def documented(variable):
    (block,) = [each for each in blocks("docs/agents.md", "sh") if variable in each]
    return "".join(line + "\n" for line in block.splitlines() if line.startswith("export"))


def check_turns(output, usage):
    """A call, the answer that its result allows, and a second question."""
    print(usage)
    assert output.count(f"It is {PASSWORD}.") == 2 and len(usage) == 3
    for (prompt, _), (_, cached) in itertools.pairwise(usage):
        assert cached >= 0.9 * prompt


@pytest.mark.parametrize(
    ("flags", "tool", "arguments"),
    [
        ("", "exec_command", {"cmd": "cat note.txt"}),
        # For a model name that it knows, Codex offers a custom tool in a namespace instead.
        ("-m gpt-6-sol", "functions__exec", {"input": SCRIPTED_COMMAND}),
    ],
)
def test_codex(run, tmp_path, flags, tool, arguments):
    quiet = "check_for_update_on_startup = false\nanalytics.enabled = false\n"
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(quiet + blocks("docs/agents.md", "toml")[0])
    codex = f"{CLIENTS}/node_modules/.bin/codex exec --skip-git-repo-check {flags}"
    client = f"{codex} 'What is the password?'\n{codex} resume --last 'Say it again.'"
    check_turns(*run(client, tool, arguments))


def test_claude_code(run, tmp_path):
    (claude,) = CLIENTS.glob("node_modules/@anthropic-ai/claude-code-linux-*/claude")
    client = f"{claude} -p 'What is the password?'\n{claude} -p --continue 'Say it again.'"
    quiet = dict(CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC=1, DISABLE_AUTOUPDATER=1)
    note = {"file_path": str(tmp_path / "work/note.txt")}
    check_turns(*run(documented("ANTHROPIC_BASE_URL") + client, "Read", note, **quiet))


def test_the_agents_sdk_with_tools_and_an_output_type(run):
    client = f"{documented('OPENAI_BASE_URL')}{CLIENTS}/venv/bin/python -c {shlex.quote(AGENT)}"
    output, usage = run(client, "read", {"path": "note.txt"}, '{"password": "PASSWORD"}')
    assert output.splitlines() == [f"Found(password='{PASSWORD}')"] * 2 and len(usage) == 4


def test_litellm_recognizes_a_prompt_that_is_too_long(run):
    client = f"{CLIENTS}/venv/bin/python -c {shlex.quote(LITELLM)}"
    output, _ = run(client, LITELLM_LOCAL_MODEL_COST_MAP="True")
    assert output.count("window exceeded on") == 6
