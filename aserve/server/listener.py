"""The server's listening socket."""

import contextlib
import ipaddress
import logging
import os
import socket

from aserve.core.errors import StartupError
from aserve.server.options import ServerOptions

logger = logging.getLogger(__name__)
_UNREAD_MILLISECONDS = 300_000  # then the kernel drops a client that has stopped reading


def listen(options: ServerOptions) -> socket.socket:
    """Take the port before anything slow, so that a busy one is known at once."""
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise StartupError(
            f"Cannot listen on {options.host}:{options.port}: {reason}. "
            "Choose another --port or --host."
        ) from None
    with contextlib.suppress(OSError):  # some sandboxes lack the option
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MILLISECONDS)
    if options.api_key is None and not ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        logger.warning(
            "Listening on %s with no API key: whoever can reach this port can use the model. "
            "Set ASERVE_API_KEY or --api-key.",
            options.host,
        )
    return listener


def warn_if_contained() -> None:
    """For the default host. vLLM's is every interface, so its users name none."""
    marked = any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv")))
    if marked or "KUBERNETES_SERVICE_HOST" in os.environ:
        logger.warning(
            "Listening on loopback, which nothing outside this container can reach. "
            "--host 0.0.0.0 listens on every interface."
        )
