"""Show each rank's weights, cache and collectives, without loading the model."""

import argparse
from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass

from aserve.cli.flags import add_flags, read_flags
from aserve.cli.startup import MODEL_HELP
from aserve.core.drafter_files import find_drafter
from aserve.core.errors import StartupError
from aserve.core.options import OPTIONS_CONFIG, Options
from aserve.core.overrides import find_model
from aserve.core.plan_query import PlanQuery, ask_for_plan

USAGE = "MODEL"
EXAMPLES = """
aserve plan HuggingFaceTB/SmolLM2-135M-Instruct --pp 2
# Would it fit on four GPUs of 24 GiB? Only config.json is read.
aserve plan /models/llama --tp 4 --quantization fp8 --memory 24
"""


@dataclass(frozen=True, kw_only=True, config=OPTIONS_CONFIG)
class Device:
    memory: Annotated[float, Field(gt=0, le=1e6, description="Of each device, in GiB.")] = 80.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_flags(parser, "device", Device)
    add_flags(parser, "engine", Options)


def run(arguments: argparse.Namespace) -> None:
    options, device = read_flags(arguments, Options), read_flags(arguments, Device)
    if (found := find_model(arguments.model, options, weights=False)).pooling:
        raise StartupError("A model that embeds or reranks has no plan: each rank holds all of it.")
    drafter = find_drafter(options, found.frontend_folder, found.config, weights=False)
    print(ask_for_plan(PlanQuery(found.config, options, device.memory, drafter)), end="")
