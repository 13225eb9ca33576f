import contextlib
import re
import signal
import socket

import msgspec
import openai
import psutil
import pytest

from aserve.cli.flags import read_flags
from aserve.cli.main import COMMANDS, parse
from aserve.core.options import Options
from aserve.server.listener import listen
from aserve.server.options import ServerOptions
from tests.cli.processes import run, serving
from tests.text.folders import edit, write_folder

CPU = ["--device", "cpu", "--kv-cache-tokens", "2048"]
FRANCE = "What is the capital of France?"


def test_serving_a_real_model_and_draining(smollm):
    with serving(smollm, *CPU, "--served-model-name", "smol", ASERVE_API_KEY="secret") as server:
        assert re.search(r"Rank 0 .* layers 0 to 29.*Ready in", server.log, re.DOTALL)
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret")
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        frontend = psutil.Process(server.pid)
        assert not any("torch" in each.path for each in frontend.memory_maps())
        ranks = frontend.children(recursive=True)
        stream = client.chat.completions.create(
            model="smol", messages=[{"role": "user", "content": FRANCE}], temperature=0, stream=True
        )
        server.terminate()
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream)
        assert server.wait(30) == 0
        assert ranks and not any(rank.is_running() for rank in ranks)


def test_a_second_signal_exits_at_once(tmp_path):
    with serving(write_folder(tmp_path), module="tests.llm.scripted", STEP_SECONDS="100") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="-")
        with client.responses.create(model="", input="Hi", stream=True):
            server.terminate()
            assert any("Signal again" in line for line in server.stderr)
            server.terminate()
            assert server.wait(10) == 128 + signal.SIGTERM


def test_a_probe_behind_a_crowd_does_not_wait_for_all_of_it(tmp_path):
    asked = b'POST /v1/completions HTTP/1.0\r\nContent-Length: 14\r\n\r\n{"prompt":"a"}'
    with (
        serving(write_folder(tmp_path), module="tests.llm.scripted", STEP_SECONDS="100") as server,
        contextlib.ExitStack() as connections,
    ):
        address = ("127.0.0.1", int(server.url.rpartition(":")[2]))
        server.send_signal(signal.SIGSTOP)  # so that all wait in the kernel's queue
        for data in [asked] * 320 + [b"GET /status HTTP/1.0\r\n\r\n"]:
            last = connections.enter_context(socket.create_connection(address))
            last.sendall(data)
        server.send_signal(signal.SIGCONT)
        with last.makefile() as reply:
            status = msgspec.json.decode(reply.readlines()[-1])
        assert 0 < status["running"] + status["waiting"] < 160


def test_chat_in_the_terminal(smollm):
    done = run("chat", smollm, *CPU, "--temperature", 0, "--max-tokens", 12, input=f"{FRANCE}\n")
    assert done.returncode == 0 and "Paris" in done.stdout


def refusal(*arguments):
    done = run("serve", *arguments)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    return done.stderr.splitlines()[-1]


def test_start_up_errors_are_one_clear_line(tmp_path):
    folder = write_folder(tmp_path)
    assert "There is no folder" in refusal(tmp_path / "absent", "--port", 0)
    assert "Invalid --max-num-seqs: Expected `int` >= 1" in refusal(folder, "--max-num-seqs", 0)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "already in use. Choose another" in refusal(folder, "--port", busy.getsockname()[1])
    assert "safetensors" in refusal(folder, "--port", 0, *CPU)
    (folder / "generation_config.json").write_text('{"temperature": "hot"}')
    assert "Invalid temperature" in refusal(folder, "--port", 0)
    (folder / "generation_config.json").unlink()
    edit(folder / "config.json", model_type="mamba")
    assert "mamba is not supported" in refusal(folder, "--port", 0)


def test_a_plan_says_when_the_weights_do_not_fit(tmp_path):
    folder = write_folder(tmp_path)
    assert "does not fit" in run("plan", folder, "--memory", 1e-5).stdout
    assert "does not fit" not in run("plan", folder).stdout


def test_flags_as_launch_scripts_write_them():
    words = (
        "serve m --pipeline-parallel-size 2 -tp 3 --max_model_len=64 --enforce-eager --trace a_b"
    )
    expected = Options(pp=2, tp=3, max_model_len=64, enforce_eager=True, trace="a_b")
    assert read_flags(parse(words.split()), Options) == expected


def test_an_unknown_flag_is_named_under_its_command(capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(["plan", "m", "--trust-remote-code"])
    assert "aserve plan: error: unknown: --trust-remote-code" in capsys.readouterr().err


def test_no_command_lists_the_commands(capsys):
    with pytest.raises(SystemExit, match="2"):
        parse([])
    assert re.findall(r"^    ([\w-]+) ", capsys.readouterr().err, re.M) == list(COMMANDS)


@pytest.mark.parametrize(
    ("variables", "flags", "key"),
    [
        ({"VLLM_API_KEY": "v"}, [], "v"),
        ({"VLLM_API_KEY": "v", "ASERVE_API_KEY": "a"}, [], "a"),
        ({"VLLM_API_KEY": "v"}, ["--api-key", "f"], "f"),
        ({"VLLM_API_KEY": ""}, [], None),
    ],
)
def test_vllms_variable_sets_the_key(monkeypatch, variables, flags, key):
    monkeypatch.delenv("ASERVE_API_KEY", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert read_flags(parse(["serve", "model", *flags]), ServerOptions).keys == (
        [key] if key else []
    )


@pytest.mark.parametrize(
    ("host", "key", "warns"),
    [("0.0.0.0", None, True), ("0.0.0.0", "secret", False), ("localhost", None, False)],
)
def test_listening_beyond_loopback_with_no_key_warns(caplog, host, key, warns):
    listen(ServerOptions(host=host, port=0, api_key=key)).close()
    assert ("no API key" in caplog.text) == warns
