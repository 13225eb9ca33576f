"""Ask for a model's sharding plan. Its modules need torch, so a child process builds them."""

from msgspec import Struct, json

from aserve.core.child import ask_child
from aserve.core.drafter_source import DrafterSource
from aserve.core.model_config import ModelConfig
from aserve.core.options import Options


class PlanQuery(Struct):
    config: ModelConfig
    options: Options
    memory: float = 80.0  # of each device, in GiB
    drafter: DrafterSource | None = None


def ask_for_plan(query: PlanQuery) -> str:
    """Raises `StartupError` if the model's family cannot run this config with these options."""
    return ask_child("aserve.runner.plan_report", json.encode(query).decode(), "Planning the model")
