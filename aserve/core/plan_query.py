"""Ask for a model's sharding plan. Its modules need torch, so a child process builds them."""

import os
import subprocess
import sys

from msgspec import Struct, json

from aserve.core.errors import StartupError
from aserve.core.launchers import python_path
from aserve.core.model_config import ModelConfig
from aserve.core.options import Options


class PlanQuery(Struct):
    config: ModelConfig
    options: Options
    memory: float = 80.0  # of each device, in GiB


def ask_for_plan(query: PlanQuery) -> str:
    """Raises `StartupError` if the model's family cannot run this config with these options."""
    child = subprocess.run(
        [sys.executable, "-P", "-m", "aserve.runner.plan_report"],
        input=json.encode(query).decode(),
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {"PYTHONPATH": python_path(), "PYTHONUTF8": "1"},
    )
    if child.returncode:
        raise StartupError(child.stderr.strip())
    return child.stdout
