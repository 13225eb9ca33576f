from pathlib import Path

from aserve.core.model_config import parse_model_config
from aserve.core.options import Options
from aserve.models.sharded import ShardedModel


def layers_per_stage(config, stages):
    return [len(ShardedModel(config, Options(pp=stages), rank).layers) for rank in range(stages)]


def test_the_stage_with_the_head_takes_fewer_layers():
    shape = dict(hidden_size=1024, intermediate_size=3072, head_dim=128, vocab_size=151936)
    heads = dict(num_attention_heads=16, num_key_value_heads=8, num_hidden_layers=28)
    # Qwen3 0.6B, whose head weighs ten layers.
    config = parse_model_config(dict(model_type="qwen3", **shape, **heads), Path("config.json"))
    first, last = layers_per_stage(config, 2)
    assert 4 <= first - last <= 10
    for stages in range(1, 29):
        counts = layers_per_stage(config, stages)
        assert sum(counts) == 28 and min(counts) >= 1
