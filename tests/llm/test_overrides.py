"""The options that replace parts of a checkpoint, and those for seeds and prefixes."""

import gc
import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

from aserve import LLM
from aserve.core.errors import StartupError
from aserve.core.options import Options
from aserve.core.overrides import find_model
from aserve.llm.params import Params
from aserve.text.chat import Chat
from tests.llm.harness import scripted_engine
from tests.text.folders import edit, write_folder

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
HELLO = [{"role": "user", "content": "Hi"}]


def test_real_ranks_obey_them(checkpoint, pool, tmp_path):
    folder, prompt = shutil.copytree(checkpoint(rope_theta=500.0), tmp_path / "m"), [*range(9, 99)]
    (tmp_path / "t").mkdir()
    for name in "tokenizer.json", "tokenizer_config.json":
        shutil.move(folder / name, tmp_path / "t")
    changes = {"rope_scaling": YARN, "rms_norm_eps": 0.01}
    options = dict(hf_overrides=changes, tokenizer=tmp_path / "t", enable_prefix_caching=False)
    with LLM(folder, workers=pool, device="cpu", **options) as llm:
        replies = [llm.generate(prompt, max_tokens=1, logprobs=0).result() for _ in range(2)]
        assert (llm.status()["max_model_len"], llm.status()["cached_tokens"]) == (4096, 0)
        choice = {"type": "regex", "regex": "yes"}
        assert llm.generate("a", response_format=choice).result().text == "yes"
        llm.update_weights(folder)
    rope = YARN | {"rope_theta": 500.0}
    oracle = AutoModelForCausalLM.from_pretrained(folder, rope_parameters=rope, rms_norm_eps=0.01)
    with torch.no_grad():
        expected = oracle(torch.tensor([prompt])).logits[0, -1].log_softmax(0)
    for reply in replies:
        assert reply.logprobs[0] == pytest.approx(expected[reply.token_ids[0]].item(), abs=1e-3)


@pytest.mark.parametrize(
    ("written", "changes", "expected"),
    [
        (
            {"rope_scaling": YARN},
            {"rope_scaling": None},
            {"rope_scaling": {"rope_type": "default"}},
        ),
        (
            {"rope_scaling": YARN},
            {"rope_parameters": {"factor": 2}},
            {"rope_scaling": YARN | {"factor": 2}},
        ),
        (
            {"rope_parameters": {"rope_theta": 5}},
            {"rope_theta": 7},
            {"rope_parameters": {"rope_theta": 7}},
        ),
    ],
)
def test_rope_changes_whichever_way_the_file_spells_it(tmp_path, written, changes, expected):
    found = find_model(str(write_folder(tmp_path, **written)), Options(hf_overrides=changes))
    assert expected.items() <= json.loads(found.config.json).items()


@pytest.mark.parametrize("nested", [True, False])
def test_changes_reach_a_language_model_within_another_and_alter_no_file(tmp_path, nested):
    text = json.loads((write_folder(tmp_path) / "config.json").read_text())
    written = json.dumps({"model_type": "gemma3", "text_config": text})
    (tmp_path / "config.json").write_text(written)
    changes = {"max_position_embeddings": 77}
    found = find_model(
        str(tmp_path), Options(hf_overrides={"text_config": changes} if nested else changes)
    )
    assert found.config.context_length == 77 and (tmp_path / "config.json").read_text() == written
    private = found.frontend_folder
    del found
    gc.collect()
    assert not private.exists() and (tmp_path / "tokenizer.json").exists()


async def test_the_template_its_variables_and_the_sampling_defaults(tmp_path, monkeypatch):
    (path := tmp_path / "own.jinja").write_text(
        "\ufeff{{ enable_thinking }}{{ messages[0].content }}"
    )
    (tmp_path / "chat_template.jinja").write_text("{{ 'not this' }}")
    (tmp_path / "generation_config.json").write_text('{"top_k": 5, "eos_token_id": 9}')
    options = dict(
        chat_template=str(path),
        default_chat_template_kwargs='{"enable_thinking": false}',
        generation_config="vllm",
        override_generation_config={"temperature": 0.5, "max_new_tokens": 7},
    )
    async with scripted_engine(tmp_path, monkeypatch, **options) as harness:
        preparer = harness.engine.preparer
        for asked, prompt in ({}, "FalseHi"), ({"reasoning_effort": "high"}, "TrueHi"):
            job = preparer.chat(Chat(messages=HELLO, **asked), Params(max_tokens=99))
            assert preparer.tokenizer.decode(job.prompt) == prompt
        sampling = job.sampling
        assert (sampling.temperature, sampling.top_k, sampling.max_tokens) == (0.5, 0, 7)
        assert 9 in sampling.stop_token_ids


async def test_a_seed_repeats_a_run_and_not_a_reply(tmp_path, monkeypatch):
    async def seeds(**options):
        async with scripted_engine(tmp_path, monkeypatch, **options) as harness:
            return [harness.submit(**own).job.sampling.seed for own in ({}, {}, {"seed": 3})]

    first = await seeds(seed=0)
    assert first == await seeds(seed=0) != await seeds() and first[0] != first[1] and first[2] == 3


def test_a_revision_chooses_among_the_hubs_snapshots(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for part in "refs", "snapshots":
        (tmp_path / "models--a--b" / part).mkdir(parents=True)
    for branch, commit, length in ("main", "1" * 40, 10), ("v2", "2" * 40, 20):
        (tmp_path / "models--a--b/refs" / branch).write_text(commit)
        folder = write_folder(tmp_path / "models--a--b/snapshots" / commit)
        edit(folder / "config.json", max_position_embeddings=length)
        (folder / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    found = (find_model("a/b", Options(revision=each)) for each in (None, "v2", "2" * 40))
    assert [each.config.context_length for each in found] == [10, 20, 20]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (dict(chat_template="absent.jinja"), "no template, nor a file"),
        (dict(chat_template="{% if"), "not valid Jinja"),
        (dict(tokenizer="/absent"), "no folder"),
        (dict(generation_config="/absent"), "auto, vllm or a folder"),
        (dict(override_generation_config={"presence_penalty": 1}), "cannot set presence_penalty"),
        (dict(hf_overrides={"rope_scaling": "yarn"}), "must be a JSON object"),
    ],
)
async def test_faulty_ones_are_named(tmp_path, monkeypatch, options, words):
    with pytest.raises(StartupError, match=words):
        async with scripted_engine(tmp_path, monkeypatch, **options):
            pass
