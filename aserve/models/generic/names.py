"""The names that transformers gives to a checkpoint's tensors as it loads them."""

import re

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, rename_source_key

from aserve.core.errors import StartupError
from aserve.models.generic.definition import Definition

_STACKING = {"MergeModulelist", "Concatenate"}


class TensorNames:
    def __init__(self, definition: Definition) -> None:
        self._model, self._expected = definition.model, definition.stored
        transforms = get_model_conversion_mapping(definition.model)
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._renamings: list[object] = [t for t in transforms if t not in self._converters]
        # Experts that are stored one by one are stacked by aserve's own loader.
        stacking = [each for each in self._converters if _stacks_experts(each)]
        self._converters = [each for each in self._converters if each not in stacking]
        stacking.sort(key=lambda each: each.target_patterns[0].endswith("down_proj"))
        sources = (pattern for each in stacking for pattern in each.source_patterns)
        self.expert_projections = tuple(dict.fromkeys(each.split(".")[-2] for each in sources))

    def declared(self, stored: str) -> str:
        prefix = self._model.base_model_prefix
        name, converted = rename_source_key(
            stored, self._renamings, self._converters, prefix, self._expected  # type: ignore[arg-type]
        )  # fmt: skip
        if converted is not None:
            raise StartupError(
                f"The model type {self._model.config.model_type} is not supported: transformers "
                f"rearranges the tensor {stored} as it loads it."
            )
        return name

    def ignored(self, name: str) -> bool:
        patterns = self._model._keys_to_ignore_on_load_unexpected or ()
        tied = self._model.all_tied_weights_keys
        return name in tied or any(re.search(each, name) for each in patterns)


def _stacks_experts(converter: WeightConverter) -> bool:
    operations = {type(each).__name__ for each in converter.operations}
    return operations <= _STACKING and all("experts.*." in s for s in converter.source_patterns)
