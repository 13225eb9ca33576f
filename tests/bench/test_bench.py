import json
import subprocess
import sys

import pytest

from aserve.bench.shapes import CONFIGS
from aserve.bench.workloads import NAMED
from tests.bench.servers import command
from tests.cli.processes import ROOT, run, serving

CPU = ["--device", "cpu", "--kv-cache-tokens", "2048"]
SMALL = ["--input-len", 6, "--output-len", 4]


async def points(capfd, *words):
    assert await command("bench", *words, "--json", "-") == 0
    return json.loads(capfd.readouterr().out)["points"]


async def test_a_sweep_of_concurrency_with_every_output(mock, tmp_path, capfd):
    mock.first_seconds, mock.gap_seconds = 0.05, 0.01
    files = ["--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"]
    assert await command("bench", mock.url, *SMALL, "--concurrency", "3,5", *files) == 0
    three, five = json.loads((tmp_path / "out.json").read_text())["points"]
    assert (three["concurrency"], three["requests"], three["output_tokens"]) == (3, 12, 48)
    assert (five["concurrency"], five["prompt_tokens"], mock.most_open) == (5, 120, 5)
    assert three["first_token_ms"]["min"] >= 45 and three["latency_ms"]["min"] >= 75
    assert three["seconds"] >= 4 * 0.075  # so no more than three were open
    assert "5 streams" in capfd.readouterr().out.splitlines()[3]
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


async def test_a_named_workload_sends_what_it_stands_for(mock, capfd):
    (point,) = await points(capfd, mock.url, "--workload", "long")
    _, *bodies = mock.bodies
    assert [len(body["prompt"]) for body in bodies] == [8000] * (4 + 16)
    assert len({tuple(body["prompt"][:16]) for body in bodies}) == len(bodies)
    assert bodies[-1].items() >= dict(max_tokens=16, temperature=1, ignore_eos=True).items()
    assert (point["prompt_tokens"], point["failed"]) == (128_000, 0)


async def test_a_server_with_only_the_bare_chat_api(mock, capfd):
    mock.usage = False
    mock.refusal = lambda body: "ignore_eos" in body and "Unknown parameter"
    url = f"{mock.url}/v1/chat/completions"
    assert "Unknown parameter" in (advice := await command("bench", url))
    assert "--no-ignore-eos" in advice
    flags = ["--no-ignore-eos", "--rate", "200,400", "--requests", 5]
    _, point = await points(capfd, url, *SMALL, *flags)
    assert len(mock.bodies[-1]["messages"][0]["content"].split()) == 6
    assert (point["rate"], point["output_tokens"], point["prompt_tokens"]) == (400, 20, None)
    assert "no usage" in point["warnings"][0]


async def test_a_run_in_which_everything_fails_still_reports(mock, tmp_path, capfd):
    mock.refusal = lambda body: len(body["prompt"]) > 8 and "Too long."
    status = await command("bench", mock.url, "--plot", tmp_path / "out.svg")
    assert "8 of 8 requests failed" in status
    assert "128 tokens: HTTP 400: Too long." in capfd.readouterr().out


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--workload chta", "Choose from single, chat"),
        ("--workload chat --input-len 5", "--input-len cannot be combined"),
        ("--dataset absent.jsonl", "absent.jsonl cannot be read"),
        ("--dataset set.jsonl --json set.jsonl", "is an input too"),
        ("--json absent/out.json", "cannot be written"),
        ("--plot out.txt", "must end in .png"),
        ("--pp 2", "--pp is for a model"),
        ("--concurrency 1,0", "'0' is not a whole number"),
        ("--rate nan", "'nan' is not a number"),
        ("--rate 1 --concurrency 1", "not allowed with"),
        ("--input-len 1000000 --requests 1000000", "tokens in all"),
    ],
)
async def test_bad_flags_send_nothing(mock, flags, complaint, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "set.jsonl").write_text('{"prompt": "a", "output_tokens": 1}')
    status = await command("bench", mock.url, *flags.split())
    assert status and complaint in f"{status} {capfd.readouterr().err}"
    assert not mock.bodies


def test_a_real_model_counts_the_same_in_process_and_over_http(checkpoint, tmp_path):
    lines = [
        {"prompt": "Hello", "output_tokens": 7},
        {"input_ids": [5, 99_999], "output_tokens": 3},
        {"input_ids": [5, 6, 7], "output_tokens": 30},
        {"messages": [{"role": "user", "content": "Hi"}], "output_tokens": 1},
    ]
    (dataset := tmp_path / "set.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--dataset", dataset, "--concurrency", 2, "--json", "-"]
    with serving(checkpoint(), *CPU) as server:
        runs = [run("bench", server.url, *flags), run("bench", checkpoint(), *CPU, *flags)]
        synthetic = run("bench", server.url, *SMALL, "--rate", 100, "--requests", 3)
    for done in runs:
        (point,) = json.loads(done.stdout)["points"]
        assert (point["prompt_tokens"], point["output_tokens"]) == (5 + 3 + 20, 38)
        assert 0 < point["first_token_ms"]["max"] <= point["latency_ms"]["max"]
        assert done.returncode == 1 and point["failed"] == 1
        assert "set.jsonl, line 2" in done.stderr and "99999" in done.stderr
    assert synthetic.returncode == 0 and "ids 100 to 255" in synthetic.stderr


def test_other_commands_import_none_of_this():
    code = "import sys, aserve.cli.main as m; m.build_parser(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"aserve.bench", "aiohttp", "numpy", "matplotlib", "torch"}.isdisjoint(loaded)


async def test_help_and_manual_name_every_workload_and_shape(capfd, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    await command("bench", "--help")
    shown, manual = capfd.readouterr().out, (ROOT / "docs/benchmarking.md").read_text()
    assert all(name in shown and f"`{name}`" in manual for name in [*NAMED, *CONFIGS])
    for each in NAMED.values():
        sizes = f"{each.concurrency} | {each.count} | {each.input_len} | {each.output_len}"
        assert f"| `{each.name}` | {sizes} |" in manual
