"""Serve every causal model type of transformers, and write the results into the manual.

python -m tests.generic.sweep [--jobs N] [--output PATH] [TYPE]...

With types named and no output, it only prints. It exits with 1 if any type is served wrongly.
"""

import argparse
import os
import re
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from aserve import LLM, StartupError, Workers
from aserve.core.families import FAMILIES
from aserve.core.model_config import read_model_config
from aserve.core.options import Options
from aserve.models.sharded import ShardedModel
from tests.engine import Engine, Oracle, Reply
from tests.generic.small_models import (
    read_sizes_in_process,
    write_default_config,
    write_small_model,
)

PAGE = Path(__file__).parents[2] / "docs" / "transformers-types.md"
WRONG = "WRONG"
# The first is longer than a step and than a window.
PROMPTS = [[(7 * n * n + 3) % 250 + 5 for n in range(37)], [9, 8, 7]]
SIZES = dict(kv_cache_tokens=256, max_num_seqs=4, max_num_batched_tokens=24)
OPTIONS = dict(model_impl="transformers", device="cpu", dtype="float32", **SIZES)


def oracle_of(folder):
    oracle = Oracle(folder)
    oracle.model.set_attn_implementation("eager")
    return oracle


def check_one_rank(folder, **options):
    with Engine(folder, **OPTIONS | options) as engine:
        replies = engine.generate(PROMPTS, max_tokens=4)
        assert not engine.runner.warnings
    oracle = oracle_of(folder)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        oracle.check_greedy(prompt, reply)


def check_ranks(folder, pool, **options):
    sampling = dict(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True)
    with LLM(folder, workers=pool, **OPTIONS | options) as llm:
        replies = [each.result() for each in [llm.generate(p, **sampling) for p in PROMPTS]]
        status = llm.status()
    oracle = oracle_of(folder)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        oracle.check_greedy(prompt, Reply(reply.token_ids, reply.logprobs))
    return status


def refusal(check, *arguments, **options):
    try:
        check(*arguments, **options)
    except StartupError as error:
        reason = str(error).partition("not supported: ")[2] or str(error)
        return re.sub(r"(fails with \w+):.*", r"\1", reason).partition(". ")[0].rstrip(".")
    return None


def outcome(folder, model_type, pool):
    """Raises if the type is served wrongly."""
    try:
        write_small_model(folder, model_type)
    except Exception:  # these sizes do not suit it, but its default ones can still be examined
        write_default_config(folder, model_type)
        why = refusal(lambda: ShardedModel(read_model_config(folder, "transformers"), Options(), 0))
        return f"Refused: {why}" if why else "Passes the check at start-up, and was not run"
    if why := refusal(check_one_rank, folder):
        return f"Refused: {why}"
    refused = [key for key in ("tp", "pp") if refusal(check_ranks, folder, pool, **{key: 2})]
    return (
        f"Served, but not with {' or '.join(refused)}"
        if refused
        else "Served, also at tp=2 and pp=2"
    )


def write_page(by_outcome, path):
    order = sorted(
        by_outcome, key=lambda key: (key[0] != "S", key[0] != "P", -len(by_outcome[key]))
    )
    rows = (f"| {k} | {len(by_outcome[k])} | {', '.join(sorted(by_outcome[k]))} |\n" for k in order)
    path.write_text(
        "# Model types of transformers\n\n"
        f"These are the causal types of transformers {transformers.__version__} that have no "
        "[family](models.md#families) in aserve.\n"
        "`python -m tests.generic.sweep` writes this page. It serves a small random checkpoint of "
        "each in float32 on the CPU,\nand compares the greedy tokens and their logprobs with "
        "transformers'. A type's other configs may fare otherwise, since\n"
        "[each one is checked at start-up](transformers-models.md#the-check-at-start-up).\n\n"
        "| Outcome | Types | |\n|---|---|---|\n" + "".join(rows)
    )


def serve_each(model_types):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    read_sizes_in_process(setattr)
    results = {}
    with Workers(2) as pool:
        for model_type in model_types:
            with tempfile.TemporaryDirectory() as folder:
                try:
                    results[model_type] = outcome(Path(folder), model_type, pool)
                except Exception as error:
                    results[model_type] = f"{WRONG}: {error!r}"
            print(f"{model_type}: {results[model_type]}", flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--jobs", type=int, default=1, help="each takes three processes")
    parser.add_argument("--output", type=Path, help="write the page here, even after a failure")
    arguments = parser.parse_args()
    native = {name for known, family in FAMILIES.items() for name in (known, *family.wrappers)}
    types = arguments.types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys() - native)
    by_outcome, jobs = defaultdict(list), min(arguments.jobs, len(types))
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    with ProcessPoolExecutor(jobs, get_context("spawn")) as processes:
        for results in processes.map(serve_each, (types[job::jobs] for job in range(jobs))):
            for model_type, result in results.items():
                by_outcome[result].append(model_type)
    wrong = [name for key, names in by_outcome.items() if key.startswith(WRONG) for name in names]
    if arguments.output or not (arguments.types or wrong):
        write_page(by_outcome, arguments.output or PAGE)
    if wrong:
        sys.exit(f"Served wrongly: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
