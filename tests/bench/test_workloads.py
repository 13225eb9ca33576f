import json
import re
import statistics

import pytest

from aserve.bench.workloads import NAMED, DataSet, Style, Synthetic
from aserve.core.errors import StartupError

LINES = [
    {"task_id": 0, "prompt": "caf\u00e9\u2028\x85 two", "output_tokens": 3},
    {"task_id": 1, "prompt": None, "input_ids": [5, 6], "output_tokens": 4},
    {"messages": [{"role": "user", "content": "Hi"}], "output_tokens": 5},
]
CLEAN = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)


def read(path, data, **options):
    path.write_bytes(data)
    dataset = DataSet(path, **options)
    requests = dataset.requests(Style(), dataset.count, 0)
    return [(each.prompt or each.messages, each.sampling["max_tokens"]) for each in requests]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.replace("\n", " \n\t\n").rstrip().encode(),
        CLEAN.replace(": 3}", ': "3"}').replace(": 4}", ": 4.0}").encode(),
    ],
)
def test_a_data_set_as_users_save_it(tmp_path, data):
    expected = [(LINES[0]["prompt"], 3), ([5, 6], 4), (LINES[2]["messages"], 5)]
    assert read(tmp_path / "set", data) == expected


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        (b'{"prompt": "a", "output_tokens": 1', "column 35"),
        (b"[1, 2]", "begins with '['"),
        (b'{"prompt": "a", "output_len": 1}', "`output_tokens` is missing"),
        (b'{"prompt": "", "output_tokens": 1}', "`prompt`, `input_ids` or `messages`"),
        (b'{"prompt": "a", "output_tokens": 0}', ">= 1 - at `output_tokens`"),
        (b'{"prompt": "a", "output_tokens": 1.5}', "`output_tokens`"),
        (b'{"input_ids": [1, -2], "output_tokens": 1}', "`input_ids[1]`"),
        (b'{"prompt": "caf\xe9", "output_tokens": 1}', "not UTF-8"),
        (b'{"prompt": "\\ud83d", "output_tokens": 1}', "surrogate"),
        pytest.param(b'{"a":' + b"[" * 100_000, "recursion", id="deep"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, complaint):
    with pytest.raises(StartupError, match=rf"set, line 5\b.*{re.escape(complaint)}"):
        read(tmp_path / "set", CLEAN.encode() + b"\n" + line + b"\n" + CLEAN.encode())


def test_one_output_length_for_all_lines(tmp_path):
    data = b'{"prompt": "a"}\n{"prompt": "b", "output_tokens": 2}'
    assert read(tmp_path / "set", data, output_len=9) == [("a", 9), ("b", 9)]
    with pytest.raises(StartupError, match="is empty"):
        read(tmp_path / "set", b"\n")


def test_synthetic_lengths_repeat_and_their_tokens_do_not():
    workload = Synthetic("", input_len=50, input_std=10, output_len=8, output_std=20)
    first, again = (workload.requests(Style(), 2000, seed=1) for _ in range(2))
    inputs = [len(each.prompt) for each in first]
    outputs = [each.sampling["max_tokens"] for each in first]
    assert statistics.mean(inputs) == pytest.approx(50, abs=1)
    assert statistics.stdev(inputs) == pytest.approx(10, abs=1)
    assert min(outputs) == 1 and statistics.mean(outputs) == pytest.approx(8, abs=0.5)
    assert inputs == [len(each.prompt) for each in again]
    assert len({tuple(each.prompt[:8]) for each in first + again}) == 4000


@pytest.mark.parametrize("form", ["ids", "text"])
def test_agents_share_a_system_prompt_and_each_continues_its_own_conversation(form):
    requests = NAMED["agents"].requests(Style(form), 7 * 32, seed=0)
    prompts = [tuple(each.prompt if form == "ids" else each.prompt.split()) for each in requests]
    assert [len(each) for each in prompts[::32]] == [3300, 3660, 4020, 4380, 4740, 5100, 3300]
    assert len({each[:3000] for each in prompts}) == 1
    assert len({each[:3300] for each in prompts}) == 64
    for before, after in zip(prompts[:160], prompts[32:192], strict=True):
        assert after[: len(before)] == before
