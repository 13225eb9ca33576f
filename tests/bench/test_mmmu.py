import base64
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from aserve.bench import mmmu, mmmu_files
from aserve.core.errors import StartupError
from tests.bench.servers import command
from tests.vision.checkpoints import picture, saved

IMAGES = [saved(picture(seed), "PNG") for seed in range(2)]
CHOICE = mmmu.Problem("id", "?", ["$6", "A cat", "I", "None"], ["B"], {})


def write_subject(folder, subject, **changes):
    """In the published layout, where lists are text and an image is a struct."""
    first, second = ({"bytes": data, "path": "x.png"} for data in IMAGES)
    questions = [
        ("What is <image 1>? See <image 1>.", "['red', \"it's blue\"]", "B", None),
        ("Which is alike?", "['<image 2>', 'Neither']", "A", second),
        ("<image 1> How much?", "[]", "['24/7', '3.429']", None),
    ]
    rows = [
        dict(id=f"validation_{subject}_{n}", question=question, options=options, explanation="")
        | dict(image_1=first, image_2=image, image_7=None, answer=answer, subfield=subject)
        | changes
        for n, (question, options, answer, image) in enumerate(questions, 1)
    ]
    (folder / subject).mkdir(exist_ok=True)
    for split in "validation", "test":
        pq.write_table(
            pa.Table.from_pylist(rows), folder / subject / f"{split}-00000-of-00001.parquet"
        )


@pytest.mark.parametrize(
    ("text", "given"),
    [
        ("Answer: B", "B"),
        (" B.", "B"),
        ("A dog would bark, so\n**Answer:** (B) A cat", "B"),
        ("<think>The answer is A.</think>\nThe answer is: **B**", "B"),
        ("Answer: A\nNo, wait.\nAnswer: $\\boxed{\\text{B}}$", "B"),
        ("Final answer:\nOption D", "D"),
        ("A cat.", "B"),
        ("A dog", None),
        ("Answer: E", None),
        ("I cannot\nsee it.", None),
    ],
)
def test_finding_the_choice(text, given):
    answer = mmmu.grade(CHOICE, text)
    assert (answer.given, answer.right) == (given, given == "B")


@pytest.mark.parametrize(
    ("text", "expected", "right"),
    [
        ("Answer: $1,249.996 a year", "1250", True),
        ("Answer: -3", "3", False),
        ("Answer: 30", "3", False),
        ("Answer: **Tampa**.", "tampa", True),
        ("Answer: not Tampa", "tampa", False),
    ],
)
def test_an_open_answer(text, expected, right):
    assert mmmu.grade(mmmu.Problem("id", "?", [], [expected], {}), text).right is right


async def test_the_prompt_the_score_and_the_gate(mock, tmp_path, capfd):
    for subject in "Art", "Math":
        write_subject(tmp_path, subject)
    mock.pieces = lambda body: ["Answer: ", "3.43" if "How much" in str(body) else "B"]
    flags = "--data", tmp_path, "--json", tmp_path / "answers.json", "--concurrency", 1
    assert await command("eval", "mmmu", mock.url, *flags, "--reference", 70) == 0
    assert "MMMU, 6 questions: 66.7% (unanswered 0.0)" in capfd.readouterr().out
    answers = json.loads((tmp_path / "answers.json").read_text())["answers"]
    assert [each["id"] for each in answers[:2]] == ["validation_Art_1", "validation_Math_1"]
    parts = [
        part.get("text") or IMAGES.index(base64.b64decode(part["image_url"]["url"].split(",")[1]))
        for part in mock.bodies[2]["messages"][0]["content"]
    ]
    assert parts[:3] == [0, "Which is alike?\nA. [image 2]", 1]
    assert parts[3].startswith("\nB. Neither\nEnd your reply")
    mock.pieces = lambda body: ["No\nidea"]
    assert await command("eval", "mmmu", mock.url, *flags, "--reference", 70) == 3


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        (dict(answer="?"), "row 1 .* test split"),
        (dict(answer="C"), "row 1 .* 'C' is not the letter"),
        (dict(options="red, blue"), "row 1 .* options are not a list"),
        (dict(image_1={"bytes": None, "path": "x.png"}), "image_1 holds no"),
    ],
)
def test_a_faulty_file_is_named(tmp_path, changes, why):
    write_subject(tmp_path, "Art", **changes)
    with pytest.raises(StartupError, match=why):
        mmmu_files.read_problems(tmp_path, None)


def test_the_default_is_a_download_of_the_validation_split(tmp_path, monkeypatch):
    asked = []
    write_subject(tmp_path, "Art", options=["1", "2"], answer="A")
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda *a, **k: asked.append((a, k)) or tmp_path
    )
    assert [each.options for each in mmmu_files.read_problems(None, 2)] == [["1", "2"]] * 2
    assert asked == [
        (("MMMU/MMMU",), dict(repo_type="dataset", allow_patterns="*/validation*.parquet"))
    ]
    (path := tmp_path / "x.parquet").write_text("id,question")
    with pytest.raises(StartupError, match=r"x\.parquet cannot be used"):
        mmmu_files.read_problems(path, None)
