"""The routes that `enable_admin` opens, with the names that vLLM and SGLang give them."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import Field

from aserve.core.convert import InputModel, convert
from aserve.core.errors import RequestError
from aserve.llm.adapters import UnknownAdapter
from aserve.server.bodies import Unsupported
from aserve.server.openapi import Route
from aserve.server.service import HttpService
from aserve.server.wire import Refusal, describe_error, json_response

logger = logging.getLogger(__name__)
PathText = Annotated[str, Field(min_length=1, max_length=1024, pattern=r"^[^\x00]*$")]


class UnloadAdapterBody(InputModel):
    lora_name: str


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: PathText
    load_inplace: bool = False


class UpdateBody(InputModel):
    model_path: PathText
    load_format: Literal["auto", "safetensors"] = "auto"

    abort_all_requests: Unsupported = None
    keep_pause: Unsupported = None


class _Query(InputModel):
    """vLLM's parameters, with the values that say what these routes do."""

    level: Literal["1", "2"] = "1"  # at either, the weights are kept
    mode: Literal["wait"] = "wait"
    reset_running_requests: Literal["false", "False"] = "false"
    tags: Unsupported = None


def admin_routes(service: HttpService) -> list[Route]:
    admin = service.engine.admin

    async def load(body: LoadAdapterBody) -> None:
        if body.lora_name in service.names:
            raise RequestError("An adapter cannot have the base model's name.", "lora_name")
        await admin.load_adapter(body.lora_name, body.lora_path, replace=body.load_inplace)

    async def unload(body: UnloadAdapterBody) -> None:
        await admin.unload_adapter(body.lora_name)

    async def update(body: UpdateBody) -> None:
        await admin.update_weights(body.model_path)

    async def is_sleeping(request: web.Request) -> web.Response:
        return json_response({"is_sleeping": admin.asleep})

    def changing(path: str, summary: str, change: Any, body: Any = None) -> Route:
        return Route("POST", path, summary, partial(_change, service, change, body), body)

    return [
        changing("/v1/load_lora_adapter", "Load a LoRA adapter", load, LoadAdapterBody),
        changing("/v1/unload_lora_adapter", "Unload a LoRA adapter", unload, UnloadAdapterBody),
        changing("/update_weights_from_disk", "Replace the weights", update, UpdateBody),
        changing("/reset_prefix_cache", "Forget every cached prefix", admin.reset_prefix_cache),
        changing("/sleep", "Give back the device's memory", admin.sleep),
        changing("/wake_up", "Take the device's memory again", admin.wake_up),
        Route("GET", "/is_sleeping", "Whether the model is asleep", is_sleeping),
    ]


async def _change(
    service: HttpService,
    change: Callable[..., Awaitable[None]],
    body: type[InputModel] | None,
    request: web.Request,
) -> web.Response:
    """SGLang's clients read `success` and `message`, of a refusal too."""
    convert(dict(request.query), _Query)
    arguments = [await service.read_body(request, body)] if body else []
    await service.started.wait()
    try:
        await change(*arguments)
    except UnknownAdapter as error:
        raise Refusal(404, str(error), "model_not_found") from None
    except RequestError as error:
        refusal = describe_error(400, error)
        return json_response(
            {"success": False, "message": refusal["message"], "error": refusal}, 400
        )
    logger.info("%s succeeded.", request.path)
    return json_response({"success": True, "message": "Success."})
