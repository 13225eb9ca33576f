"""MMMU's validation questions, from Parquet files in the layout of the hub's MMMU/MMMU."""

import ast
import re
import sys
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from aserve.bench.mmmu import Problem
from aserve.core.errors import StartupError

DATASET = "MMMU/MMMU"
_FILES = "validation*.parquet"
_COLUMNS = "id", "question", "options", "answer"
_IMAGE_COLUMN = re.compile(r"image_(\d+)")


def read_problems(data: Path | None, limit: int | None) -> list[Problem]:
    """Each subject has a file. They take turns, so that a few questions span many subjects."""
    try:
        import pyarrow.parquet  # noqa: F401
    except ImportError:
        raise StartupError("MMMU's files need pyarrow. Install aserve's extra `mmmu`.") from None
    data = data or _download()
    paths = sorted(data.rglob(_FILES)) if data.is_dir() else [data]
    in_turn = chain.from_iterable(zip_longest(*map(_read_file, paths)))
    if not (problems := [*islice(filter(None, in_turn), limit)]):
        raise StartupError(
            f"{data} has no questions. Name a Parquet file, or a folder of {_FILES}."
        )
    return problems


def _read_file(path: Path) -> Iterator[Problem]:
    from pyarrow import ArrowException, parquet

    where = str(path)
    try:
        with parquet.ParquetFile(path) as file:
            if missing := [name for name in _COLUMNS if name not in file.schema_arrow.names]:
                raise ValueError(f"it has no column {missing[0]}")
            rows = (row for batch in file.iter_batches(16) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                where = f"{path}, row {number}"
                yield _problem(row)
    except (OSError, ValueError, TypeError, ArrowException) as error:
        raise StartupError(f"{where} cannot be used: {str(error).rstrip('.')}.") from None


def _problem(row: dict[str, Any]) -> Problem:
    images = {}
    for name, cell in row.items():
        if (found := _IMAGE_COLUMN.fullmatch(name)) and cell is not None:
            data = cell.get("bytes") if isinstance(cell, dict) else cell
            if not isinstance(data, bytes):
                raise ValueError(f"{name} holds no image's bytes")
            images[int(found[1])] = data
    answer = "" if row["answer"] is None else str(row["answer"]).strip()
    if answer in ("", "?") or not row["question"]:
        raise ValueError("it lacks its question or, as the test split does, its answer")
    if (options := _listed(row["options"] or "[]")) is None or len(options) > 26:
        raise ValueError("its options are not a list of up to 26")
    answers = _listed(answer) if answer.startswith(("['", '["')) else None
    problem = Problem(str(row["id"]), row["question"], options, answers or [answer], images)
    if options and answer not in problem.letters:
        raise ValueError(f"its answer {answer!r} is not the letter of an option")
    return problem


def _listed(cell: Any) -> list[str] | None:
    """The published files hold a list as Python prints it."""
    try:
        value = ast.literal_eval(cell.strip()) if isinstance(cell, str) else cell
    except (SyntaxError, ValueError):
        return None
    return [*map(str, value)] if isinstance(value, list) else None


def _download() -> Path:
    from huggingface_hub import snapshot_download

    print(f"Fetching the validation split of {DATASET}.", file=sys.stderr, flush=True)
    try:
        return Path(snapshot_download(DATASET, repo_type="dataset", allow_patterns=f"*/{_FILES}"))
    except Exception as error:  # the hub's client raises its transport's errors as well as its own
        reason = str(error).strip().partition("\n")[0]
        raise StartupError(
            f"{DATASET} could not be fetched ({reason}). Name a copy of it with --data."
        ) from None
