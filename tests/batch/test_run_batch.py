"""`aserve run-batch`, as a process over scripted or real ranks."""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from aserve import StartupError
from aserve.batch import requests
from aserve.batch.requests import read_lines
from aserve.batch.results import Results
from aserve.cli.main import parse
from aserve.sched.pages import PagePool
from tests.cli.processes import ROOT
from tests.engine import Oracle, Reply
from tests.text.folders import write_folder

HELLO = [{"role": "user", "content": "Héllo\u2028"}]


def line(custom_id, url="/v1/chat/completions", **body):
    body = dict(model="m", max_tokens=3) | (body or dict(messages=HELLO))
    request = dict(custom_id=custom_id, method="POST", url=url, body=body)
    return json.dumps(request, ensure_ascii=False)


def start(model, folder, *flags, module="tests.llm.scripted"):
    files = "-i", folder / "in.jsonl", "-o", folder / "out.jsonl"
    command = [sys.executable, "-m", module, "run-batch", model, *files, *flags]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=ROOT)


def finish(process, code=0):
    try:
        log = process.communicate(timeout=250)[1]
    finally:
        process.kill()
    assert process.returncode == code and "Traceback" not in log, log
    return log


def rows(folder):
    return [json.loads(row) for row in (folder / "out.jsonl").read_bytes().splitlines()]


def stop_at(process, path, size, number=signal.SIGKILL):
    try:
        while not path.exists() or path.stat().st_size < size:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
    finally:
        process.send_signal(number)
    return finish(process, -number if number == signal.SIGKILL else 128 + number)


def test_each_line_gets_its_routes_answer_or_an_error_with_its_number(tmp_path):
    lines = [
        line("chat"),
        "",
        line("text", "/v1/completions", prompt="a", n=2),
        '{"custom_id": "cut',
        line("chat", messages=[]),
        line("hot", messages=HELLO, temperature=-1),
        line("stream", messages=HELLO, stream=True),
        line("admin", "/sleep"),
        json.dumps(dict(url="/v1/completions", body={})),
        line(7, "/v1/responses", input="a", max_output_tokens=16),
        line("vector", "/v1/embeddings", input="a"),
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    model = write_folder(tmp_path / "model")
    assert "10 rows, 7 with errors" in finish(start(model, tmp_path, "--served-model-name", "m"))
    good = {r["custom_id"]: r["response"]["body"] for r in rows(tmp_path) if not r["error"]}
    assert ChatCompletion.model_validate(good["chat"]).model == "m"
    assert len(Completion.model_validate(good["text"]).choices) == 2
    assert Response.model_validate(good[7]).usage.output_tokens == 16
    errors = {row["error"]["line"]: row for row in rows(tmp_path) if row["error"]}
    for number, custom_id, status, words in [
        (4, None, None, "not valid JSON"),
        (5, None, None, 'Line 1 has the same custom_id, "chat"'),
        (6, "hot", 400, "temperature"),
        (7, "stream", None, "cannot stream"),
        (8, "admin", None, "Invalid url"),
        (9, None, None, "custom_id is required"),
        (11, "vector", 400, "embed"),
    ]:
        row, message = errors[number], errors[number]["error"]["message"]
        assert (row["custom_id"], (row["response"] or {}).get("status_code")) == (custom_id, status)
        assert message.startswith(f"Line {number}: ") and words in message
    before = (tmp_path / "out.jsonl").read_bytes()
    assert "0 are missing" in finish(start("/no/such/model", tmp_path))
    assert (tmp_path / "out.jsonl").read_bytes() == before


def test_an_adapter_that_the_base_models_name_would_hide_is_refused(tmp_path):
    flags = "--served-model-name", "m", "--lora-modules", "m=/adapter"
    assert "cannot have the base model's name, m" in finish(start("/model", tmp_path, *flags), 1)


def test_the_flags_of_vllm_mean_what_they_mean_to_serve(tmp_path):
    (tmp_path / "in.jsonl").write_text(line("a"))
    model = write_folder(tmp_path / "model")
    unneeded = "--enable-lora", "--trust-remote-code", "--max-lora-rank"
    log = finish(start(f"--model={model}", tmp_path, *unneeded, "64", "--dtype", "half"))
    assert all(f"{flag} is not needed" in log for flag in unneeded)
    assert "1 rows, 0 with errors" in log and "/v1/chat/completions" not in log
    words = ["run-batch", "m", "-i", "in", "--output_file=out"]
    assert parse([*words, "--dtype", "half"]).dtype == "float16"
    for flag, why in ("--cpu-offload-gb=4", "not supported"), ("--host=a", "only for aserve serve"):
        with pytest.raises(StartupError, match=why):
            parse([*words, flag])


def test_a_run_that_is_killed_or_interrupted_goes_on_where_it_was(tmp_path):
    (tmp_path / "in.jsonl").write_text("".join(line(f"r{n}") + "\n" for n in range(400)))
    model, out = write_folder(tmp_path / "model"), tmp_path / "out.jsonl"
    stop_at(start(model, tmp_path, "--max-num-seqs", "1"), out, 10_000)
    first = out.read_bytes().rpartition(b"\n")[0]
    stop_at(start(model, tmp_path, "--max-num-seqs", "1"), out, len(first) + 10_000, signal.SIGINT)
    assert len(rows(tmp_path)) < 400
    finish(start(model, tmp_path))
    assert out.read_bytes().startswith(first) and not any(row["error"] for row in rows(tmp_path))
    assert sorted(row["custom_id"] for row in rows(tmp_path)) == sorted(f"r{n}" for n in range(400))


async def test_lines_stay_missing_if_the_ranks_are_given_up(tmp_path, monkeypatch):
    from aserve import EngineError
    from aserve.batch.run import run_batch
    from aserve.core.options import Options
    from aserve.llm.engine import Engine
    from tests.llm.scripted import ScriptedRanks

    ranks = ScriptedRanks().install(monkeypatch.setattr)
    ranks.restartable, ranks.poison = False, lambda submit: submit.id == 6
    (tmp_path / "in.jsonl").write_text("\n".join(line(f"r{n}") for n in range(20)))
    engine = Engine(str(write_folder(tmp_path / "model")), Options())
    with ExitStack() as undo, pytest.raises(EngineError, match="can no longer be served"):
        results = Results(tmp_path / "in.jsonl", tmp_path / "out.jsonl", undo)
        await run_batch(engine, results, 2, None, lambda: None)
    assert 0 < len(rows(tmp_path)) <= 6 and not any(row["error"] for row in rows(tmp_path))


def test_real_ranks_give_the_tokens_of_transformers(checkpoint, tmp_path):
    prompts = {f"p{n}": [5 + n] * (n + 1) for n in range(5)}
    asked = dict(temperature=0, return_token_ids=True, logprobs=0)
    lines = (line(id, "/v1/completions", prompt=ids, **asked) for id, ids in prompts.items())
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    model = checkpoint(vocab_size=259)
    finish(start(model, tmp_path, "--device", "cpu", "--dtype", "float32", module="aserve"))
    oracle, answers = Oracle(model), {row["custom_id"]: row["response"] for row in rows(tmp_path)}
    for id, prompt in prompts.items():
        (choice,) = answers[id]["body"]["choices"]
        oracle.check_greedy(
            prompt, Reply(choice["token_ids"], choice["logprobs"]["token_logprobs"])
        )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("end", ["\r\n", "\r", "\n \n\n", "\n\ufeff"])
def test_marks_line_ends_and_empty_lines_change_nothing(tmp_path, encoding, end):
    def read(text, encoding):
        (tmp_path / "in").write_bytes(text.encode(encoding))
        return [each[1:] for each in read_lines(tmp_path / "in")]

    clean = read(f"{line('a')}\n{line('b')}", "utf-8")
    assert [each[-1] for each in clean] == [None, None]
    assert read(f"{line('a')}{end}{line('b')}{end}", encoding) == clean


def test_a_huge_line_or_one_that_is_not_utf8_harms_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(requests, "MAX_BODY_BYTES", 300)
    lines = [line("a" * 900).encode(), line("é", x=1).encode("latin-1"), line("c").encode()]
    (tmp_path / "in").write_bytes(b"\n".join(lines))
    huge, latin, good = read_lines(tmp_path / "in")
    assert "limit of 300" in huge.fault and "utf-8" in latin.fault.lower()
    assert (good.number, good.custom_id, good.fault) == (3, "c", None)


def test_a_file_that_is_one_json_array_is_told_so(tmp_path):
    (tmp_path / "in").write_text(json.dumps([json.loads(line("a"))], indent=2))
    assert "no array" in next(read_lines(tmp_path / "in")).fault


def answer_all(folder):
    with ExitStack() as undo:
        results = Results(folder / "in.jsonl", folder / "out.jsonl", undo)
        for each in results.missing_lines():
            results.write(each, *(() if each.fault else (200, b"{}")))
        return results.written


def test_an_output_that_is_cut_anywhere_is_completed(tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join([line("a"), "?", line("a"), "?", line("b")]))
    assert answer_all(tmp_path) == 5
    whole = (tmp_path / "out.jsonl").read_bytes()
    for size in 0, 3, len(whole) - 1, *random.Random(0).sample(range(len(whole)), 30):
        (tmp_path / "out.jsonl").write_bytes(whole[:size])
        assert answer_all(tmp_path) == 5 - whole[:size].count(b"\n")
        assert (tmp_path / "out.jsonl").read_bytes() == whole


def test_an_output_that_is_not_this_batchs_is_left_alone(tmp_path):
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(line("a"))
    answer_all(tmp_path)
    source.write_text(line("a", messages=HELLO, seed=1))
    for content, why in [
        (out.read_text(), "answers another request than line 1"),
        ("my notes", "not a row"),
        (line("a"), "not a row"),
    ]:
        out.write_text(content)
        with pytest.raises(StartupError, match=why):
            answer_all(tmp_path)
        assert out.read_text() == content
    out.unlink()
    with ExitStack() as undo:
        with pytest.raises(StartupError, match="is the input"):
            Results(source, source, undo)
        Results(source, out, undo)
        with pytest.raises(StartupError, match="Another run"):
            answer_all(tmp_path)


def peak_memory(process):
    """Of the frontend, and of all processes, until the run ends."""
    frontend, peaks = psutil.Process(process.pid), {}
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            for each in frontend, *frontend.children(recursive=True):
                peaks[each.pid] = max(peaks.get(each.pid, 0), each.memory_info().rss)
        time.sleep(0.2)
    finish(process)
    return peaks[process.pid], sum(peaks.values())


@pytest.mark.skipif(not os.environ.get("ASERVE_TEST_SLOW"), reason="set ASERVE_TEST_SLOW=1")
@pytest.mark.timeout(1200)
def test_a_hundred_thousand_lines_killed_twice_in_the_memory_of_ten_thousand(checkpoint, tmp_path):
    model, out, peaks = checkpoint(vocab_size=259, num_hidden_layers=2), tmp_path / "out.jsonl", []

    def run():
        return start(model, tmp_path, "--device", "cpu", module="aserve")

    for count in 10_000, 100_000:
        asked = dict(url="/v1/completions", max_tokens=1)
        lines = (line(f"r{n}", prompt=f"{n} is the number of me", **asked) for n in range(count))
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        out.unlink(missing_ok=True)
        for size in (2_000_000, 5_000_000) if count > 10_000 else ():
            stop_at(run(), out, size)
        peaks.append(peak_memory(run()))
        ids = [row["custom_id"] for row in rows(tmp_path) if not row["error"]]
        assert sorted(ids) == sorted(f"r{n}" for n in range(count))
    print("MB, of the frontend and in all:", [[n >> 20 for n in each] for each in peaks])
    assert all(large <= 1.1 * small for small, large in zip(*peaks, strict=True))


def test_a_pool_with_a_limit_on_idle_pages_leaves_the_others_untouched():
    pool, used = PagePool(100, most_idle=4), set()
    for _ in range(50):
        used.add(page := pool.allocate())
        pool.cache(page, SimpleNamespace(pages={}), 0)
        pool.drop(page)
    assert (len(used), pool.free) == (5, 100)
