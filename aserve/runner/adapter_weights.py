"""Check a PEFT adapter's tensors against the model, and cut out one rank's share of them."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from msgspec.structs import replace
from safetensors.torch import load_file
from torch import Tensor

from aserve.core.adapters import AdapterSource
from aserve.core.errors import StartupError
from aserve.core.model_config import ModelConfig
from aserve.layers.checkpoint import language_model_names
from aserve.layers.formats.base import take_shard
from aserve.layers.linear import Linear
from aserve.layers.partition import Partition
from aserve.models.base import Model
from aserve.models.building import build_model

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_INDEX = re.compile(r"\.\d+\.")


class Factors(NamedTuple):
    a: Tensor  # [rank, inputs]
    b: Tensor  # [outputs, rank], times the adapter's scale


AdapterShare = dict[Linear, dict[int, Factors]]  # by linear, and by the part of a fused one


class AdapterReader:
    """Every rank checks against the whole model, so all of them refuse the same adapters."""

    def __init__(self, config: ModelConfig, stage: Model, dtype: torch.dtype) -> None:
        self._stage, self._dtype = stage, dtype
        whole = build_model(config, Partition())
        # Outside its layers, a model of transformers may call a linear after the forward pass.
        roots = [whole] if config.model_impl == "aserve" else whole.layers
        linears = (linear for root in roots for linear in root.find(Linear))
        self._shapes = {w.stem: w.shard.shape for linear in linears for w in linear.matrices}
        self._weights = {weight.stem for weight in whole.weights()}

    def read(self, source: AdapterSource) -> AdapterShare:
        try:
            factors = self._checked(source, _read_modules(source.files))
        except ValueError as error:
            raise StartupError(f"The adapter {source.name} cannot be applied: {error}.") from None
        share: AdapterShare = defaultdict(dict)
        for linear in self._stage.find(Linear):
            for part, weight in enumerate(linear.matrices):
                if weight.stem in factors:
                    (a, b), shard = factors[weight.stem], weight.shard
                    whole = replace(shard, spans=())
                    inputs, outputs = (shard, whole) if shard.axis else (whole, shard)
                    share[linear][part] = Factors(take_shard(a, inputs), take_shard(b, outputs))
        return share

    def _checked(
        self, source: AdapterSource, modules: dict[str, dict[str, Tensor]]
    ) -> dict[str, Factors]:
        config, factors, kinds = source.config, {}, {}
        names = {stored: plain for plain, stored in language_model_names(modules).items()}
        for module, pair in modules.items():
            if len(pair) < 2:
                raise ValueError(f"{module} has only one of lora_A and lora_B")
            a, b, rank = pair["A"], pair["B"], config.rank(module)
            # Training on text leaves a vision tower's B at the zeros that it started with.
            if module not in names and not b.any():
                continue
            stem = self._stage.declared_name(f"{names.get(module, module)}.weight")
            outputs, inputs = self._shape(stem := stem.removesuffix(".weight"), module)
            if (a.shape, b.shape) != ((rank, inputs), (outputs, rank)):
                raise ValueError(
                    f"{module} has an A of {[*a.shape]} and a B of {[*b.shape]}, but this model "
                    f"and the rank {rank} call for {[rank, inputs]} and {[outputs, rank]}. Check "
                    "that it was trained on this base model"
                )
            kinds[_kind(stem)] = module
            scaled = b.float() * config.scale(module)
            factors[stem] = Factors(a.to(self._dtype), scaled.to(self._dtype))
            if not all(each.isfinite().all() for each in factors[stem]):
                raise ValueError(f"{module} has values that are not finite in {self._dtype}")
        if not factors:
            raise ValueError("it has no weights for the language model")
        for stem in self._shapes:
            sibling = None if stem in factors else kinds.get(_kind(stem))
            if sibling and config.surely_targets(_in_layer_of(stem, sibling)):
                raise ValueError(
                    f"it has no weights for {stem}, which its target_modules name. Check that it "
                    "was trained on this base model"
                )
        return factors

    def _shape(self, stem: str, module: str) -> tuple[int, ...]:
        if stem in self._shapes:
            return self._shapes[stem]
        if stem in self._weights or stem == "lm_head" or ".experts" in stem:
            raise ValueError(
                f"{module} takes no adapter here. Embeddings, the LM head, experts and kv_b_proj "
                "do not. Merge the adapter into its base model, and serve that"
            )
        raise ValueError(
            f"the language model has no linear {module}. Check that it was trained on this base "
            "model"
        )


def _kind(stem: str) -> str:
    """The same for a linear's counterparts in all layers."""
    return _INDEX.sub(".", stem)


def _in_layer_of(stem: str, sibling: str) -> str:
    """PEFT's name for a linear, from its name for that linear's counterpart in another layer."""
    indexes = iter(_INDEX.findall(stem))
    return _INDEX.sub(lambda found: next(indexes, found[0]), sibling)


def _read_modules(files: list[str]) -> dict[str, dict[str, Tensor]]:
    """An adapter's "A" and "B" matrices, by PEFT's name for the module that they adapt."""
    path = Path(next((each for each in files if Path(each).exists()), files[-1]))
    try:
        pickled = path.suffix == ".bin"
        tensors = dict(torch.load(path, "cpu", weights_only=True) if pickled else load_file(path))
    except Exception as error:  # torch raises whatever a damaged file leads its parser to
        reason = str(error).partition("\n")[0]
        raise ValueError(f"{files[-1]} cannot be read as tensors ({reason})") from None
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if not (found := _FACTOR.fullmatch(str(name))) or not isinstance(tensor, Tensor):
            raise ValueError(
                f"its tensor {name} is not a linear's lora_A or lora_B. Merge the adapter into "
                "its base model, and serve that"
            )
        modules[found[1]][found[2]] = tensor
    return modules
