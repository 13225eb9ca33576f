"""INT4 linears and experts over real ranks."""

from tests.engine import Oracle
from tests.models.int4_files import write_int4
from tests.moe.test_expert_parallelism import EXACT, check

LAYERS = dict(num_hidden_layers=2, mlp_only_layers=[0])


def test_ranks_may_cut_groups_and_an_activation_order(pool, checkpoint, tmp_path):
    source = checkpoint("qwen3_moe", vocab_size=259, moe_intermediate_size=96, **LAYERS)
    for scheme, layout in ("gptq ordered", dict(tp=3)), ("awq", dict(tp=4, ep=2)):
        narrow, wide = write_int4(source, tmp_path / scheme, scheme)
        ranks = check(
            narrow,
            Oracle(wide),
            workers=pool,
            max_num_seqs=4,
            kv_cache_tokens=1024,
            **layout,
            **EXACT,
        )
        assert {rank["path"]["weights"] for rank in ranks} == {"int4"}
