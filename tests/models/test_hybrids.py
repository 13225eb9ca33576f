"""Models with recurrent layers give transformers' tokens, however their work is cut and resumed."""

import json
import random
import shutil

import pytest
from safetensors.torch import load_file, save_file

from aserve import LLM, StartupError
from aserve.runner import runner
from aserve.runner.masks import TokenMasks
from tests.checkpoints import HYBRIDS
from tests.engine import Engine, Oracle, Reply
from tests.models.quantized import SCHEMES, write_quantized
from tests.models.test_quantization import scores

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PAGES = {"cpu": 16, "cuda": 128}
BOTH_RULES = ["nemotron_h", "qwen3_5_text"]
# So few tokens are left that n-grams match often, and what follows them is mostly different.
COIN = dict(temperature=30.0, seed=1, logit_bias={40: 1e3, 41: 1e3})


def random_prompt(length):
    return random.Random(length).choices(range(3, 259), k=length)


def check_logprobs(oracle, prompt, reply):
    wanted = oracle.scores(prompt + reply.tokens)[len(prompt) - 1 :]
    assert reply.failure is None and reply.logprobs == pytest.approx(wanted.tolist(), abs=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", HYBRIDS)
def test_batched_chunked_preempted_and_resumed(checkpoint, family, device):
    folder, page = checkpoint(family), PAGES[device]
    options = dict(kv_cache_tokens=7 * page, max_num_batched_tokens=page + 37, max_num_seqs=4)
    prompts = [random_prompt(length) for length in (2 * page + 3, 1, 2, page)]
    with Engine(folder, device=device, **options) as engine:
        assert not engine.runner.warnings
        replies = engine.generate(prompts, max_tokens=page + 9)
        assert engine.scheduler.counters().preemptions
        prompts.append(random_prompt(3 * page + 5))
        replies += engine.generate(prompts[-1:], max_tokens=2 * page)
        # The same prompt again, and then a second turn.
        prompts += [prompts[-1], prompts[-1] + replies[-1].tokens + [7, 8]]
        replies += [engine.generate([prompt], max_tokens=4)[0] for prompt in prompts[-2:]]
        assert engine.scheduler.counters().free_pages == engine.capacity.pages
    assert [reply.cached for reply in replies[-2:]] == [3 * page, 5 * page]
    oracle = Oracle(folder)
    for prompt, reply in zip(prompts, replies, strict=True):
        oracle.check_greedy(prompt, reply)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", BOTH_RULES)
def test_a_state_takes_back_rejected_drafts(checkpoint, family, device):
    folder, page = checkpoint(family), PAGES[device]
    loops = COIN | dict(logit_bias={40: 1e3, 41: 920})  # its drafts are mostly accepted
    requests = [([7, 8], each | dict(max_tokens=page + 130)) for each in (COIN, loops)]
    options = dict(device=device, speculative="ngram", kv_cache_tokens=2048, max_num_seqs=16)
    with Engine(folder, **options) as engine:
        replies = engine.run(requests)
        drafts, steps = sum(plan.drafts for plan in engine.plans), len(engine.plans)
        pieces = sum(len(plan.rows) for plan in engine.plans)
        turns = [[7, 8, *reply.tokens, 9] for reply in replies]
        resumed = engine.generate(turns, max_tokens=3)
    accepted = 2 * (page + 130) - pieces
    assert accepted > 30 and drafts - accepted > 30 and steps < page + 130
    oracle = Oracle(folder)
    for reply, turn, later in zip(replies, turns, resumed, strict=True):
        check_logprobs(oracle, [7, 8], reply)
        assert later.cached > len(turn) - 2 * page
        oracle.check_greedy(turn, later)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", BOTH_RULES)
@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.usefixtures("patient_masks")
def test_a_token_that_runs_again_for_a_late_mask_enters_the_state_once(
    checkpoint, monkeypatch, family, drafts, device
):
    collect, rng = TokenMasks._collect, random.Random(0)

    def often_late(masks, due, ids, step, words):
        if step.number == 0 or rng.random() < 0.4:
            return step.deferred.update(piece.start for piece in due)
        return collect(masks, due, ids, step, words)

    monkeypatch.setattr(TokenMasks, "_collect", often_late)
    folder, prompt = checkpoint(family), random_prompt(PAGES[device])
    options = dict(draft_model=str(checkpoint())) if drafts else {}
    with Engine(folder, device=device, kv_cache_tokens=1024, max_num_seqs=4, **options) as engine:
        sampling = COIN | dict(max_tokens=60) if drafts else dict(max_tokens=24)
        (reply,) = engine.generate([prompt], allowed_token_ids=(40, 41, 42), **sampling)
        accepted = engine.scheduler.counters().accepted_tokens
        (later,) = engine.generate([turn := prompt + reply.tokens], max_tokens=2)
    assert len(engine.plans) + accepted > len(reply.tokens) + 8 and later.cached
    assert bool(accepted) == drafts
    check_logprobs(Oracle(folder), prompt, reply)
    Oracle(folder).check_greedy(turn, later)


def test_stages_and_shards(pool, checkpoint):
    prompts = [random_prompt(50), random_prompt(3)]
    options = dict(device="cpu", dtype="float32", max_num_batched_tokens=32, speculative="ngram")
    for family in HYBRIDS:
        layout = dict(tp=2, pp=2, ep=2 if "moe" in family else 1)
        with LLM(checkpoint(family), workers=pool, max_num_seqs=8, **layout, **options) as llm:
            sampling = COIN | dict(logit_bias={40: 100, 41: 100}, temperature=2)
            streams = [llm.generate(p, max_tokens=16, logprobs=0, **sampling) for p in prompts]
            replies = [stream.result() for stream in streams]
        oracle = Oracle(checkpoint(family))
        for prompt, reply in zip(prompts, replies, strict=True):
            check_logprobs(oracle, prompt, Reply(reply.token_ids, reply.logprobs))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.lengthy
def test_compiled(checkpoint, device):
    folder = checkpoint("nemotron_h", hybrid_override_pattern="M*", num_hidden_layers=2)
    options = dict(kv_cache_tokens=256, max_num_seqs=2, max_num_batched_tokens=32)
    with Engine(folder, device=device, compile=True, **options) as engine:
        Oracle(folder).check_greedy(prompt := random_prompt(40), *engine.generate([prompt]))


@pytest.mark.parametrize("family", HYBRIDS)
def test_quantized(checkpoint, tmp_path, family):
    """As in published checkpoints, a DeltaNet gate stays unquantized beside its projections."""
    # Granite's stacked experts load only with FP8.
    scheme = "compressed fp8 weights" if "granite" in family else "modelopt nvfp4"
    narrow, wide = write_quantized(checkpoint(family), tmp_path, scheme, spared="in_proj_b")
    prompt = random_prompt(30)
    exact = Oracle(wide).scores(prompt)
    got, path = scores(narrow, prompt)
    assert SCHEMES[scheme][2] in path["weights"] and (got - exact).abs().max() < 1e-3
    got, path = scores(wide, prompt, quantization="fp8", kv_cache_dtype="fp8")
    assert path["weights"] == "fp8" and 1e-3 < (got - exact).abs().median() < 0.4 * exact.std()


def test_max_num_seqs_shrinks_to_the_states_that_fit(checkpoint, monkeypatch):
    monkeypatch.setattr(runner, "free_host_memory", lambda: 2 * 500_000)
    with Engine(checkpoint("nemotron_h")) as engine:
        (warning,), capacity = engine.runner.warnings, engine.capacity
        replies = engine.generate([[3 + n] for n in range(20)], max_tokens=2)
    assert f"max_num_seqs is cut from 256 to {capacity.rows}," in warning
    assert 4 < capacity.rows < 20 and capacity.snapshots and capacity.cache_tokens > 100
    assert [len(reply.tokens) for reply in replies] == [2] * 20


def test_a_vision_checkpoint_loads_as_a_text_model(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_5_text"), tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())
    outer = dict(model_type="qwen3_5", architectures=["Qwen3_5ForConditionalGeneration"])
    (folder / "config.json").write_text(json.dumps(outer | dict(text_config=text)))
    stored = load_file(folder / "model.safetensors")
    tensors = {
        name.replace("language_model.", "").replace("model.", "model.language_model.", 1): tensor
        for name, tensor in stored.items()
    }
    others = "model.visual.merger.norm.weight", "mtp.fc.weight"
    tensors |= {name: stored["lm_head.weight"].clone() for name in others}
    save_file(tensors, folder / "model.safetensors")
    with Engine(folder) as engine:
        assert not engine.runner.warnings
        Oracle(checkpoint("qwen3_5_text")).check_greedy([5, 6, 7], *engine.generate([[5, 6, 7]]))


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (dict(time_step_limit=[0.1, 2]), "time_step_limit"),
        (dict(layers_block_type=["mamba", "mlp"]), "no attention layer"),
        (dict(layers_block_type=["attention", "conv"]), "layers_block_type"),
        (dict(n_groups=4), "4 groups do not divide 6"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(checkpoint, tmp_path, change, why):
    written = json.loads((checkpoint("nemotron_h") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(written | change))
    with pytest.raises(StartupError, match=why):
        Engine(tmp_path)
