import asyncio
from types import SimpleNamespace

import aiohttp
import anthropic
import openai
import pytest

from aserve.core.options import Options
from aserve.llm.engine import Engine
from aserve.server.lifecycle import serve
from aserve.server.listener import listen
from aserve.server.options import ServerOptions
from tests.llm.scripted import ScriptedRanks
from tests.text.folders import TEMPLATES, write_folder


@pytest.fixture
async def start(tmp_path, monkeypatch):
    """`await start(...)` serves scripted ranks on a real port, and gives clients of it."""
    servers = []

    async def start(
        template="hermes", generation=None, capacity=64, window=1024, alter=None, dp=1, **settings
    ):
        ranks = ScriptedRanks().install(monkeypatch.setattr)
        folder = write_folder(
            tmp_path, TEMPLATES.get(template, template), generation, max_position_embeddings=window
        )
        if alter:
            alter(folder)
        options = ServerOptions(port=0, served_model_name="tiny", **settings)
        engine, listener, ready = (
            Engine(str(folder), Options(dp=dp)),
            listen(options),
            asyncio.Event(),
        )
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        stopping = asyncio.get_running_loop().create_future()
        # Strict clients check every reply and event against their own types.
        client = dict(
            api_key=options.api_key or "-", max_retries=0, _strict_response_validation=True
        )
        server = SimpleNamespace(
            ranks=ranks,
            engine=engine,
            port=listener.getsockname()[1],
            stopping=stopping,
            task=asyncio.create_task(
                serve(engine, capacity, options, listener, ready.set, stopping)
            ),
            http=aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)),
            openai=openai.AsyncOpenAI(base_url=f"{url}/v1", **client),
            anthropic=anthropic.AsyncAnthropic(base_url=url, **client),
        )
        servers.append(server)
        await asyncio.wait_for(ready.wait(), 30)
        return server

    yield start
    for server in servers:
        for client in (server.http, server.openai, server.anthropic):
            await client.close()
        if not server.task.done():
            server.stopping.set_result(None)
            await server.task


@pytest.fixture
async def server(start):
    return await start()
