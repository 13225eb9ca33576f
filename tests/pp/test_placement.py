from msgspec.structs import replace

from aserve.core.placement import layers_per_stage
from tests.workers.harness import TOY_CONFIG


def test_the_stage_with_the_head_takes_fewer_layers():
    shape = dict(hidden_size=1024, intermediate_size=3072, head_dim=128, vocab_size=151936)
    heads = dict(num_attention_heads=16, num_key_value_heads=8, num_hidden_layers=28)
    config = replace(TOY_CONFIG, **shape, **heads)  # Qwen3 0.6B, whose head weighs ten layers
    first, last = layers_per_stage(config, 2)
    assert 4 <= first - last <= 10
    for stages in range(1, 29):
        counts = layers_per_stage(config, stages)
        assert sum(counts) == 28 and min(counts) >= 1
