import hashlib
import json
import os
from pathlib import Path

import pytest

from aserve.bench import gsm8k, gsm8k_files
from aserve.core.errors import StartupError
from tests.bench.servers import command
from tests.cli.processes import run

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def write_problems(path, numbers):
    path.parent.mkdir(exist_ok=True)
    problems = ({"question": f"What is {n}?", "answer": f"It is.\n#### {n:,}"} for n in numbers)
    path.write_text("".join(json.dumps(each) + "\n" for each in problems))


@pytest.fixture
def data(tmp_path):
    write_problems(tmp_path / "source/test.jsonl", range(1000, 1100))
    write_problems(tmp_path / "source/train.jsonl", range(9))
    return tmp_path / "source"


@pytest.mark.parametrize(
    ("text", "strict", "flexible"),
    [
        (" 9 * 2 = <<9*2=18>>18\n#### 18\n\n", "18", "18"),
        ("#### $1,250.", "1250", "1250"),
        ("#### -3, after 2 tries", "-3", "2"),
        ("She pays $1,000.50.", None, "1000.50"),
        ("#### none, so ... $", None, None),
    ],
)
def test_finding_the_answer(text, strict, flexible):
    assert (gsm8k.marked_number(text), gsm8k.last_number(text)) == (strict, flexible)


def test_the_pass_mark_for_the_whole_set():
    assert gsm8k.pass_mark(74.2, 1319) == pytest.approx(71.0, abs=0.01)


async def test_the_prompt_the_score_and_the_gate(mock, data, capfd):
    def pieces(body):
        number = int(body["prompt"].removesuffix("?\nAnswer:").split()[-1])
        return [" So ", "#### " * (number < 1040), str(number if number < 1060 else 0)]

    mock.pieces = pieces
    words = ["eval", "gsm8k", mock.url, "--data", data]
    assert await command(*words, "--reference", "61%", "--json", "-") == 0
    output = capfd.readouterr()
    report = json.loads(output.out)
    assert (report["strict"], report["flexible"], report["score"]) == (40, 60, 50)
    assert [each["expected"] for each in report["answers"]] == [*map(str, range(1000, 1100))]
    assert "100 of 100" in output.err and "Passed" in output.err
    body = min(mock.bodies, key=lambda body: body["prompt"])
    worked = "".join(f"Question: What is {n}?\nAnswer: It is.\n#### {n}\n\n" for n in range(5))
    assert body["prompt"] == worked + "Question: What is 1000?\nAnswer:"
    assert (body["temperature"], body["max_tokens"], body["stop"]) == (0, 256, ["Question:"])

    assert await command(*words, "--reference", 62) == 3
    assert "FAILED" in capfd.readouterr().out
    assert await command(*words, "--reference", 0.62) == 2
    assert "write 62% or 0.62%" in capfd.readouterr().err
    assert await command(*words, "--reference", 62, "--limit", 2) == 0
    assert "No score can fail" in capfd.readouterr().out


async def test_a_failed_request_or_a_bad_line_leaves_no_score(mock, data, capfd):
    words = ["eval", "gsm8k", mock.url, "--data", data / "test.jsonl", "--limit", 9]
    mock.pieces = lambda body: ["1"]
    mock.refusal = lambda body: "1006" in body["prompt"] and "Too long."
    assert (await command(*words)).endswith("test.jsonl, line 7: HTTP 400: Too long.")
    write_problems(data / "shots.jsonl", range(4))
    assert "has 4 examples" in await command(*words)
    (data / "test.jsonl").write_text('\n{"question": "Why?", "answer": "So."}')
    assert "line 2: the answer must end in" in await command(*words)
    assert not capfd.readouterr().out


def test_a_download_is_checked_and_kept(data, tmp_path, monkeypatch):
    with pytest.raises(StartupError, match=r"checksum is wrong.*--data"):
        gsm8k_files.read_task(None, None, None)
    digests = {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in data.iterdir()}
    monkeypatch.setattr(gsm8k_files, "DIGESTS", digests)
    shots, problems = gsm8k_files.read_task(None, None, None)
    assert (len(shots), len(problems)) == (5, 100)
    data.rename(tmp_path / "gone")
    assert gsm8k_files.read_task(None, None, None) == (shots, problems)
    (tmp_path / "cache/train.jsonl").write_text("cut sh")
    with pytest.raises(StartupError, match=r"train.jsonl could not be fetched.*--shots"):
        gsm8k_files.read_task(None, None, None)


def transformers_answers(folder, data, count):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    shots, problems = gsm8k_files.read_task(data, None, count)
    for problem in problems.values():
        ids = tokenizer(gsm8k.build_prompt(shots, problem), return_tensors="pt").input_ids
        made = model.generate(
            ids, do_sample=False, max_new_tokens=256, stop_strings="Question:", tokenizer=tokenizer
        )
        text = tokenizer.decode(made[0, ids.shape[1] :], skip_special_tokens=True)
        yield gsm8k.grade(problem, text.partition("Question:")[0])


def test_a_model_in_process_writes_what_transformers_does(checkpoint, data):
    folder = checkpoint(vocab_size=259)  # transformers would sample ids that the tokenizer lacks
    flags = ["--device", "cpu", "--dtype", "float32", "--kv-cache-tokens", 2048, "--json", "-"]
    done = run("eval", "gsm8k", folder, "--data", data, "--limit", 1, *flags)
    assert done.returncode == 0, done.stderr
    (ours,) = json.loads(done.stdout)["answers"]
    (theirs,) = transformers_answers(folder, data, 1)
    # Random bytes are rarely whole characters, and decoders differ on how they mark those.
    assert len(ours["text"]) > 20
    assert ours["text"].replace("\ufffd", "") == theirs.text.replace("\ufffd", "")


@pytest.mark.timeout(4 * 3600)
@pytest.mark.skipif(
    "ASERVE_TEST_GSM8K" not in os.environ, reason="slow: set ASERVE_TEST_GSM8K to GSM8K's folder"
)
async def test_granite_on_two_stages_gives_the_final_answers_of_transformers(tmp_path):
    from aserve.core.checkpoint import fetch_checkpoint

    data = Path(os.environ["ASERVE_TEST_GSM8K"])
    count = int(os.environ.get("ASERVE_TEST_GSM8K_QUESTIONS", 100))
    flags = ["--pp", 2, "--device", "cpu", "--dtype", "float32", "--kv-cache-tokens", 32768]
    files = ["--data", data, "--limit", count, "--json", tmp_path / "answers.json"]
    assert await command("eval", "gsm8k", GRANITE, *flags, *files) == 0
    report = json.loads((tmp_path / "answers.json").read_text())
    assert len(report["paths"]) == 2
    theirs = transformers_answers(fetch_checkpoint(GRANITE), data / "test.jsonl", count)
    pairs = [*zip(report["answers"], theirs, strict=True)]
    same = sum((a["strict"], a["flexible"]) == (b.strict, b.flexible) for a, b in pairs)
    texts = sum(a["text"] == b.text for a, b in pairs)
    print(f"Of {count}: {same} final answers and {texts} whole texts are the same.")
    assert same >= 0.97 * count and any(a["flexible"] for a, _ in pairs)
