"""The options that only `aserve serve` has."""

from typing import Annotated

from pydantic import Field
from pydantic.dataclasses import dataclass

from aserve.core.options import OPTIONS_CONFIG

Text = Annotated[str, Field(min_length=1)]


@dataclass(frozen=True, kw_only=True, config=OPTIONS_CONFIG)
class ServerOptions:
    host: Annotated[
        str, Field(description="The address to listen on. 0.0.0.0 is every interface.")
    ] = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535, description="0 takes any free port.")] = 8000
    api_key: Annotated[
        Annotated[list[Text], Field(min_length=1)] | Text | None,
        Field(description="The keys, of which clients must send one."),
    ] = None
    served_model_name: Annotated[
        list[str] | str | None,
        Field(description="The model's names. Replies have the first. Default: as it was given."),
    ] = None
    allowed_origins: Annotated[
        str | None, Field(description="Origins whose pages may call the API, with commas, or `*`.")
    ] = None
    enable_admin: Annotated[
        bool, Field(description="Open the routes that load adapters, replace weights and sleep.")
    ] = False
    public_metrics: Annotated[
        bool, Field(description="Serve /metrics without the API key, as vLLM does.")
    ] = False
    enable_force_include_usage: Annotated[
        bool, Field(description="Put usage in every chunk of chat and completions, unasked.")
    ] = False
    max_waiting: Annotated[
        int, Field(ge=0, description="Most choices that wait for their turn. The rest get 429.")
    ] = 512
    drain_timeout: Annotated[
        float, Field(ge=0, description="Seconds that open requests get to finish after SIGTERM.")
    ] = 30.0
    ssl_certfile: Annotated[
        Text | None, Field(description="Serve HTTPS with this certificate chain, in PEM.")
    ] = None
    ssl_keyfile: Annotated[
        Text | None, Field(description="Its private key, unless that is in the same file.")
    ] = None
    ssl_ca_certs: Annotated[
        Text | None, Field(description="The authorities that sign clients' certificates.")
    ] = None
    ssl_cert_reqs: Annotated[
        int, Field(ge=0, le=2, description="A client's certificate: 1 is optional, 2 is required.")
    ] = 0
    ssl_ciphers: Annotated[
        Text | None, Field(description="The ciphers of TLS 1.2, in OpenSSL's syntax.")
    ] = None
    enable_ssl_refresh: Annotated[
        bool, Field(description="Read the files for TLS again when they change.")
    ] = False

    def __post_init__(self) -> None:
        given = [name for name, value in vars(self).items() if value and "ssl" in name]
        if given and not self.ssl_certfile:
            raise ValueError(f"--{given[0].replace('_', '-')} needs --ssl-certfile")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise ValueError("--ssl-cert-reqs needs --ssl-ca-certs")

    @property
    def keys(self) -> list[str]:
        return _listed(self.api_key)

    def names(self, model: str) -> list[str]:
        return _listed(self.served_model_name) or [model]


def _listed(given: list[str] | str | None) -> list[str]:
    return [*dict.fromkeys(filter(None, given if isinstance(given, list) else [given]))]
