"""From a config to its family's modules."""

from dataclasses import replace
from importlib import import_module

from aserve.core.families import FAMILIES
from aserve.core.model_config import ModelConfig, read_family_config, reading_config
from aserve.layers.formats import FORMATS
from aserve.layers.partition import Partition
from aserve.models.base import Model


def build_model(config: ModelConfig, partition: Partition) -> Model:
    """Every layer of the model, with no weights. A faulty config is a `StartupError`."""
    if config.model_impl == "transformers":  # which takes seconds to import
        from aserve.models.generic.model import GenericModel

        return GenericModel(config, partition)
    family = FAMILIES[config.model_type]
    module = import_module(f"aserve.models.{family.module}")
    kind: type[Model] = getattr(module, family.architecture)
    with reading_config(config.path):
        return kind(read_family_config(config, kind.Config), partition)


def with_formats_of(config: ModelConfig, partition: Partition) -> Partition:
    """The partition, with the limits that this checkpoint's weight formats set."""
    formats = config.quantization.formats if config.quantization else ("plain",)
    block = max(FORMATS[name].input_block for name in formats)
    return replace(partition, quantized=config.quantization is not None, input_block=block)
