"""Where a content part's image comes from. Only a Python caller can name a file."""

import os
import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from aserve.core.convert import from_keywords
from aserve.core.images import MAX_IMAGE_BYTES, MAX_IMAGE_PIXELS, SourceKind, refusal
from aserve.text.chat import Chat, ContentPart
from aserve.text.images import image_parts

_URL_STARTS = "data:", "http://", "https://"
_DATA_HEADER = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)


class Source(NamedTuple):
    kind: SourceKind
    data: bytes


class _LocalImage(ContentPart):
    """No body is ever validated as this, so no request over HTTP can make one."""

    image: Any = None


def chat_from_python(messages: Any, fields: dict[str, Any]) -> Chat:
    """Also takes transformers' image parts, which hold a Pillow image, a path or a URL."""
    local: dict[tuple[int, int], Any] = {}

    def without_image(place: tuple[int, int], part: Any) -> Any:
        if not isinstance(part, Mapping) or part.get("type") != "image":
            return part
        keys = "image", "path", "url"
        image = next((part[key] for key in keys if part.get(key) is not None), None)
        if image is None or (isinstance(image, str) and image[:8].lower().startswith(_URL_STARTS)):
            return {"type": "image_url", "image_url": image}
        local[place] = image
        return {"type": "image"}

    def without_images(index: int, message: Any) -> Any:
        parts = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(parts, list | tuple):
            return message
        kept = [without_image((index, n), part) for n, part in enumerate(parts)]
        return {**message, "content": kept}

    if isinstance(messages, list | tuple):
        messages = [without_images(index, message) for index, message in enumerate(messages)]
    chat = from_keywords(fields | {"messages": messages}, Chat, "field")
    for (index, n), image in local.items():
        chat.messages[index].parts()[n] = _LocalImage(type="image", image=image)
    for index, part in enumerate(image_parts(chat) if local else ()):
        if isinstance(part, _LocalImage) and not isinstance(part.image, str | os.PathLike):
            part.image = _snapshot(index, part.image)  # the caller may go on to change or close it
    return chat


def read_sources(parts: Sequence[ContentPart], allowed_domains: Sequence[str]) -> list[Source]:
    found = {index: _read(index, part) for index, part in enumerate(parts)}
    fetched: dict[int, bytes] = {}
    if urls := {index: each for index, each in found.items() if isinstance(each, str)}:
        from aserve.llm.image_fetch import fetch_all  # aiohttp is slow to import

        fetched = fetch_all(urls, allowed_domains)
    return [s if isinstance(s, Source) else Source("file", fetched[n]) for n, s in found.items()]


def _read(index: int, part: ContentPart) -> Source | str:
    """A string is a URL that has yet to be fetched."""
    if isinstance(part, _LocalImage):
        return part.image if isinstance(part.image, Source) else _read_file(index, part.image)
    url = part.image_url if isinstance(part.image_url, str | None) else part.image_url.url
    if not (url := (url or "").strip()):
        raise refusal(index, "has no image_url. Files and uploads are not supported")
    if header := _DATA_HEADER.match(url):  # the file's own header says what it is
        return Source("base64", url[header.end() :].encode(errors="replace"))
    if not url[:8].lower().startswith(_URL_STARTS[1:]):
        raise refusal(index, "must be an http or https URL, or begin like data:image/png;base64,")
    return url


def _read_file(index: int, path: str | os.PathLike[str]) -> Source:
    try:
        with Path(path).expanduser().open("rb") as file:
            return Source("file", file.read(MAX_IMAGE_BYTES + 1))
    except (OSError, ValueError) as error:
        raise refusal(index, f"cannot be read: {error!s:.300}") from None


def _snapshot(index: int, image: Any) -> Source:
    import PIL.Image

    if isinstance(image, bytes):
        return Source("file", image)
    if not isinstance(image, PIL.Image.Image):
        raise refusal(
            index, f"is a {type(image).__name__}, and not a Pillow image, bytes or a path"
        )
    if image.width * image.height > MAX_IMAGE_PIXELS:
        raise refusal(index, f"has more pixels than the limit of {MAX_IMAGE_PIXELS:,}")
    try:
        return Source("pillow", pickle.dumps(image.copy(), protocol=5))
    except Exception as error:  # Pillow decodes a file only now
        raise refusal(index, f"is cut off, corrupt or closed ({error})") from None
