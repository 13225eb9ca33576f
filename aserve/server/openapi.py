"""`/openapi.json`, made from the routes and the pydantic models of their bodies."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from aiohttp.typedefs import Handler
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

_SCHEMAS = "#/components/schemas/{model}"
_TEXT, _OPTIONAL_TEXT = {"type": "string"}, {"type": ["string", "null"]}
_FAULT = {"message": _TEXT, "type": _TEXT, "param": _OPTIONAL_TEXT, "code": _OPTIONAL_TEXT}
_ERROR = {"type": "object", "properties": {"error": {"type": "object", "properties": _FAULT}}}


class Route(NamedTuple):
    method: str
    path: str
    summary: str
    handler: Handler
    body: type[BaseModel] | None = None
    needs_key: bool = True


def describe(routes: Iterable[Route], keyed: bool) -> dict[str, Any]:
    routes = list(routes)
    bodies, shared = models_json_schema(
        [(route.body, "validation") for route in routes if route.body], ref_template=_SCHEMAS
    )
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        operation: dict[str, Any] = {
            "summary": route.summary,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": _TEXT}
                for name in re.findall(r"{(\w+)", route.path)
            ],
            "responses": {
                "200": {"description": "Success"},
                "default": {"description": "An error", "content": _json(_ERROR)},
            },
            "security": [{"key": []}] if keyed and route.needs_key else [],
        }
        if route.body:
            content = _json(bodies[route.body, "validation"])
            operation["requestBody"] = {"required": True, "content": content}
        path = re.sub(r":[^}]*", "", route.path)  # aiohttp's patterns, as in `{name:.+}`
        paths.setdefault(path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "aserve", "version": "1"},
        "paths": paths,
        "components": {
            "schemas": shared["$defs"],
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _json(schema: dict[str, Any]) -> dict[str, Any]:
    return {"application/json": {"schema": schema}}
