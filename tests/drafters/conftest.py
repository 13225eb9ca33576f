from functools import partial

import pytest

from tests.drafters import oracles

BUILDERS = {
    "draft": oracles.draft_model,
    "draft/recurrent": partial(oracles.draft_model, target="nemotron_h", family="deepseek_v3"),
    "eagle3": partial(oracles.eagle3, norm_before_residual=True),
    "eagle3/authors": partial(oracles.eagle3, target="gemma3_text", authors=True),
    "eagle3/normed": partial(
        oracles.eagle3, target="qwen3_5_text", layer="qwen3", norm_output=True, fc_norm=True,
        eagle_aux_hidden_state_layer_ids=[0, 3],
    ),
    "eagle3/joint norm": partial(oracles.eagle3, target="gpt_oss", norm_before_fc=True),
    "dspark": oracles.dspark,
    "dspark/recurrent": partial(oracles.dspark, target="qwen3_5_text"),
    "dspark/dflash": partial(oracles.dspark, target="qwen3", dflash=True),
    "dspark/v4": oracles.v4_dspark,
    "mtp": oracles.deepseek_mtp,
    "mtp/glm": partial(oracles.deepseek_mtp, family="glm4_moe"),
    "mtp/qwen": oracles.qwen_mtp,
    "mtp/qwen moe": partial(oracles.qwen_mtp, family="qwen3_5_moe_text"),
    "mtp/nemotron": oracles.nemotron_mtp,
}  # fmt: skip


@pytest.fixture(scope="session")
def drafter(checkpoint, tmp_path_factory):
    """`drafter("mtp/glm")` is a `Case`. The part before the slash is its kind."""
    cases = {}

    def build(name):
        if name not in cases:
            cases[name] = BUILDERS[name](checkpoint, tmp_path_factory.mktemp("drafter"))
        return cases[name]

    return build
