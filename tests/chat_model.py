"""The trained chat model of the README, for tests that read its replies."""

import json
import os
import warnings
from pathlib import Path

from aserve import StartupError
from aserve.core.checkpoint import fetch_checkpoint
from tests.checkpoints import SMOLLM

BASE = "HuggingFaceTB/SmolLM2-135M"
QUESTIONS_AND_ANSWERS = (
    "These questions were put to a geography teacher, who gave short answers.\n"
    "{% for message in messages %}"
    "{{ 'Answer' if message.role == 'assistant' else 'Question' }}: {{ message.content }}\n"
    "{% endfor %}{% if add_generation_prompt %}Answer:{% endif %}"
)
NEWLINE = 198  # the token that ends an answer


def fetch_chat_model(scratch):
    """Some mirrors of the hub lack it. Its base model then stands in, with a warning."""
    if copy := os.environ.get("ASERVE_TEST_SMOLLM"):
        return Path(copy)
    try:
        return fetch_checkpoint(SMOLLM)
    except StartupError as error:
        warnings.warn(f"{BASE} stands in for the chat model. {error}", stacklevel=1)
        return _with_chat_template(fetch_checkpoint(BASE), scratch)


def capital_of_france(folder):
    """What this model's greedy continuation of "The capital of France is" must contain."""
    template = folder / "chat_template.jinja"
    stands_in = template.exists() and template.read_text() == QUESTIONS_AND_ANSWERS
    return "the capital of the country" if stands_in else "Paris"


def _with_chat_template(base, folder):
    for path in base.iterdir():
        if path.name != "generation_config.json":
            (folder / path.name).symlink_to(path)
    (folder / "chat_template.jinja").write_text(QUESTIONS_AND_ANSWERS)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, NEWLINE]}))
    return folder
