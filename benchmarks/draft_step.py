"""What a whole step with drafts costs one stream, with random drafters of published sizes.

python -m benchmarks.draft_step FOLDER DRAFTERS

FOLDER holds a Llama. The drafters are written to DRAFTERS/eagle3 and DRAFTERS/dspark. They are
always wrong, so `aserve bench --draft-model` shows with them what a useless drafter loses.
"""

import json
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

from aserve.core.drafter_source import read_drafter
from aserve.core.model_config import read_model_config
from aserve.core.options import Options
from aserve.models.sharded import ShardedModel
from aserve.sched.draft_budget import DraftBudget
from tests.engine import Engine

PROMPT, TOKENS, ROUNDS = list(range(100, 228)), 128, 5
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DRAFTS = {"eagle3": 3, "dspark": 7}


def configs(target):
    depth, vocabulary = target["num_hidden_layers"], target["vocab_size"]
    eagle3 = dict(num_hidden_layers=1, draft_vocab_size=min(32000, vocabulary // 2))
    dspark = dict(
        architectures=["Qwen3DSparkModel"], model_type="qwen3", num_hidden_layers=5,
        head_dim=target["hidden_size"] // target["num_attention_heads"], block_size=7,
        mask_token_id=0, markov_rank=256, target_layer_ids=[n * depth // 5 for n in range(5)],
    )  # fmt: skip
    return {"eagle3": target | eagle3, "dspark": target | dspark}


def write_drafter(target, folder, config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    drafter = ShardedModel(read_model_config(target), Options(), 0, read_drafter(folder)).drafter
    tensors = {
        each.name: (0.02 * torch.randn(each.shard.shape, device=DEVICE)).bfloat16().cpu()
        for each in drafter.weights()
    }
    if "d2t" in tensors:
        tensors["d2t"] = torch.zeros_like(tensors["d2t"], dtype=torch.int64)
    save_file(tensors, folder / "model.safetensors")


def step_milliseconds(target, **options):
    """The drafts' number is held, though it would fall to none. Each step yields one token."""
    times = []
    with (
        mock.patch.object(DraftBudget, "observe"),
        Engine(target, device="auto", dtype="auto", max_model_len=4096, **options) as engine,
    ):
        for _ in range(ROUNDS):
            engine.plans.clear()
            started = time.perf_counter()
            engine.generate([PROMPT], max_tokens=TOKENS, temperature=1.0)
            times.append(1e3 * (time.perf_counter() - started) / len(engine.plans))
    return statistics.median(times), statistics.median(plan.drafts for plan in engine.plans)


if __name__ == "__main__":
    target, drafters = map(Path, sys.argv[1:])
    plain, _ = step_milliseconds(target)
    print(f"a plain step: {plain:.3f} ms")
    for kind, config in configs(json.loads((target / "config.json").read_text())).items():
        if not (drafters / kind).exists():
            write_drafter(target, drafters / kind, config)
        options = dict(draft_model=str(drafters / kind), num_speculative_tokens=DRAFTS[kind])
        took, drafts = step_milliseconds(target, **options)
        print(f"{kind} with {drafts:g} drafts: {took:.3f} ms, {took / plain:.3f} times that")
