"""Adapters on real ranks: sharded, loaded and unloaded while serving, and after a recovery."""

import os
import shutil
import signal

import pytest

from aserve import LLM, StartupError
from aserve.cli.main import parse
from tests.lora.adapters import PROMPTS, PeftOracle, ask, write_adapter

CPU = dict(device="cpu", dtype="float32")


def check_mixed_batch(llm, oracles):
    asked = [(prompt, name) for prompt in PROMPTS for name in oracles]
    for (prompt, name), stream in [(each, ask(llm, *each, tokens=6)) for each in asked]:
        oracles[name].check(prompt, stream.result())


def test_three_adapters_and_the_base_model_at_tp_2_and_pp_2(pool, base, folders, oracles):
    with LLM(base, workers=pool, tp=2, pp=2, lora_modules=folders, max_loras=2, **CPU) as llm:
        assert llm.status()["adapters"] == [*folders]
        check_mixed_batch(llm, oracles)


def test_loading_interrupts_no_reply_of_groups_that_share_experts(pool, checkpoint, tmp_path):
    base = checkpoint("mixtral", vocab_size=259, num_hidden_layers=2)
    folder = write_adapter(base, tmp_path, target_modules=["q_proj", "o_proj"])
    oracles = {None: PeftOracle(base), "a": PeftOracle(base, folder)}
    with LLM(base, workers=pool, dp=2, ep=2, **CPU) as llm:
        streams = [ask(llm, prompt, tokens=40) for prompt in PROMPTS]
        next(tokens := iter(streams[0]))
        llm.load_adapter("a", folder)
        check_mixed_batch(llm, oracles)
        assert len([*tokens]) == 39
        for prompt, stream in zip(PROMPTS, streams, strict=True):
            oracles[None].check(prompt, stream.result())


def test_a_name_is_loaded_reused_and_unloaded_while_it_serves(pool, base, folders, oracles):
    prompt = PROMPTS[0]
    with LLM(base, workers=pool, pp=2, **CPU) as llm:
        running = {None: ask(llm, prompt, tokens=24)}
        for name in "patterns", "all", "rs":  # each needs more of the stacks than the one before
            llm.load_adapter("policy", folders[name])
            first, again = (ask(llm, prompt, "policy").result() for _ in range(2))
            assert (first.usage.cached_tokens, again.usage.cached_tokens) == (0, 32)
            oracles[name].check(prompt, again)
            running[name] = ask(llm, prompt, "policy", tokens=24)
        with pytest.raises(ValueError, match=r"adapter_config\.json"):
            llm.load_adapter("policy", base)
        oracles["rs"].check(prompt, ask(llm, prompt, "policy").result())
        llm.unload_adapter("policy")
        for call in lambda: ask(llm, prompt, "policy"), lambda: llm.unload_adapter("policy"):
            with pytest.raises(ValueError, match="No adapter is named 'policy'"):
                call()
        for name, stream in running.items():
            oracles[name].check(prompt, stream.result())
        llm.load_adapter("other", folders["all"])
        assert len(llm._host.engine.admin.adapters.held) == 1 and llm.status()["restarts"] == 0


def test_a_faulty_adapter_stops_the_start(pool, checkpoint, folders):
    other = checkpoint("llama", vocab_size=259, hidden_size=32)
    with pytest.raises(StartupError, match=r"adapter all cannot be applied.*base model"):
        LLM(other, workers=pool, lora_modules=folders, **CPU).__enter__()


def test_adapters_and_new_weights_survive_a_recovery(checkpoint, base, folders, oracles, tmp_path):
    """One test for both, since each start of a rank takes seconds."""
    untrained = checkpoint("llama", vocab_size=259, initializer_range=0.1)
    with LLM(untrained, lora_modules={"all": folders["all"]}, **CPU) as llm:
        llm.load_adapter("rs", shutil.copytree(folders["rs"], tmp_path / "rs"))
        shutil.rmtree(tmp_path / "rs")
        llm.update_weights(base)
        tokens = iter(stream := ask(llm, PROMPTS[0], "rs", tokens=200))
        next(tokens)
        os.kill(llm.status()["ranks"][0]["pid"], signal.SIGKILL)
        oracles["rs"].check(PROMPTS[0], stream.result())
        check_mixed_batch(llm, {name: oracles[name] for name in (None, "all", "rs")})
        assert llm.status()["restarts"] == 1


def test_the_flag_takes_both_of_vllms_forms(capsys):
    words = ["serve", "m", "--lora-modules", "a=/x=y", '{"name": "b", "path": "/z"}']
    assert parse(words).lora_modules == {"a": "/x=y", "b": "/z"}
    for faulty, named in ("/x", "is not NAME=FOLDER"), ("a=/other", "given twice"):
        with pytest.raises(SystemExit):
            parse([*words, faulty])
        assert named in capsys.readouterr().err
