"""Each family gives transformers' tokens with no image, one and three, in one batch."""

import os
import shutil

import psutil
import pytest
from safetensors.torch import load_file, save_file

from aserve import LLM
from aserve.core.model_config import read_model_config
from aserve.core.options import Options
from aserve.core.plan_query import PlanQuery
from aserve.runner.plan_report import describe
from tests.drafters.oracles import qwen_mtp
from tests.vision.checkpoints import FAMILIES, IMAGE, asking, conversations, picture
from tests.vision.oracle import Oracle

pytestmark = pytest.mark.usefixtures("no_children")
slow = pytest.mark.skipif(not os.environ.get("ASERVE_TEST_SLOW"), reason="needs ASERVE_TEST_SLOW=1")
SIZES = dict(device="cpu", dtype="float32", max_num_seqs=8, max_num_batched_tokens=24)
GREEDY = dict(temperature=0, max_tokens=10, ignore_eos=True, logprobs=0)
TOWERS = dict(nemotron_h_omni="Radio", qwen3_5="Qwen35", gemma3="Gemma3", gemma4="Gemma4")
TOWERS |= dict(qwen3_5_moe="Qwen35", gemma4_unified="Gemma4Unified", idefics3="Idefics3")
TOWERS |= dict(smolvlm="Idefics3")


def only(*quick):
    return [each if each in quick else pytest.param(each, marks=slow) for each in FAMILIES]


def answer_all(llm, chats, **sampling):
    return [stream.result() for stream in [llm.chat(chat, **GREEDY | sampling) for chat in chats]]


def check(folder, chats, replies):
    oracle = Oracle(folder)
    for chat, reply in zip(chats, replies, strict=True):
        oracle.check_greedy(chat, reply)


@pytest.mark.parametrize(
    "family", only(*TOWERS.keys() - {"qwen3_5_moe", "smolvlm"}, "gemma4/small", "qwen3_vl", "llava")
)
def test_a_family_on_two_stages_of_two_ranks(seeing, pool, family):
    folder, chats = seeing(family), conversations()
    with LLM(folder, workers=pool, tp=2, pp=2, **SIZES) as llm:
        replies, status = answer_all(llm, chats), llm.status()
    check(folder, chats, replies)
    tower = TOWERS.get(family.partition("/")[0], "WholeTower")
    assert [rank["path"].get("encoder") for rank in status["ranks"]] == [f"{tower} eagerly"] * 2 + [
        None
    ] * 2
    assert status["model_impl"] == ("transformers" if family == "llava/olmo2" else "aserve")


@pytest.mark.parametrize("family", only("qwen3_5", "gemma3"))
def test_prefix_hits_preemption_and_drafts_change_no_token(seeing, pool, family):
    folder = seeing(family)
    chats = [asking("Look: ", picture(seed), "abc abc abc ab") for seed in (1, 2, 3, 1, 2, 3)]
    oracle = Oracle(folder)
    cache = 2 * oracle.inputs(chats[0])["input_ids"].shape[1] + 48
    with LLM(folder, workers=pool, speculative="ngram", kv_cache_tokens=cache, **SIZES) as llm:
        first, again, other = (llm.chat(chats[n], **GREEDY).result() for n in (0, 0, 1))
        assert llm.status()["encoded_images"] == 2
        # They share the text before the image, and not one page that holds a part of it.
        assert other.usage.cached_tokens <= 16 < again.usage.cached_tokens
        replies = answer_all(llm, chats, max_tokens=48, logit_bias={70: 30, 71: 30})
        assert llm.status()["preemptions"] and llm.status()["accepted_tokens"]
    check(folder, [chats[0], chats[0], chats[1]], [first, again, other])
    for chat, reply in zip(chats, replies, strict=True):
        _, lines = oracle.logprobs(chat, reply.token_ids)
        assert reply.logprobs == pytest.approx(lines[range(48), reply.token_ids].tolist(), abs=1e-3)


@pytest.mark.parametrize("family", only("nemotron_h_omni"))
def test_a_killed_rank_changes_no_reply(seeing, family):
    folder, chats = seeing(family), conversations()
    with LLM(folder, **SIZES) as llm:
        victim = psutil.Process(llm.status()["ranks"][0]["pid"])
        # transformers could not score a reply in which the random model wrote its image token.
        sampling = GREEDY | dict(max_tokens=150, logit_bias={IMAGE: -100})
        streams = [llm.chat(chat, **sampling) for chat in chats]
        next(tokens := iter(streams[-1]))
        victim.kill()
        assert len([*tokens]) == 149
        replies = [stream.result() for stream in streams]
        assert llm.status()["restarts"] == 1
    check(folder, chats, replies)


@pytest.mark.parametrize(
    "layout", [dict(dp=2, ep=2, pp=2), pytest.param(dict(dp=2, ep=2), marks=slow)], ids=str
)
def test_groups_that_share_experts_step_together_while_one_encodes(seeing, pool, layout):
    folder, chats = seeing("nemotron_h_omni"), conversations()[::-1]
    with LLM(folder, workers=pool, **layout, **SIZES) as llm:
        replies = [*answer_all(llm, chats[:1]), *answer_all(llm, chats)]
        assert all(group["generated_tokens"] for group in llm.status()["groups"])
    check(folder, [chats[0], *chats], replies)


def test_a_drafter_with_weights_follows_three_axis_positions(seeing, checkpoint, pool, tmp_path):
    original, chats = seeing("qwen3_5"), conversations()
    (tmp_path / "text").mkdir()
    drafts = load_file(qwen_mtp(checkpoint, tmp_path / "text").target / "model.safetensors")
    drafts = {name: each for name, each in drafts.items() if name.startswith("mtp.")}
    folder = shutil.copytree(original, tmp_path / "model")
    save_file(load_file(original / "model.safetensors") | drafts, folder / "model.safetensors")
    with LLM(folder, workers=pool, pp=2, speculative="mtp", **SIZES) as llm:
        replies = [answer_all(llm, [chat])[0] for chat in chats]
        assert llm.status()["drafted_tokens"]
    check(original, chats, replies)


def test_a_draft_model_gets_no_images_embeddings(seeing, checkpoint, pool):
    folder, chat, small = seeing("qwen3_vl"), conversations()[1], checkpoint(hidden_size=32)
    with LLM(folder, workers=pool, draft_model=str(small), **SIZES) as llm:
        replies = answer_all(llm, [chat])
        assert llm.status()["drafted_tokens"]
    check(folder, [chat], replies)


def test_the_plan_counts_the_tower_on_the_first_stage(seeing):
    folder = seeing("idefics3")
    stored = load_file(folder / "model.safetensors").items()
    size = sum(each.nbytes for name, each in stored if "vision" in name or "connector" in name)
    query = PlanQuery(read_model_config(folder), Options(pp=2, dtype="float32"))
    assert [line for line in describe(query) if "tower" in line] == [
        f"    the whole vision tower, of {size:,} bytes"
    ]


def test_fp8_leaves_the_reply_near(seeing, pool):
    folder, chat = seeing("nemotron_h_omni"), conversations()[1]
    with LLM(folder, workers=pool, quantization="fp8", kv_cache_dtype="fp8", **SIZES) as llm:
        (reply,), path = answer_all(llm, [chat]), llm.status()["ranks"][0]["path"]
    _, lines = Oracle(folder).logprobs(chat, reply.token_ids)
    errors = lines[range(10), reply.token_ids] - lines.new_tensor(reply.logprobs)
    assert path["weights"] == "fp8" and 1e-3 < errors.abs().median() < 0.3 * lines.std()
