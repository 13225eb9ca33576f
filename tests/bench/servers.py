"""A stand-in for other people's servers, which paces and breaks its replies as a test tells it."""

import asyncio
import contextlib
import json

from aiohttp import web
from aiohttp.test_utils import TestServer

from aserve.cli.main import build_parser
from aserve.core.errors import EngineError, StartupError


def event(**fields):
    return b"data: %b\n\n" % json.dumps(fields).encode()


class Mock:
    def __init__(self):
        self.models = ["mock"]
        self.first_seconds = self.gap_seconds = 0
        self.pieces = lambda body: [" a"] * body["max_tokens"]
        self.usage = True
        self.refusal = lambda body: None
        self.ending = b"data: [DONE]\n\n"  # None cuts the connection
        self.unhealthy_polls = 0
        self.bodies, self.keys = [], set()
        self.open = self.most_open = 0

    async def _health(self, request):
        self.unhealthy_polls -= 1
        return web.Response(status=503 if self.unhealthy_polls >= 0 else 200)

    async def _models(self, request):
        return web.json_response({"data": [{"id": name} for name in self.models]})

    async def _complete(self, request):
        body = await request.json()
        self.bodies.append(body)
        self.keys.add(request.headers.get("Authorization"))
        if message := self.refusal(body):
            return web.json_response({"error": {"message": message}}, status=400)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        reply = web.StreamResponse()
        await reply.prepare(request)
        chat = "chat" in request.path
        if chat:
            await reply.write(event(choices=[{"delta": {"role": "assistant", "content": ""}}]))
        pieces = self.pieces(body)
        for index, text in enumerate(pieces):
            await asyncio.sleep(self.gap_seconds if index else self.first_seconds)
            choice = {"delta": {"content": text}} if chat else {"text": text}
            await reply.write(event(choices=[choice], usage=None))
        if self.usage:
            counts = {"prompt_tokens": len(body["messages" if chat else "prompt"])}
            await reply.write(event(choices=[], usage=counts | {"completion_tokens": len(pieces)}))
        self.open -= 1
        if self.ending is None:
            request.transport.close()
        else:
            await reply.write(self.ending)
        return reply


@contextlib.asynccontextmanager
async def mock_server():
    mock, app = Mock(), web.Application()
    app.router.add_get("/health", mock._health)
    app.router.add_get("/v1/models", mock._models)
    app.router.add_post("/v1/completions", mock._complete)
    app.router.add_post("/v1/chat/completions", mock._complete)
    async with TestServer(app) as server:
        mock.url = f"http://127.0.0.1:{server.port}"
        yield mock


async def command(*words):
    """The real command line, in this process. Gives what it would exit with."""

    def run():
        try:
            arguments = build_parser().parse_args(map(str, words))
            arguments.run(arguments)
        except (StartupError, EngineError) as error:
            return str(error)
        except SystemExit as exit:
            return exit.code
        return 0

    return await asyncio.to_thread(run)
