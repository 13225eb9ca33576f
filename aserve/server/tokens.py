"""The routes that only tokenize: `/tokenize`, `/detokenize` and Anthropic's `count_tokens`."""

from typing import Annotated, Any

from pydantic import Field

from aserve.core.convert import InputModel, ListOf, convert
from aserve.llm.prepare import Preparer
from aserve.server import messages
from aserve.text.chat import Chat

# Clients count tokens to learn what to cut, so the model's window cannot be the limit here.
MAX_TOKENS = 1 << 20


class Tokenize(InputModel):
    prompt: str = ""
    add_special_tokens: bool = True
    return_token_strs: bool = False


class Detokenize(InputModel):
    tokens: Annotated[ListOf[int], Field(max_length=MAX_TOKENS)]


def tokenize(preparer: Preparer, fields: dict[str, Any]) -> dict[str, Any]:
    request, tokenizer = convert(fields, Tokenize), preparer.tokenizer
    if "prompt" in fields:
        special = request.add_special_tokens
        ids = tokenizer.encode(request.prompt, add_special_tokens=special, limit=MAX_TOKENS)
    else:
        ids, _ = preparer.chat_prompt(convert(fields, Chat), MAX_TOKENS)
    return {
        "count": len(ids),
        "max_model_len": preparer.window,
        "tokens": ids,
        "token_strs": [tokenizer.spelling(id) for id in ids] if request.return_token_strs else None,
    }


def detokenize(preparer: Preparer, fields: dict[str, Any]) -> dict[str, Any]:
    ids = convert(fields, Detokenize).tokens
    preparer.check_ids(ids, "tokens")
    return {"prompt": preparer.tokenizer.decode(ids)}


def count_tokens(preparer: Preparer, fields: dict[str, Any]) -> dict[str, Any]:
    ids, _ = preparer.chat_prompt(messages.chat_of(convert(fields, messages.Request)), MAX_TOKENS)
    return {"input_tokens": len(ids)}
