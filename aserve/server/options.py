"""The options that only `aserve serve` has."""

from typing import Annotated

from msgspec import Meta, Struct


class ServerOptions(Struct, frozen=True, kw_only=True):
    host: Annotated[
        str, Meta(description="The address to listen on. 0.0.0.0 is every interface.")
    ] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535, description="0 takes any free port.")] = 8000
    api_key: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description="The key that clients must send."),
    ] = None
    served_model_name: Annotated[
        str | None, Meta(description="The model's name in replies. Default: as it was given.")
    ] = None
    allowed_origins: Annotated[
        str | None, Meta(description="Origins whose pages may call the API, with commas, or `*`.")
    ] = None
    max_waiting: Annotated[
        int, Meta(ge=0, description="Most requests that wait for their turn. The rest get 429.")
    ] = 512
    drain_timeout: Annotated[
        float, Meta(ge=0, description="Seconds that open requests get to finish after SIGTERM.")
    ] = 30.0
