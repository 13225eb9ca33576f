"""HTTPS, with vLLM's options."""

import logging
import os
import ssl

from aserve.core.errors import StartupError
from aserve.server.options import ServerOptions

logger = logging.getLogger(__name__)


def tls_context(options: ServerOptions) -> ssl.SSLContext | None:
    """None for plain HTTP."""
    if options.ssl_certfile is None:
        return None
    try:
        loaded, first = _changed_at(options), _load(options)
    except OSError as error:
        raise StartupError(f"The certificate, key or ciphers for TLS are faulty: {error}") from None
    current = first

    def renew(connection: ssl.SSLObject, name: str | None, context: ssl.SSLContext) -> None:
        nonlocal current, loaded
        try:
            if (changed := _changed_at(options)) != loaded:
                loaded = changed
                current = _load(options)
                logger.info("The files for TLS have changed, and were read again.")
        except OSError as error:  # such as a new certificate whose key has yet to be written
            logger.warning("The earlier certificate stays in use: %s", error)
        connection.context = current

    if options.enable_ssl_refresh:
        first.sni_callback = renew  # which OpenSSL calls in every handshake
    return first


def _changed_at(options: ServerOptions) -> list[int]:
    paths = options.ssl_certfile, options.ssl_keyfile, options.ssl_ca_certs
    return [os.stat(path).st_mtime_ns for path in paths if path]


def _load(options: ServerOptions) -> ssl.SSLContext:
    assert options.ssl_certfile is not None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    # Without a password, OpenSSL would ask the terminal for that of an encrypted key.
    context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, password="")
    context.verify_mode = ssl.VerifyMode(options.ssl_cert_reqs)
    if options.ssl_ca_certs:
        context.load_verify_locations(options.ssl_ca_certs)
    if options.ssl_ciphers:
        context.set_ciphers(options.ssl_ciphers)
    return context
