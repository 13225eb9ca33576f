"""The options that only `aserve serve` has."""

from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass

from aserve.core.options import OPTIONS_CONFIG


@dataclass(frozen=True, kw_only=True, config=OPTIONS_CONFIG)
class ServerOptions:
    host: Annotated[
        str, Field(description="The address to listen on. 0.0.0.0 is every interface.")
    ] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535, description="0 takes any free port.")] = 8000
    api_key: Annotated[
        Annotated[str, Field(min_length=1)] | None,
        Field(description="The key that clients must send."),
    ] = None
    served_model_name: Annotated[
        str | None, Field(description="The model's name in replies. Default: as it was given.")
    ] = None
    allowed_origins: Annotated[
        str | None, Field(description="Origins whose pages may call the API, with commas, or `*`.")
    ] = None
    max_waiting: Annotated[
        int, Field(ge=0, description="Most choices that wait for their turn. The rest get 429.")
    ] = 512
    drain_timeout: Annotated[
        float, Field(ge=0, description="Seconds that open requests get to finish after SIGTERM.")
    ] = 30.0
