"""config.json as people write it: what is followed, what is tolerated and what is refused."""

import json
from pathlib import Path

import pytest

from aserve import StartupError
from aserve.core.model_config import parse_model_config
from aserve.core.options import Options
from aserve.core.sharding import split_aligned
from aserve.layers.mixer import Mixer
from aserve.models.sharded import ShardedModel
from tests.checkpoints import FAMILIES, MORE_FAMILIES, SMALL

ALTERNATING = dict(layer_types=["sliding_attention", "full_attention"] * 2, sliding_window=9)
NULLS = dict.fromkeys(["attention_bias", "mlp_bias", "use_sliding_window", "tie_word_embeddings"])


def build(family, options=None, rank=0, **changes):
    written = SMALL | (FAMILIES | MORE_FAMILIES)[family] | changes
    written = json.loads(json.dumps(written | {"model_type": family.partition("/")[0]}))
    return ShardedModel(
        parse_model_config(written, Path("absent/config.json")), options or Options(), rank
    )


@pytest.mark.parametrize(
    ("family", "changes", "windows"),
    [
        ("llama", ALTERNATING, [None] * 4),
        ("granite", ALTERNATING, [None] * 4),
        ("mixtral", ALTERNATING, [9] * 4),
        ("qwen3_moe", ALTERNATING | dict(use_sliding_window=True), [9] * 4),
        ("qwen3", ALTERNATING | dict(use_sliding_window=True), [9, None] * 2),
        ("mistral", ALTERNATING, [9, None] * 2),
        ("mistral", dict(sliding_window=None), [None] * 4),
        ("llama", NULLS | dict(sliding_window=0, rope_scaling=False), [None] * 4),
        ("qwen2", NULLS | dict(sliding_window=-1, layer_types=["full_attention"]), [None] * 4),
        ("granite", dict(layer_types=["attention"] * 4, attention_multiplier=None), [None] * 4),
        ("deepseek_v2", NULLS | dict(topk_method="greedy", n_group=0, topk_group=0), [None] * 4),
        ("deepseek_v3", NULLS | dict(head_dim=0), [None] * 4),
    ],
)
def test_windows_and_keys_that_mean_nothing(family, changes, windows):
    assert [
        each.cache_spec.window for each in build(family, **changes).model.find(Mixer)
    ] == windows


@pytest.mark.parametrize(
    ("family", "changes", "why"),
    [
        ("llama", dict(hidden_size=2, head_dim=None), "hidden_size is less than"),
        ("mistral", dict(sliding_window=0), "sliding_window is 0"),
        ("mistral", dict(layer_types=["mamba"] * 4), "layer_types has mamba"),
        ("gpt_oss", dict(layer_types=["full_attention"]), "names 1 of 4 layers"),
        ("deepseek_v3", dict(n_group=0), "needs n_group"),
        ("gemma3_text", dict(hidden_activation="relu"), "relu is not supported"),
        ("gemma3_text", dict(use_bidirectional_attention=True), "use_bidirectional_attention"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(family, changes, why):
    with pytest.raises(StartupError, match=why):
        build(family, **changes)


def test_glms_draft_layer_is_expected_and_a_further_one_is_not():
    names = [f"model.layers.{index}.eh_proj.weight" for index in (4, 5, 40)]
    assert build("glm4_moe").unused_tensors(names) == names[1:]


@pytest.mark.parametrize("parts", [2, 3, 8, 16])
def test_no_rank_cuts_an_mxfp4_block(parts):
    assert not any(span.start % 32 for span in split_aligned(2880, parts, 32))


def test_gemma_4_as_its_makers_write_it():
    """`save_pretrained` writes `per_layer_config` instead, which the other tests read."""
    slots = [each.cache_spec.slot for each in build("gemma4_text/experts").model.find(Mixer)]
    assert slots == [(2, 2, 16), (2, 1, 32)] * 2
    names = [f"model.layers.{index}.self_attn.k_norm.weight" for index in (5, 6, 7, 8)]
    assert build("gemma4_text/shared").unused_tensors(names) == names[3:]


def test_stages_may_not_separate_layers_from_the_cache_they_share():
    with pytest.raises(StartupError, match=r"last 8 layers share a cache.* up to 1 works"):
        build("gemma4_text/shared", Options(pp=2), rank=1, num_kv_shared_layers=6)


def test_stages_keep_layers_with_the_cache_they_share():
    """Gemma 4 E2B's layers, of which those from 15 on read the caches of 13 and 14."""
    e2b = dict(num_hidden_layers=35, num_kv_shared_layers=20)
    e2b["layer_types"] = (["sliding_attention"] * 4 + ["full_attention"]) * 7

    def stages(pp):
        return [build("gemma4_text/shared", Options(pp=pp), n, **e2b).layers for n in range(pp)]

    assert stages(2) == [range(13), range(13, 35)]
    assert stages(3) == [range(6), range(6, 13), range(13, 35)]
    assert stages(14)[-2:] == [range(12, 13), range(13, 35)]
    with pytest.raises(StartupError, match="up to 14 works"):
        stages(15)


def test_a_nested_config_takes_the_defaults_that_its_makers_leave_out():
    from transformers import Gemma3Config

    text = dict(
        hidden_size=2560, intermediate_size=10240, num_hidden_layers=34, sliding_window=1024
    )
    text["rope_scaling"] = dict(rope_type="linear", factor=8.0)
    ours = parse_model_config(
        dict(model_type="gemma3", text_config=text), Path("absent/config.json")
    )
    model, theirs = (
        ShardedModel(ours, Options(), 0).model,
        Gemma3Config(text_config=text).text_config,
    )
    assert (ours.vocab_size, ours.context_length) == (
        theirs.vocab_size,
        theirs.max_position_embeddings,
    )
    assert model.config.attention_sizes[1:] == (
        theirs.num_attention_heads,
        theirs.num_key_value_heads,
    )
    for index, kind in enumerate(theirs.layer_types):
        rope, wanted = model.config.layer_rope(index), theirs.rope_parameters[kind]
        assert (rope.rope_theta, rope.factor) == (wanted["rope_theta"], wanted.get("factor", 1.0))
