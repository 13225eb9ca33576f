"""Render a chat that holds images, so that its prompt has one placeholder for each."""

import json
import re
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

from aserve.core.errors import RequestError
from aserve.text.chat import Chat, ContentPart, Message, text_of
from aserve.text.chat_format import ChatFormat
from aserve.text.markup import Markup
from aserve.text.turns import IMAGE_MARK, image_mark, read_turns

_QUOTED = f"Quoted{secrets.token_hex(12)}"  # stands for a placeholder that a user's text holds


class RenderedChat(NamedTuple):
    texts: list[str]  # before, between and after the images
    order: list[int]  # for each place between those: the image's index in the request
    markup: Markup


def image_parts(chat: Chat) -> list[ContentPart]:
    parts = []
    for message in chat.messages:
        own = [part for part in message.parts() if part.is_image]
        if own and message.role in ("system", "developer"):
            raise RequestError(f"A {message.role} message cannot hold an image.", "messages")
        parts += own
    return parts


class ImageChatFormat:
    def __init__(self, chat_format: ChatFormat, placeholder: str) -> None:
        self._format, self._placeholder = chat_format, placeholder
        self._spelling = self._find_spelling()

    def render(self, chat: Chat, schema: dict[str, Any] | None) -> RenderedChat:
        """Images go to the template as content parts. Many templates take those only from a user,
        and some from nobody. The images that a template would lose are written into the text."""
        chat = self._marked(chat)
        turns = read_turns(chat.messages, self._format.calls.dialect)
        order = [int(index) for turn in turns for index in IMAGE_MARK.findall(turn.text)]
        fault = RequestError("The model's chat template drops an image.", "messages")
        ways: list[Callable[[str], bool]] = [lambda _: False, "user".__ne__, lambda _: True]
        for is_written in ways:
            messages = [self._written(m) if is_written(m.role) else m for m in chat.messages]
            try:
                prompt, markup = self._format.render(
                    chat.model_copy(update={"messages": messages}), schema
                )
            except RequestError as error:
                fault = error
                continue
            if len(texts := prompt.split(self._placeholder)) == len(order) + 1:
                texts = [text.replace(_QUOTED, self._placeholder) for text in texts]
                return RenderedChat(texts, order, markup)
        raise fault

    def _marked(self, chat: Chat) -> Chat:
        """Each content as one text, with a mark for each image."""
        messages, count = [], 0
        for message in chat.messages:
            if any(part.is_image for part in message.parts()):
                text, run = "", list[ContentPart]()
                for part in message.parts():
                    if part.is_image:
                        text, run, count = text + text_of(run) + image_mark(count), [], count + 1
                    else:
                        run.append(part)
                message = message.model_copy(update={"content": text + text_of(run)})
            messages.append(message)
        chat = chat.model_copy(update={"messages": messages})
        written = json.dumps(chat.model_dump(include={*Chat.model_fields}, exclude_unset=True))
        if (quoted := json.dumps(self._placeholder)[1:-1]) not in written:
            return chat
        return Chat.model_validate(json.loads(written.replace(quoted, _QUOTED)))

    def _written(self, message: Message) -> Message:
        if not isinstance(message.content, str):
            return message
        content = re.sub(IMAGE_MARK, lambda _: self._spelling, message.content)
        return message.model_copy(update={"content": content})

    def _find_spelling(self) -> str:
        """All that the template adds for an image, such as tokens around the placeholder."""
        try:
            without, with_one = (
                self._format.render(Chat(messages=[Message(role="user", content=content)]))[0]
                for content in ("QZ", f"Q{image_mark(0)}Z")
            )
        except RequestError:
            return self._placeholder
        differing = (n for n, (a, b) in enumerate(zip(without, with_one, strict=False)) if a != b)
        start = next(differing, 0)
        added = with_one[start : start + len(with_one) - len(without)]
        return added if added.count(self._placeholder) == 1 else self._placeholder
