"""Put a chat's images into its prompt, and say which of its tokens are theirs."""

import logging
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from aserve.core.errors import PromptTooLong, RequestError, StartupError
from aserve.core.image_options import read_image_limit
from aserve.core.images import ImageSpan, ImageSupport
from aserve.core.json_options import read_object
from aserve.core.model_config import ModelConfig
from aserve.core.options import Options
from aserve.llm.image_sources import read_sources
from aserve.llm.image_workers import ImageWorkers, Processed
from aserve.text.chat import Chat
from aserve.text.chat_format import ChatFormat
from aserve.text.images import ImageChatFormat, image_parts
from aserve.text.markup import Markup
from aserve.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)
_PROCESSOR_FILES = "preprocessor_config.json", "processor_config.json"


@dataclass(frozen=True, slots=True)
class ChatPrompt:
    text: str
    markup: Markup
    images: tuple[Processed, ...] = ()  # in the text's order
    quoted: tuple[int, ...] = ()  # before each: how often a user's text spells the image token


class Images:
    """Prepares a conversation's images, or refuses them with the reason if the model takes none."""

    def __init__(self, chat_format: ChatFormat, tokenizer: Tokenizer) -> None:
        self.support: ImageSupport | None = None
        self._refusal = "This model takes only text, and no image."
        self._format, self._tokenizer = chat_format, tokenizer
        self._workers: ImageWorkers | None = None
        self._most = 0

    def start(self, folder: Path, config: ModelConfig, options: Options) -> None:
        """It blocks for the seconds that a child takes to import transformers."""
        self._most = read_image_limit(options.limit_mm_per_prompt)
        self._domains = options.allowed_media_domains or []
        settings = read_object("mm_processor_kwargs", options.mm_processor_kwargs)
        if not config.has_vision:
            if settings:
                raise StartupError("mm_processor_kwargs is for a model that takes images.")
            return
        if not self._most:
            self._refusal = "This server takes no image: limit_mm_per_prompt allows none."
            return
        try:
            if not any((folder / name).exists() for name in _PROCESSOR_FILES):
                raise ValueError(f"It has no {_PROCESSOR_FILES[0]}")
            dtype = config.dtype if options.dtype == "auto" else options.dtype
            dtype = dtype if dtype in ("bfloat16", "float16") else "float32"
            self._workers = ImageWorkers(folder, settings, dtype)
            self.support = self._workers.describe()
        except ValueError as error:
            self.close()
            self._refusal = (
                f"This checkpoint is served for text alone, and takes no image. {error}."
            )
            if settings:
                raise StartupError(f"The image processor fails. {error}.") from None
            logger.warning("%s", self._refusal)
        else:
            self._with_images = ImageChatFormat(self._format, self.support.placeholder)

    def close(self) -> None:
        if self._workers is not None:
            self._workers.close()

    def render(
        self, chat: Chat, schema: dict[str, Any] | None, salt: str | None, limit: int
    ) -> ChatPrompt:
        """For a chat that holds images. `limit` is the most tokens that are worth making."""
        parts, most = image_parts(chat), self._most
        if self.support is None or self._workers is None:
            kind = parts[0].type
            raise RequestError(f"Content of type {kind!r} is refused. {self._refusal}", "messages")
        if len(parts) > most:
            raise RequestError(
                f"The request has {len(parts)} images, and limit_mm_per_prompt allows {most}.",
                "messages",
            )
        texts, order, markup = self._with_images.render(chat, schema)
        sources, found, tokens = read_sources(parts, self._domains), [], 0
        for processed in self._workers.process(sources, salt):
            found.append(processed)
            if (tokens := tokens + processed.image.tokens) > limit:
                raise PromptTooLong(tokens, limit, exact=False)
        images = tuple(found[index] for index in order)
        text = "".join(before + each.text for before, each in zip(texts, images, strict=False))
        token = self._tokenizer.spelling(self.support.token_id)
        quoted = tuple(before.count(token) for before in texts)
        return ChatPrompt(text + texts[-1], markup, images, quoted)

    def locate(self, prompt: ChatPrompt, ids: list[int]) -> tuple[ImageSpan, ...]:
        assert self.support is not None
        token_id, spans = self.support.token_id, []
        places = [place for place, id in enumerate(ids) if id == token_id]
        if len(places) != sum(prompt.quoted) + sum(each.image.tokens for each in prompt.images):
            raise RequestError("The model's tokenizer does not keep its image tokens.", "messages")
        unused = iter(places)
        for processed, skipped in zip(prompt.images, prompt.quoted, strict=False):
            image = processed.image
            own = enumerate(islice(unused, skipped, skipped + image.tokens))
            for _, consecutive in groupby(own, lambda pair: pair[1] - pair[0]):
                (offset, start), *rest = consecutive
                end = start + 1 + len(rest)
                spans.append(ImageSpan(image.digest, start, end, offset, image.columns))
        return tuple(spans)
