"""`truncate_prompt_tokens`: keep one end of a prompt, without tokenizing all of a huge text."""

from typing import TypeVar

from aserve.llm.params import Params
from aserve.text.tokenizer import Tokenizer

Prompt = TypeVar("Prompt", str, list[int])
_SPARE_TOKENS = 64  # a cut through a text changes only the tokens next to it


def truncate(
    prompt: str | list[int], params: Params, window: int, tokenizer: Tokenizer, special: bool
) -> list[int]:
    """The ids that are kept. `special` is whether a text gets its special tokens added."""
    count, side = params.truncate_prompt_tokens or -1, params.truncation_side
    if count == -1:  # as many as leave room for the reply
        count = window - min(params.max_tokens or 1, window - 1)
    count = min(count, window - 1)
    if not isinstance(prompt, str):
        return _keep(prompt, count, side)
    characters = 2 * (count + _SPARE_TOKENS)
    while True:
        text = _keep(prompt, characters, side)
        ids = tokenizer.encode(text, add_special_tokens=special, limit=4 * characters)
        if len(text) == len(prompt) or len(ids) >= count + _SPARE_TOKENS:
            break
        characters *= 2
    kept = _keep(ids, count, side)
    if (
        special
        and count > 1
        and ids[:1] == tokenizer.encode("", add_special_tokens=True, limit=1)[:1]
    ):
        kept[:1] = ids[:1]  # a model needs its BOS
    return kept


def _keep(prompt: Prompt, count: int, cut_side: str) -> Prompt:
    return prompt[-count:] if cut_side == "left" else prompt[:count]
