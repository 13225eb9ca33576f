"""Send a batch's lines to a private server, so that each gets exactly its route's answer."""

import asyncio
import secrets
from collections.abc import Callable, Iterator

import aiohttp

from aserve.batch.requests import ID_PREFIX, Line
from aserve.batch.results import Results
from aserve.bench.progress import ProgressLine
from aserve.llm.engine import Engine
from aserve.server.completions import MAX_CHOICES
from aserve.server.lifecycle import serve
from aserve.server.listener import listen
from aserve.server.options import ServerOptions

_RETRY_SECONDS = 0.5


async def run_batch(
    engine: Engine, results: Results, at_once: int, name: str | None, on_ready: Callable[[], None]
) -> None:
    options = ServerOptions(port=0, api_key=secrets.token_hex(), served_model_name=name)
    ready, stopping = asyncio.Event(), asyncio.get_running_loop().create_future()
    with listen(options) as listener:
        url = f"http://{options.host}:{listener.getsockname()[1]}"
        client = aiohttp.ClientSession(
            url,
            headers={"Authorization": f"Bearer {options.api_key}"},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),  # the engine's watchdog bounds every wait
        )
        capacity = at_once * MAX_CHOICES
        try:
            async with client, asyncio.TaskGroup() as tasks:
                tasks.create_task(serve(engine, capacity, options, listener, ready.set, stopping))
                await ready.wait()
                on_ready()
                lines, progress = results.missing_lines(), ProgressLine("Requests", results.missing)
                senders = (_send(client, engine, lines, results, progress) for _ in range(at_once))
                await asyncio.wait([tasks.create_task(each) for each in senders])
                stopping.set_result(None)
        except ExceptionGroup as errors:
            # A server that fails also cuts its connections, and its own error says why.
            cut = aiohttp.ClientError
            raise min(errors.exceptions, key=lambda error: isinstance(error, cut)) from None


async def _send(
    client: aiohttp.ClientSession,
    engine: Engine,
    lines: Iterator[Line],
    results: Results,
    progress: ProgressLine,
) -> None:
    for line in lines:
        status, body = (None, b"") if line.fault else await _post(client, line)
        if status not in (None, 200) and engine.state in ("failed", "closed"):
            return  # the line is not at fault, so the next run is to try it
        results.write(line, status, body)
        progress.advance(f", {results.errors} with errors" if results.errors else "")


async def _post(client: aiohttp.ClientSession, line: Line) -> tuple[int, bytes]:
    headers = {"X-Request-Id": line.id.removeprefix(ID_PREFIX)}
    while True:
        async with client.post(line.url, data=line.body, headers=headers) as response:
            status, body = response.status, await response.read()
        if status != 429:
            return status, body
        await asyncio.sleep(_RETRY_SECONDS)  # other lines hold too many logprobs, or bytes
