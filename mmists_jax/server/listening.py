"""Where the server listens, whether it needs a key, and running it."""

import ipaddress
import logging
import os
import socket
from collections.abc import Callable
from typing import Any

import uvicorn

from mmists_jax.errors import InputError

log = logging.getLogger("mmists")

API_KEY_VARIABLE = "MMISTS_API_KEY"


def read_api_key(address: str, is_waived: bool) -> str | None:
    """Returns the key in the environment, which any `address` but a loopback one requires."""
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip() or None
    if not (api_key or is_waived or ipaddress.ip_address(address).is_loopback):
        raise InputError(
            f"other machines can reach --host {address}, so set the environment variable "
            f"{API_KEY_VARIABLE}, or pass --allow-unauthenticated"
        )
    return api_key


def resolve_host(host: str) -> str:
    """Returns the IP address of `--host`."""
    try:
        return str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise InputError(f"--host is {host!r}, which has no address: {error}") from None


def open_socket(address: str, port: int) -> socket.socket:
    """Listens at once, so that a port in use fails before the warm-up, and early clients wait."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        listener = socket.create_server((address, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on --port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def run_server(app: Callable[..., Any], listener: socket.socket) -> None:
    """Serves until SIGINT or SIGTERM, and then finishes the requests that have begun."""
    address, port = listener.getsockname()[:2]
    log.info(
        f"Serving on http://{f'[{address}]' if ':' in address else address}:{port}; see /docs."
    )
    # An access log would hold any query string, which a client might fill with data.
    uvicorn.Server(uvicorn.Config(app, log_level="warning", access_log=False)).run([listener])
