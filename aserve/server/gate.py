"""What every request passes on its way to a route."""

import hmac
import logging
import re
import secrets
from itertools import product, starmap

from aiohttp import web
from aiohttp.typedefs import Handler

from aserve.core.errors import EngineError, RequestError
from aserve.server.metrics import Metrics
from aserve.server.options import ServerOptions
from aserve.server.service import REQUEST_ID
from aserve.server.wire import Refusal, describe_error, json_response

logger = logging.getLogger(__name__)
_CLIENT_ID = re.compile(r"[A-Za-z0-9_.:-]{1,128}")


class Gate:
    """Request ids, the API key, CORS, and errors in the shape that clients read."""

    def __init__(self, options: ServerOptions, metrics: Metrics) -> None:
        self._metrics = metrics
        self.unguarded: set[web.AbstractResource | None] = set()
        self._keys = [*map(_bytes, options.keys)]
        # Quotes separate too, since launch scripts for vLLM write a JSON list.
        origins = re.findall(r'[^\s,"]+', options.allowed_origins or "")
        self._origins = {origin.rstrip("/") for origin in origins}

    @web.middleware
    async def handle(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        offered = request.headers.get("X-Request-Id", "")
        REQUEST_ID.set(offered if _CLIENT_ID.fullmatch(offered) else secrets.token_hex(12))
        try:
            if request.method == "OPTIONS" and self._allows(request):
                return _preflight(request)  # browsers send no key with it
            self._check_key(request)
            return await handler(request)
        except RequestError as error:
            return self._error(request, 400, error)
        except Refusal as error:
            return self._error(request, error.status, error)
        except EngineError as error:
            return self._error(request, 500, error)
        except web.HTTPException as error:
            message = f"{error.reason}: {request.method} {request.path[:200]}"
            return self._error(request, error.status, Exception(message))
        except ConnectionError:
            return web.Response(status=499)  # the client has left, and nobody reads this
        except Exception:
            if request.writer.output_size:  # too late for a status, so the connection is cut
                raise
            logger.exception("%s met a fault in aserve.", REQUEST_ID.get())
            return self._error(request, 500, Exception("aserve failed. Its log says why."))

    async def add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if id := REQUEST_ID.get():
            response.headers["X-Request-Id"] = response.headers["Request-Id"] = id
        if self._allows(request):
            origin = "*" if "*" in self._origins else request.headers["Origin"]
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "*"
            response.headers["Vary"] = "Origin"

    def _allows(self, request: web.Request) -> bool:
        origin = request.headers.get("Origin")
        return origin is not None and not self._origins.isdisjoint((origin, "*"))

    def _check_key(self, request: web.Request) -> None:
        if not self._keys or request.match_info.route.resource in self.unguarded:
            return
        scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
        offered = [
            bearer if scheme.lower() == "bearer" else "",
            request.headers.get("X-Api-Key", ""),
        ]
        pairs = product((_bytes(key.strip()) for key in offered), self._keys)
        if not any(starmap(hmac.compare_digest, pairs)):
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
            raise Refusal(401, message, "invalid_api_key")

    def _error(self, request: web.Request, status: int, error: Exception) -> web.Response:
        body: dict[str, object] = {"error": describe_error(status, error)}
        if request.path.startswith("/v1/messages"):
            body["type"] = "error"
        logger.info("%s %.80r: %d %.300r", REQUEST_ID.get(), request.path, status, str(error))
        self._metrics.refused.labels(status).inc()
        response = json_response(body, status)
        if status in (429, 503):
            response.headers["Retry-After"] = "1"
        return response


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _preflight(request: web.Request) -> web.Response:
    asked = re.findall(r"[A-Za-z0-9_-]+", request.headers.get("Access-Control-Request-Headers", ""))
    headers = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": ", ".join(asked),
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)
