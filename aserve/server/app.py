"""The routes, and the handlers of those that read no body."""

import asyncio
from collections.abc import Callable
from functools import cache, partial
from importlib.resources import files
from typing import Any

from aiohttp import web

from aserve import __version__
from aserve.core.convert import build_validators
from aserve.server import openapi, tokens
from aserve.server.admin import admin_routes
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

_SCRIPTS = "page.js", "markdown.js", "panel.js", "server.js"
_PAGE = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    **{f"/{name}": (name, "text/javascript") for name in _SCRIPTS},
}
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:"}


def build_app(service: HttpService, options: ServerOptions) -> web.Application:
    build_validators()
    metrics = Metrics(service.engine, service.model)
    routes = _routes(service, metrics, options)
    routes += admin_routes(service) if options.enable_admin else []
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


def _routes(service: HttpService, metrics: Metrics, options: ServerOptions) -> list[Route]:
    def generating(path: str, summary: str, body: Any, translation: Any) -> Route:
        return Route("POST", path, summary, partial(service.generate, body, translation), body)

    def answering(path: str, summary: str, body: Any, function: Any) -> Route:
        return Route("POST", path, summary, partial(service.answer, body, function), body)

    def pooling(path: str, summary: str, body: Any) -> Route:
        return Route("POST", path, summary, partial(service.pool, body), body)

    store = ResponseStore()
    responses, stored = partial(Responses, store), partial(_stored_response, store)
    count, scrape = tokens.count_tokens, partial(_metrics, metrics)
    completions = partial(Completions, options.enable_force_include_usage)
    chat = partial(ChatCompletions, options.enable_force_include_usage)
    return [
        generating("/v1/completions", "OpenAI's completions", CompletionBody, completions),
        generating("/v1/chat/completions", "OpenAI's chat", ChatBody, chat),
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
        Route("GET", "/v1/models", "The model and its adapters", partial(_models, service)),
        Route("GET", "/v1/models/{name:.+}", "The model, or an adapter", partial(_models, service)),
        Route("GET", "/health", "200 when ready", partial(_health, service), needs_key=False),
        Route("GET", "/live", "200 unless failed", partial(_live, service), needs_key=False),
        Route("GET", "/version", "The version of aserve", _version),
        Route("GET", "/status", "The ranks, queue and cache", partial(_status, service)),
        Route("GET", "/metrics", "For Prometheus", scrape, needs_key=not options.public_metrics),
    ]


async def _health(service: HttpService, request: web.Request) -> web.Response:
    return json_response({"state": service.state}, 200 if service.state == "ready" else 503)


async def _live(service: HttpService, request: web.Request) -> web.Response:
    failed = service.engine.state == "failed"
    return json_response({"state": "failed" if failed else service.state}, 503 if failed else 200)


async def _version(request: web.Request) -> web.Response:
    return json_response({"version": __version__})


async def _status(service: HttpService, request: web.Request) -> web.Response:
    return json_response(service.engine.status() | {"model": service.model, "state": service.state})


async def _models(service: HttpService, request: web.Request) -> web.Response:
    """One reply fits the types of both OpenAI's and Anthropic's clients."""
    base, status = service.model, service.engine.status()
    window, names = status["max_model_len"], [*service.names, *status["adapters"]]

    def describe(name: str) -> dict[str, Any]:
        model = {"id": name, "object": "model", "created": 0, "owned_by": "aserve"}
        model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
        model |= {"lifecycle": "active", "max_model_len": window, "max_input_tokens": window}
        return model | {"parent": None if name in service.names else base}

    if (name := request.match_info.get("name")) is not None:
        known = name if name in service.names else service.adapter_named(name)
        return json_response(describe(known or base))
    listing = {"object": "list", "data": [*map(describe, names)], "has_more": False}
    return json_response(listing | {"first_id": base, "last_id": names[-1]})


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
