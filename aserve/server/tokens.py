"""The routes that only tokenize: `/tokenize`, `/detokenize` and Anthropic's `count_tokens`."""

from typing import Annotated, Any

from pydantic import Field

from aserve.core.convert import InputModel, ListOf
from aserve.core.errors import RequestError
from aserve.llm.prepare import Preparer
from aserve.server.bodies import Unsupported
from aserve.server.messages_input import MessagesPrompt
from aserve.text.chat import MAX_MESSAGES, Chat, Message

# Clients count tokens to learn what to cut, so the model's window cannot be the limit here.
MAX_TOKENS = 1 << 20


class TokenizeBody(Chat):
    """A `prompt`, or else a chat."""

    prompt: str | None = None
    messages: Annotated[ListOf[Message], Field(max_length=MAX_MESSAGES)] = []
    add_special_tokens: bool | None = None  # by default a prompt gets them, and a chat does not
    return_token_strs: bool = False

    chat_template: Unsupported = None


class DetokenizeBody(InputModel):
    tokens: Annotated[ListOf[int], Field(max_length=MAX_TOKENS)]


def tokenize(preparer: Preparer, body: TokenizeBody) -> dict[str, Any]:
    tokenizer = preparer.tokenizer
    if body.prompt is not None:
        text, special = body.prompt, body.add_special_tokens is not False
    elif body.messages:
        text, special = (
            preparer.render(body, None, MAX_TOKENS).text,
            body.add_special_tokens is True,
        )
    else:
        raise RequestError("prompt or messages is required.", "messages")
    ids = tokenizer.encode(text, add_special_tokens=special, limit=MAX_TOKENS)
    return {
        "count": len(ids),
        "max_model_len": preparer.window,
        "tokens": ids,
        "token_strs": [tokenizer.spelling(id) for id in ids] if body.return_token_strs else None,
    }


def detokenize(preparer: Preparer, body: DetokenizeBody) -> dict[str, Any]:
    preparer.check_ids(body.tokens, "tokens")
    return {"prompt": preparer.tokenizer.decode(body.tokens)}


def count_tokens(preparer: Preparer, body: MessagesPrompt) -> dict[str, Any]:
    schema = (body.output_config.format or {}).get("schema")
    text = preparer.render(body.chat(), schema, MAX_TOKENS).text
    ids = preparer.tokenizer.encode(text, add_special_tokens=False, limit=MAX_TOKENS)
    return {"input_tokens": len(ids)}
