"""Data-parallel groups that share their experts, over real ranks."""

import json
import os
import shutil
from itertools import product

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from aserve import LLM, Workers
from aserve.bench.checkpoints import write_checkpoint
from aserve.core.checkpoint import fetch_checkpoint
from aserve.core.model_config import read_model_config
from aserve.core.options import Options
from aserve.core.plan_query import PlanQuery
from aserve.runner.plan_report import describe
from tests.engine import Engine, Oracle, Reply
from tests.llm.test_replicas import wait_until
from tests.models.test_deepseek import SMALL_FLASH
from tests.models.test_transformers import random_prompts
from tests.moe.test_backends import DEEP, OPTIONS
from tests.moe.test_expert_parallelism import EXACT
from tests.workers.harness import real_load, serving

SLOW = "ASERVE_TEST_SLOW" in os.environ
SMALL = dict(max_num_batched_tokens=32, max_num_seqs=4, kv_cache_tokens=512)
ON_ONE_GPU = OPTIONS | dict(dp=2, ep=2)
LAYOUTS = {
    "dp": dict(dp=2, ep=2),
    "tp": dict(dp=2, tp=2, ep=4),
    "pp": dict(dp=2, pp=2, ep=2),
    "drafts": dict(dp=4, ep=4, speculative="ngram"),
}
FAMILIES = [
    "deepseek_v3", "deepseek_v32", "deepseek_v4", "granitemoe", "nemotron_h", "gpt_oss",
    "qwen3_next", "gemma4_text/experts",
]  # fmt: skip
# Nemotron's first stage has no experts.
FEW = [("deepseek_v4", "dp"), ("deepseek_v3", "tp"), ("deepseek_v3", "pp"), ("nemotron_h", "pp")]


async def check(client, oracle):
    """The last group works alone, and then all have batches of different sizes and kinds."""
    dp = client.groups
    prompts = iter(random_prompts(40, 3, 70, 9, 21))
    for groups in [dp - 1], [0, dp - 1, 0, 1]:
        asked = [(prompt := next(prompts), client.submit(prompt, 5, group=g)) for g in groups]
        await client.until(lambda asked=asked: all(id in client.ended for _, id in asked))
        for prompt, id in asked:
            oracle.check_greedy(prompt, Reply(client.tokens[id], client.logprobs[id]))
    await client.all_pages_return()
    return [rank.path for rank in client.deployment.ready.ranks]


@pytest.mark.parametrize(("family", "layout"), [*product(FAMILIES, LAYOUTS)] if SLOW else FEW)
async def test_every_layout_gives_the_tokens_of_transformers(pool, checkpoint, family, layout):
    folder = checkpoint(family, vocab_size=259)
    async with serving(real_load(folder, **LAYOUTS[layout], **SMALL), pool) as client:
        for path in await check(client, Oracle(folder)):
            assert path["dispatch"].startswith("all-to-all of variable size")


@pytest.mark.skipif(not SLOW, reason="ASERVE_TEST_SLOW is not set")
def test_the_real_granite_gives_the_texts_of_one_rank(pool):
    folder, texts = fetch_checkpoint("ibm-granite/granite-3.1-1b-a400m-instruct"), []
    questions = ["Name three primes.", "Why is the sky blue? Be brief.", "Say hello in French."]
    for layout in {}, dict(dp=2, ep=2):
        with LLM(folder, workers=pool, kv_cache_tokens=512, **layout, **EXACT) as llm:
            chats = [[{"role": "user", "content": question}] for question in questions]
            streams = [llm.chat(chat, max_tokens=16, temperature=0) for chat in chats]
            texts.append([stream.result().text for stream in streams])
            assert all(group["generated_tokens"] for group in llm.status()["groups"])
    print(texts)
    assert texts[0] == texts[1] and all(texts[0])


def test_a_killed_rank_changes_no_reply(pool, checkpoint):
    def submit():
        kinds = dict(temperature=0), dict(seed=1), dict(seed=2, top_k=20)
        return [llm.generate("Hi", max_tokens=40, ignore_eos=True, **kind) for kind in kinds]

    folder = checkpoint("granitemoe", vocab_size=259)
    with LLM(folder, dp=2, ep=2, workers=pool, **SMALL, **EXACT) as llm:
        expected = [stream.result().token_ids for stream in submit()]
        streams, victim = submit(), llm.status()["ranks"][1]["pid"]
        wait_until(lambda: llm.status()["generated_tokens"] > 120)
        psutil.Process(victim).kill()
        assert [stream.result().token_ids for stream in streams] == expected
        assert llm.status()["restarts"] == 1


def test_the_plan_shows_groups_and_replicas(checkpoint):
    config = read_model_config(checkpoint("deepseek_v3", vocab_size=259))

    def plan(**options):
        return "\n".join(describe(PlanQuery(config, Options(**options))))

    shared, alone = plan(dp=3, ep=3), plan()
    last = shared[shared.index("Rank 2: group 2, stage 0") :]
    assert "3 data-parallel groups share their experts" in shared and "Experts: 6 to 8" in last
    assert "all-to-all" in last and "all-reduce" not in last and "each of the 3 groups" in last
    assert alone[: alone.index("On devices")] in plan(dp=2)
    both = plan(dp=4, ep=2, pp=2)
    assert "2 replicas that share nothing take 8 devices" in both and both.count("Rank ") == 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "dispatch"),
    [
        ({}, "peer memory"),
        (dict(enforce_eager=True), "peer memory"),
        (dict(speculative="ngram"), "peer memory"),
        (dict(allreduce="nccl"), "all-to-all of fixed size"),
    ],
)
async def test_two_groups_on_one_gpu(checkpoint, options, dispatch):
    folder = checkpoint("deepseek_v3", num_hidden_layers=2, vocab_size=259)
    load = real_load(folder, device="cuda", share_gpu=True, dp=2, ep=2, **options, **SMALL)
    async with serving(load, None) as client:
        for path in await check(client, Oracle(folder)):
            assert path["dispatch"].startswith(dispatch)
            assert (path["graphs"] == "0") == ("enforce_eager" in options)


# Sizes that Mega MoE takes, and two of 16 experts a token.
MEGA_V4 = SMALL_FLASH | dict(
    hidden_size=1024, moe_intermediate_size=512, n_routed_experts=16, num_experts_per_tok=2
)


@pytest.fixture(scope="module")
def small_v4(tmp_path_factory):
    """In the makers' formats."""
    write_checkpoint(MEGA_V4, folder := tmp_path_factory.mktemp("v4") / "model")
    return folder


def with_dspark(source, folder):
    """A copy that holds three layers of DSpark too."""
    layers = dict(num_hidden_layers=3, compress_ratios=[0] * 3, num_hash_layers=0)
    write_checkpoint(MEGA_V4 | layers, folder / "layers")
    shapes = {
        "0.main_proj": (1024, 2048),
        "0.main_norm": (1024,),
        "2.confidence_head.proj": (1, 1040),
    }
    shapes |= {f"2.markov_head.markov_w{n}": (MEGA_V4["vocab_size"], 16) for n in (1, 2)}
    tensors = {f"mtp.{name}.weight": torch.randn(shape) / 32 for name, shape in shapes.items()}
    renames = ("layers.", "mtp."), ("hc_head", "mtp.2.hc_head"), ("norm", "mtp.2.norm")
    for file in (folder / "layers").glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            tensors |= {name.replace(a, b, 1): tensor for a, b in renames if name.startswith(a)}
    for file in source.glob("*.safetensors"):
        tensors |= load_file(file)
    copy = shutil.copytree(source, folder / "model", ignore=shutil.ignore_patterns("model*"))
    save_file(tensors, copy / "model.safetensors")
    settings = dict(block_size=3, target_layer_ids=[1, 3], noise_token_id=7, markov_rank=16)
    config = MEGA_V4 | {f"dspark_{key}": value for key, value in settings.items()}
    config["compress_ratios"] = [*config["compress_ratios"][:4], 0, 0, 0]
    (copy / "config.json").write_text(json.dumps(config))
    return copy


@pytest.mark.parametrize("speculative", [None, "dspark"])
@pytest.mark.parametrize("backend", [pytest.param("mega", marks=DEEP)])
def test_v4_is_as_near_to_exact_as_the_reference(small_v4, tmp_path, backend, speculative):
    """The first prompt runs alone, which leaves the other rank with no tokens."""
    prompts, texts, found = random_prompts(200, 150, 30), [], []
    folder = with_dspark(small_v4, tmp_path) if speculative else small_v4
    options = ON_ONE_GPU | dict(max_num_seqs=4, max_num_batched_tokens=128, speculative=speculative)
    sampling = dict(max_tokens=16, ignore_eos=True, seed=0, logprobs=0, prompt_logprobs=0)
    with LLM(folder, moe_backend=backend, **options) as llm:
        for batch in prompts[:1], prompts[1:]:
            streams = [llm.generate(each, **sampling) for each in batch]
            for prompt, reply in zip(batch, [each.result() for each in streams], strict=True):
                texts.append(prompt + reply.token_ids)
                found.append(reply.prompt_logprobs[1 - len(prompt) :] + reply.logprobs)
        assert (llm.status()["drafted_tokens"] > 0) == bool(speculative)
        for rank in llm.status()["ranks"]:
            assert rank["path"]["moe_backend"].startswith("mega")
            assert rank["path"]["dispatch"].startswith("mega")
    with Engine(small_v4, dtype="bfloat16") as engine:
        replies = engine.generate(texts, max_tokens=1, prompt_logprobs=0)
    exact = [*map(Oracle(small_v4).scores, texts)]

    def error(scores, part):
        """A median, because rounding changes some tokens' choice of experts."""
        errors = [(torch.tensor(a) - b)[part] for a, b in zip(scores, exact, strict=True)]
        return torch.cat(errors).abs().median()

    bound = 2 * error([reply.prompt_logprobs for reply in replies], slice(None))
    print(f"prompts {error(found, slice(-16))}, replies {error(found, slice(-16, None))}, {bound=}")
    assert error(found, slice(-16)) < bound and error(found, slice(-16, None)) < bound


@pytest.mark.parametrize(
    ("backend", "dispatch"),
    [
        pytest.param("triton", "peer memory", marks=pytest.mark.gpu),
        pytest.param("mega", "mega", marks=DEEP),
    ],
)
def test_ten_loads_leave_no_memory_behind(small_v4, backend, dispatch):
    """Nothing else may use the GPU meanwhile."""
    options, free = ON_ONE_GPU | dict(max_num_batched_tokens=16, moe_backend=backend), []
    with Workers(2) as workers:
        for _ in range(10):
            with LLM(small_v4, workers=workers, **options) as llm:
                assert llm.generate([5, 6], max_tokens=2, ignore_eos=True).result().token_ids
                assert llm.status()["ranks"][0]["path"]["dispatch"].startswith(dispatch)
            free.append(torch.cuda.mem_get_info()[0])
    assert free[0] - free[-1] < 64e6
