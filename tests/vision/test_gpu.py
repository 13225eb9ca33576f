"""Images in CUDA graphs, through the public API."""

import pytest
import torch

from aserve import LLM, Workers
from tests.vision.checkpoints import conversations
from tests.vision.oracle import Oracle

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("no_children")]
SIZES = dict(device="cuda", max_num_seqs=4, max_num_batched_tokens=32, kv_cache_tokens=2048)
GREEDY = dict(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)


def errors(oracle, chat, reply):
    _, lines = oracle.logprobs(chat, reply.token_ids)
    return (lines[range(8), reply.token_ids] - torch.tensor(reply.logprobs)).abs() / lines.std()


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3", "gemma4", "idefics3"])
def test_a_family_in_graphs_gives_transformers_tokens(seeing, family):
    folder, chats = seeing(family), conversations()
    with LLM(folder, dtype="float32", **SIZES) as llm:
        replies = [stream.result() for stream in [llm.chat(chat, **GREEDY) for chat in chats]]
        assert llm.status()["ranks"][0]["path"]["encoder"].endswith("in graphs")
    oracle = Oracle(folder)
    for chat, reply in zip(chats, replies, strict=True):  # cuDNN convolves float32 as TF32
        assert errors(oracle, chat, reply).max() < 0.02


@pytest.mark.timeout(600)
def test_a_compiled_llama_leaves_nothing_for_an_fp8_omni(checkpoint, seeing):
    """One request at a time, since batching changes rounding."""
    folder, chats = seeing("nemotron_h_omni"), conversations()

    def omni(**options):
        with LLM(folder, dtype="bfloat16", quantization="fp8", **SIZES, **options) as llm:
            replies = [llm.chat(chat, **GREEDY).result() for chat in chats]
            (rank,) = llm.status()["ranks"]
        assert (rank["path"]["encoder"], rank["path"]["weights"]) == ("Radio in graphs", "fp8")
        return replies, rank["pid"]

    with Workers(1) as pool:
        with LLM(checkpoint(), workers=pool, compile=True, dtype="bfloat16", **SIZES) as llm:
            assert llm.generate([5, 6, 7], **GREEDY).result().token_ids
            (compiled,) = llm.status()["ranks"]
        reused, pid = omni(workers=pool)
    fresh, other_pid = omni()
    assert "inductor" in compiled["path"]["kernels"] and compiled["pid"] == pid != other_pid
    oracle = Oracle(folder)
    for chat, reply, wanted in zip(chats, reused, fresh, strict=True):
        assert (reply.token_ids, reply.logprobs) == (wanted.token_ids, wanted.logprobs)
        assert errors(oracle, chat, reply).median() < 0.4
