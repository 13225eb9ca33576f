"""The routes, and the handlers of those that read no body."""

import asyncio
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from typing import Any

from aiohttp import web

from aserve.core.convert import build_validators
from aserve.server import openapi, tokens
from aserve.server.chat_completions import ChatBody, ChatCompletions
from aserve.server.completions import CompletionBody, Completions
from aserve.server.gate import Gate
from aserve.server.messages import Messages
from aserve.server.messages_input import MessagesBody, MessagesPrompt
from aserve.server.metrics import Metrics
from aserve.server.openapi import Route
from aserve.server.options import ServerOptions
from aserve.server.pooling import EmbeddingBody, RerankBody
from aserve.server.response_store import ResponseStore
from aserve.server.responses import Responses
from aserve.server.responses_input import ResponsesBody
from aserve.server.service import HttpService
from aserve.server.wire import MAX_BODY_BYTES, Refusal, encode, json_response

_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:"}


def build_app(service: HttpService, options: ServerOptions) -> web.Application:
    build_validators()
    metrics = Metrics(service.engine)
    routes = _routes(service, metrics)
    document = cache(lambda: encode(openapi.describe(routes, options.api_key is not None)))
    routes.append(Route("GET", "/openapi.json", "This document", partial(_openapi, document)))
    gate = Gate(options, metrics)
    app = web.Application(middlewares=[gate.handle], client_max_size=MAX_BODY_BYTES)
    app.on_response_prepare.append(gate.add_headers)
    for route in routes:
        (added, *_) = app.add_routes([web.route(route.method, route.path, route.handler)])
        if not route.needs_key:
            gate.unguarded.add(added.resource)
    for path, (name, kind) in _PAGE.items():
        content = files("aserve.server").joinpath("page", name).read_bytes()
        gate.unguarded.add(app.router.add_get(path, partial(_page, content, kind)).resource)
    return app


def _routes(service: HttpService, metrics: Metrics) -> list[Route]:
    def generating(path: str, summary: str, body: Any, translation: Any) -> Route:
        return Route("POST", path, summary, partial(service.generate, body, translation), body)

    def answering(path: str, summary: str, body: Any, function: Any) -> Route:
        return Route("POST", path, summary, partial(service.answer, body, function), body)

    def pooling(path: str, summary: str, body: Any) -> Route:
        return Route("POST", path, summary, partial(service.pool, body), body)

    store = ResponseStore()
    responses, stored = partial(Responses, store), partial(_stored_response, store)
    count = tokens.count_tokens
    return [
        generating("/v1/completions", "OpenAI's completions", CompletionBody, Completions),
        generating("/v1/chat/completions", "OpenAI's chat", ChatBody, ChatCompletions),
        generating("/v1/responses", "OpenAI's Responses", ResponsesBody, responses),
        generating("/v1/messages", "Anthropic's Messages", MessagesBody, Messages),
        pooling("/v1/embeddings", "OpenAI's embeddings", EmbeddingBody),
        pooling("/rerank", "Jina's reranking", RerankBody),
        pooling("/v1/rerank", "Jina's and Cohere's reranking", RerankBody),
        pooling("/v2/rerank", "Cohere's reranking", RerankBody),
        answering("/v1/messages/count_tokens", "A prompt's length", MessagesPrompt, count),
        answering("/tokenize", "Text to token ids", tokens.TokenizeBody, tokens.tokenize),
        answering("/detokenize", "Token ids to text", tokens.DetokenizeBody, tokens.detokenize),
        Route("GET", "/v1/responses/{id}", "A stored response", stored),
        Route("DELETE", "/v1/responses/{id}", "Forget a stored response", stored),
        Route("GET", "/v1/models", "The served model, in a list", partial(_models, service)),
        Route("GET", "/v1/models/{name:.+}", "The served model", partial(_models, service)),
        Route("GET", "/health", "200 when ready", partial(_health, service), needs_key=False),
        Route("GET", "/status", "The ranks, queue and cache", partial(_status, service)),
        Route("GET", "/metrics", "Metrics for Prometheus", partial(_metrics, metrics)),
    ]


async def _health(service: HttpService, request: web.Request) -> web.Response:
    state = "draining" if service.draining else service.engine.state
    return json_response({"state": state}, 200 if state == "ready" else 503)


async def _status(service: HttpService, request: web.Request) -> web.Response:
    return json_response(service.engine.status() | {"model": service.model})


async def _models(service: HttpService, request: web.Request) -> web.Response:
    """One reply fits the types of both OpenAI's and Anthropic's clients."""
    name, window = service.model, service.engine.status()["max_model_len"]
    model = {"id": name, "object": "model", "created": 0, "owned_by": "aserve"}
    model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    model |= {"lifecycle": "active", "max_model_len": window, "max_input_tokens": window}
    listing = {"object": "list", "data": [model], "has_more": False}
    listing |= {"first_id": name, "last_id": name}
    return json_response(model if "name" in request.match_info else listing)


async def _stored_response(store: ResponseStore, request: web.Request) -> web.Response:
    id, deleting = request.match_info["id"], request.method == "DELETE"
    if (stored := store.pop(id) if deleting else store.get(id)) is None:
        raise Refusal(404, "No response with this id is stored.")
    deleted = {"id": id, "object": "response", "deleted": True}
    return json_response(deleted if deleting else stored.response)


async def _openapi(document: Callable[[], bytes], request: web.Request) -> web.Response:
    return json_response(await asyncio.to_thread(document))


async def _metrics(metrics: Metrics, request: web.Request) -> web.Response:
    return web.Response(body=metrics.text(), headers={"Content-Type": "text/plain; version=0.0.4"})


async def _page(content: bytes, kind: str, request: web.Request) -> web.Response:
    return web.Response(body=content, content_type=kind, charset="utf-8", headers=_PAGE_HEADERS)
