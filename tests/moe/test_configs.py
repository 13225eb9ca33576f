import json

import pytest

from aserve import StartupError
from aserve.core.model_config import read_model_config
from aserve.core.options import Options
from aserve.models.sharded import ShardedModel


def test_sharding_the_latent_projections_adds_their_gathers(checkpoint):
    config, sites = read_model_config(checkpoint("deepseek_v3")), []
    for sharded in False, True:
        options = Options(tp=2, shard_all_unprocessed=sharded)
        plan = ShardedModel(config, options, 0)
        sites.append({each.site.rpartition(".")[2] for each in plan.collectives})
    assert sites[1] - sites[0] == {"q_a_proj", "kv_a_proj_with_mqa", "gate"}


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (dict(n_group=2), "9 experts do not make 2 equal groups"),
        (dict(num_experts_per_tok=7), "cannot take 7 of 6 experts"),
        (dict(scoring_func="softmax"), "scoring_func=softmax is not supported"),
        (dict(n_group=9, topk_group=3), "two best experts"),
        (dict(model_type="deepseek_v2", norm_topk_prob=True), "norm_topk_prob=True"),
        (dict(attention_bias=True), "attention_bias"),
        (dict(kv_lora_rank=0), "kv_lora_rank"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(checkpoint, tmp_path, change, why):
    written = json.loads((checkpoint("deepseek_v3") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(written | change))
    with pytest.raises(StartupError, match=why):
        ShardedModel(read_model_config(tmp_path), Options(), 0)
