import json
import shutil
from pathlib import Path

import pytest
import torch

from aserve import StartupError
from aserve.core.drafter_source import read_drafter
from aserve.core.options import Options
from tests.bench.servers import command
from tests.engine import Engine
from tests.models.test_deepseek import reconfigured

TAPS = "eagle_aux_hidden_state_layer_ids"


@pytest.mark.parametrize(
    ("written", "wanted"),
    [
        (dict(method="ngram", num_speculative_tokens=4, prompt_lookup_max=3), ("ngram", None, 4)),
        (dict(method="qwen3_next_mtp", num_speculative_tokens=2), ("mtp", None, 2)),
        (dict(method="dflash", model="a/b"), ("dspark", "a/b", None)),
        (dict(model="a/b"), (None, "a/b", None)),
    ],
)
def test_vllms_speculative_config(written, wanted, caplog):
    for form in written, json.dumps(written):
        options = Options(speculative_config=form)
        assert (options.speculative, options.draft_model, options.num_speculative_tokens) == wanted
    assert ("prompt_lookup_max is not needed" in caplog.text) == ("prompt_lookup_max" in written)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        (dict(speculative="eagle3"), "needs a draft_model"),
        (dict(speculative="mtp", draft_model="a"), "takes no draft_model"),
        (dict(num_speculative_tokens=3), "needs speculative or a draft_model"),
        (dict(speculative_config="{'method': 1}"), "is not JSON"),
        (dict(speculative_config="[]"), "must be a JSON object"),
        (dict(speculative_config=dict(method="medusa")), "a method of ngram"),
        (dict(speculative_config=dict(method=["mtp"])), "a method of ngram"),
        (dict(speculative_config=dict(method="mtp", revision="x")), "'revision'"),
        (dict(speculative_config=dict(method="mtp", num_speculative_tokens=0)), "positive integer"),
        (
            dict(speculative="ngram", speculative_config=dict(method="mtp")),
            "contradicts speculative",
        ),
    ],
)
def test_options_that_do_not_fit_together(options, why):
    with pytest.raises(ValueError, match=why):
        Options(**options)


@pytest.mark.parametrize(
    ("name", "change", "why"),
    [
        ("eagle3/authors", dict(hidden_size=128), "a hidden size of 128, not 64"),
        ("eagle3/authors", dict(vocab_size=300), "a vocabulary of 300, not 259"),
        ("eagle3", dict(eagle_aux_hidden_state_layer_ids=[1, 2, 9]), "after 9 layers"),
        ("eagle3", dict(speculators_model_type="medusa"), "medusa is not supported"),
        ("dspark", dict(markov_head_type="rnn"), "markov_head_type"),
        ("draft", dict(architectures=["EagleLlamaForCausalLM"]), "only EAGLE-3"),
        ("dspark/dflash", dict(architectures=["DFlash2DraftModel"]), "DFlash 2 is not"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(drafter, tmp_path, name, change, why):
    case = drafter(name)
    reconfigured(Path(case.options["draft_model"]), tmp_path, **change)
    with pytest.raises(StartupError, match=why):
        Engine(case.target, draft_model=str(tmp_path))


@pytest.mark.parametrize(
    ("name", "change", "read"),
    [
        ("eagle3/authors", dict(eagle_config={TAPS: [0, 1, 3]}), {TAPS: [1, 2, 4]}),
        ("eagle3/authors", dict(target_layer_ids=[0, 2]), {TAPS: [1, 3]}),
        ("eagle3/authors", {TAPS: [0, 1, 3]}, {TAPS: [0, 1, 3]}),
        ("dspark/dflash", {}, dict(dflash=True)),
        ("dspark/dflash", dict(architectures=["DSparkDraftModel"]), dict(dflash=False)),
    ],
)
def test_each_publishers_way_to_count(drafter, tmp_path, name, change, read):
    reconfigured(Path(drafter(name).options["draft_model"]), tmp_path, **change)
    written = json.loads(read_drafter(tmp_path).config.json)
    assert {key: written[key] for key in read} == read


def test_the_first_eagle_is_not_taken_for_a_draft_model(tmp_path):
    written = dict(architectures=["LlamaForCausalLM"], model_type="llama", num_hidden_layers=1)
    (tmp_path / "config.json").write_text(json.dumps(written))
    with pytest.raises(StartupError, match="only EAGLE-3"):
        read_drafter(tmp_path)


def test_a_step_with_no_room_for_drafts_is_named(checkpoint):
    with Engine(checkpoint(), speculative="ngram", max_num_seqs=1) as engine:
        assert "No token will be drafted" in engine.runner.warnings[0]


def test_other_refusals(drafter, checkpoint):
    for options, why in (
        (dict(speculative="mtp"), "describes no such layers"),
        (dict(speculative="draft", **drafter("dspark").options), "config is that of dspark"),
        (dict(draft_model=str(checkpoint("nemotron_h"))), "recurrent layers"),
        (dict(draft_model=str(checkpoint("deepseek_v4"))), "no other family"),
    ):
        with pytest.raises(StartupError, match=why):
            Engine(checkpoint(vocab_size=259), **options)


def test_another_tokenizer_is_refused_with_what_differs(checkpoint, tmp_path):
    file = shutil.copytree(checkpoint(), tmp_path / "draft") / "tokenizer.json"
    written = json.loads(file.read_text())
    vocabulary = written["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(written))
    with pytest.raises(
        StartupError, match=r"2 ids stand for other tokens: id \d+ is 'b' there, and 'a'"
    ):
        Engine(checkpoint(), draft_model=str(file.parent))


def test_a_pickle_that_holds_more_than_tensors_is_refused(drafter, tmp_path):
    case = drafter("eagle3/authors")
    shutil.copytree(case.options["draft_model"], tmp_path, dirs_exist_ok=True)
    torch.save({"fc.weight": tmp_path}, tmp_path / "pytorch_model.bin")
    with pytest.raises(StartupError, match="cannot be read as tensors alone"):
        Engine(case.target, draft_model=str(tmp_path))


@pytest.mark.parametrize("name", ["mtp", "mtp/qwen", "mtp/nemotron", "dspark/v4"])
def test_draft_layers_that_are_not_in_use_are_named(drafter, name):
    with Engine(drafter(name).target) as engine:
        assert engine.runner.path["unused_drafter"] == name.partition("/")[0]
        assert not engine.runner.warnings


async def test_bench_shows_drafts_and_start_up_names_unused_layers(drafter, capsys, caplog):
    target = drafter("mtp").target
    config = json.dumps(dict(model=str(target), num_speculative_tokens=2))
    sizes = "--input-len", 8, "--output-len", 12, "--requests", 2, "--concurrency", 1
    assert (
        await command("bench", target, "--speculative-config", config, "--device", "cpu", *sizes)
        == 0
    )
    assert "draft tokens were accepted (100%)" in "".join(capsys.readouterr())
    assert "speculative=mtp uses them" in caplog.text
