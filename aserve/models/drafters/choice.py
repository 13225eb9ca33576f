"""Build the drafter that the options chose."""

import copy
from dataclasses import replace
from typing import Any

from aserve.core.drafter_source import DrafterSource
from aserve.core.errors import StartupError
from aserve.core.model_config import read_family_config, reading_config
from aserve.models.base import Model
from aserve.models.building import build_model, with_formats_of
from aserve.models.decoder import Decoder
from aserve.models.deepseek_v4 import DeepseekV4ForCausalLM
from aserve.models.drafters.base import Drafter
from aserve.models.drafters.draft_model import DraftModel
from aserve.models.drafters.dspark import DSpark, DSparkConfig
from aserve.models.drafters.dspark_v4 import DeepseekV4DSpark
from aserve.models.drafters.eagle3 import Eagle3, Eagle3Config
from aserve.models.drafters.mtp import Mtp


def build_drafter(source: DrafterSource, model: Model) -> Drafter:
    """`model` is the whole target, which is told here which hidden states to pass on."""
    if not isinstance(model, Decoder):
        raise StartupError("A model that transformers defines takes only speculative=ngram.")
    # A drafter's experts are sliced by `tp`, and never spread by `ep`. So it sends no token to
    # another data-parallel group, and each group can draft as much or as little as suits it.
    target = copy.copy(model)
    target.partition = with_formats_of(source.config, replace(model.partition, ep=1, group=0))
    with reading_config(source.config.path):
        drafter = _build(source, target)
        if missing := [depth for depth in drafter.taps if not 0 <= depth <= len(model.layers)]:
            raise ValueError(
                f"the drafter reads the hidden state after {missing[0]} layers, and the model has "
                f"{len(model.layers)}"
            )
    model.tap(drafter.taps)
    return drafter


def _build(source: DrafterSource, target: Decoder[Any]) -> Drafter:
    config = source.config
    if source.built_in:
        if target.built_in_drafter != source.kind:
            has = f"Use speculative={target.built_in_drafter}" if target.built_in_drafter else None
            raise StartupError(
                f"speculative={source.kind} cannot run: {config.path} describes no such layers. "
                f"{has or 'Name a draft_model, or use speculative=ngram'}."
            )
        return (
            DeepseekV4DSpark(target) if isinstance(target, DeepseekV4ForCausalLM) else Mtp(target)
        )
    if source.kind == "draft":
        return DraftModel(build_model(config, target.partition), config.vocab_size)
    if config.vocab_size != target.config.vocab_size:
        raise ValueError(
            f"it drafts for a vocabulary of {config.vocab_size}, not {target.config.vocab_size}"
        )
    if source.kind == "eagle3":
        return Eagle3(read_family_config(config, Eagle3Config), target)
    return DSpark(read_family_config(config, DSparkConfig), target)
