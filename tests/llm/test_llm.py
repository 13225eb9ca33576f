"""`LLM` over real ranks."""

import json
import subprocess
import sys
import textwrap

import numpy as np
import psutil
import pytest

from aserve import LLM, StartupError
from tests.llm.scripted import until

CPU = dict(device="cpu", dtype="float32", kv_cache_tokens=4096)
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def llm(smollm):
    with LLM(smollm, **CPU) as llm:
        yield llm


def test_a_chat_is_that_of_transformers(llm, smollm):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(smollm)
    prompt = tokenizer.apply_chat_template(FRANCE, add_generation_prompt=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(smollm, dtype="float32")
    length = prompt["input_ids"].shape[1]
    expected = model.generate(**prompt, max_new_tokens=12, do_sample=False)[0, length:].tolist()
    miss, hit = (llm.chat(FRANCE, temperature=0, max_tokens=12).result() for _ in range(2))
    assert miss.token_ids == hit.token_ids == expected
    ends = np.atleast_1d(model.generation_config.eos_token_id)
    assert miss.text == tokenizer.decode([token for token in expected if token not in ends])
    assert miss.usage.prompt_tokens == length
    assert (miss.usage.cached_tokens, hit.usage.cached_tokens > 0) == (0, True)


def test_seeds(llm):
    streams = [llm.generate("Once", seed=seed, temperature=1, max_tokens=8) for seed in (7, 7, 8)]
    first, again, other = (stream.result().text for stream in streams)
    assert first == again != other


async def test_an_abort_gives_the_cache_back(llm):
    async for _ in llm.generate("Once", ignore_eos=True):
        assert llm.status()["free_cache_tokens"] < 4096
        break
    await until(lambda: llm.status()["free_cache_tokens"] == 4096)
    assert (llm.status()["running"], llm.status()["waiting"]) == (0, 0)


def test_a_tiny_temperature_in_half_precision_is_nearly_greedy(checkpoint):
    with LLM(checkpoint(), device="cpu", dtype="float16", kv_cache_tokens=256) as llm:
        sampling = dict(temperature=0.0001, max_tokens=12, ignore_eos=True, logprobs=20, seed=0)
        reply = llm.generate("Hello", **sampling).result()
    assert len(reply.token_ids) == 12
    for logprob, best in zip(reply.logprobs, reply.top_logprobs, strict=True):
        assert logprob > max(best.values()) - 0.01


def test_a_tiny_cache_preempts_and_cuts_the_window(checkpoint, caplog):
    with LLM(checkpoint(), **CPU | {"kv_cache_tokens": 128}) as llm:
        sampling = dict(temperature=0, max_tokens=70, ignore_eos=True)
        alone = [llm.generate(letter * 9, **sampling).result().token_ids for letter in "abc"]
        streams = [llm.generate(letter * 9, **sampling) for letter in "abc"]
        with pytest.raises(ValueError, match=r"200 tokens.* 128 tokens"):
            llm.generate("a" * 200)
        assert [stream.result().token_ids for stream in streams] == alone
        assert llm.status()["preemptions"]
    assert "cut from 1024 to 128" in caplog.text


def test_a_killed_rank_costs_only_a_pause(checkpoint):
    pattern = {"type": "regex", "regex": "([a-z]{3},){100}"}
    kinds = [dict(temperature=0), dict(seed=1), dict(seed=2, response_format=pattern)]
    with LLM(checkpoint(), **CPU) as llm:

        def submit():
            return [llm.generate("Hi", max_tokens=150, ignore_eos=True, **kind) for kind in kinds]

        expected = [stream.result().token_ids for stream in submit()]
        streams = submit()
        for index, _ in enumerate(streams[0]):
            if index == 20:
                psutil.Process(llm.status()["ranks"][0]["pid"]).kill()
        assert [stream.result().token_ids for stream in streams] == expected
        assert llm.status()["restarts"] == 1


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(StartupError, match="no folder"), LLM(tmp_path / "absent"):
        pass


def test_a_script_with_no_guard_that_closes_nothing(checkpoint, tmp_path):
    script = f"""
        import json, sys
        from aserve import LLM
        import psutil

        def use(pp):
            llm = LLM({str(checkpoint())!r}, pp=pp, **{CPU})
            ids = llm.generate("Hi", temperature=0, max_tokens=8).result().token_ids
            return llm, ids, [rank["pid"] for rank in llm.status()["ranks"]]

        llm, first, dropped = use(1)
        del llm
        assert not psutil.pid_exists(dropped[0])
        llm, second, pids = use(2)
        llm.generate("Hi", ignore_eos=True)
        assert first == second and not {{"torch", "mpi4py", "llguidance"}} & sys.modules.keys()
        print(json.dumps(pids))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    run = subprocess.run(
        [sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=120
    )
    assert (run.returncode, run.stderr) == (0, "")
    assert [psutil.pid_exists(pid) for pid in json.loads(run.stdout)] == [False, False]


def test_allowed_token_ids_and_bad_words(llm):
    def greedy(**sampling):
        return llm.chat(FRANCE, temperature=0, max_tokens=12, **sampling)

    assert "Paris" in greedy().result().text
    assert "Paris" not in greedy(bad_words=["Paris"]).result().text
    assert set(greedy(allowed_token_ids=[500, 600]).result().token_ids) <= {500, 600}


def test_only_requests_with_one_salt_share_a_prefix(llm):
    def cached(salt):
        stream = llm.generate(range(1000, 1100), max_tokens=1, cache_salt=salt)
        return stream.result().usage.cached_tokens > 0

    assert [cached(salt) for salt in ("a", "b", None, "a", None)] == [False] * 3 + [True] * 2
