"""Fetch a request's image URLs, from the hosts that the operator has allowed and no others."""

import asyncio
import contextlib
from collections.abc import Sequence

import aiohttp
from yarl import URL

from aserve.core.errors import RequestError
from aserve.core.images import MAX_IMAGE_BYTES, refusal

FETCH_SECONDS = 10  # for all of a request's URLs
MAX_REDIRECTS = 5
MAX_FETCHED_BYTES = 128 << 20  # likewise
_REDIRECTS = 301, 302, 303, 307, 308
_HEADERS = {"User-Agent": "aserve", "Accept-Encoding": "identity"}


def fetch_all(urls: dict[int, str], allowed: Sequence[str]) -> dict[int, bytes]:
    """By the images' indices. It blocks its thread, on which no event loop may be running."""
    # Unlike `asyncio.run`, closing a loop does not wait for a name server that never answers.
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(_Fetcher(allowed).fetch_all(urls))


class _Fetcher:
    def __init__(self, allowed: Sequence[str]) -> None:
        self._allowed = [URL.build(scheme="media", authority=each) for each in allowed]
        self._received = 0

    async def fetch_all(self, urls: dict[int, str]) -> dict[int, bytes]:
        jar = aiohttp.DummyCookieJar()
        try:
            async with (
                aiohttp.ClientSession(
                    headers=_HEADERS, cookie_jar=jar, auto_decompress=False
                ) as http,
                asyncio.TaskGroup() as group,
            ):
                tasks = {n: group.create_task(self._fetch(http, n, url)) for n, url in urls.items()}
        except* RequestError as errors:
            raise errors.exceptions[0] from None
        return {index: task.result() for index, task in tasks.items()}

    async def _fetch(self, http: aiohttp.ClientSession, index: int, address: str) -> bytes:
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                url = URL(address)
                for _ in range(MAX_REDIRECTS + 1):
                    self._check(url)
                    async with http.get(url, allow_redirects=False) as reply:
                        if reply.status not in _REDIRECTS or "Location" not in reply.headers:
                            return await self._read(reply)
                        url = url.join(URL(reply.headers["Location"]))
                raise ValueError(f"it redirects more than {MAX_REDIRECTS} times")
        except TimeoutError:
            reason = f"it did not arrive within {FETCH_SECONDS} s"
        except (aiohttp.ClientError, ValueError) as error:
            reason = str(error)[:300] or type(error).__name__
        raise refusal(index, f"cannot be fetched: {reason}")

    def _check(self, url: URL) -> None:
        if url.scheme not in ("http", "https"):
            raise ValueError("it leads to a URL that is neither http nor https")
        if not any(
            url.raw_host == each.raw_host and each.explicit_port in (None, url.port)
            for each in self._allowed
        ):
            raise ValueError(
                f"the host {url.host_port_subcomponent!r} is not in allowed_media_domains. Send "
                "the image as a data: URL"
            )

    async def _read(self, reply: aiohttp.ClientResponse) -> bytes:
        if reply.status != 200:
            raise ValueError(f"its server answers {reply.status}")
        pieces, size = [], 0
        async for piece in reply.content.iter_any():
            pieces.append(piece)
            size, self._received = size + len(piece), self._received + len(piece)
            if max(size, reply.content_length or 0) > MAX_IMAGE_BYTES:
                raise ValueError(f"it is larger than the limit of {MAX_IMAGE_BYTES >> 20} MiB")
            if self._received > MAX_FETCHED_BYTES:
                raise ValueError(f"the request's URLs hold more than {MAX_FETCHED_BYTES >> 20} MiB")
        return b"".join(pieces)
