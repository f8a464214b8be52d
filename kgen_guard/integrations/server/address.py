"""Where the server may listen. Imports no server library."""

import ipaddress
import re
import socket

from kgen_guard.core.errors import UsageError
from kgen_guard.core.text import one_line

TOKEN_VARIABLE = "KGEN_GUARD_TOKEN"


def is_loopback(host: str) -> bool:
    """Return whether the host is this machine. No name is looked up, since what it resolves to can change."""
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def check_exposure(host: str, token: str | None) -> None:
    if token is not None and not re.fullmatch(r"[!-~]{16,}", token):
        raise UsageError(
            f"{TOKEN_VARIABLE} must be at least 16 ASCII characters with no space; try `openssl rand -hex 32`"
        )
    if token is None and not is_loopback(host):
        raise UsageError(
            f"the server runs the code that it is sent, so it listens on '{one_line(host, 60)}' only with a token: "
            f"set {TOKEN_VARIABLE}, or use 127.0.0.1"
        )


def listen(host: str, port: int, token: str | None) -> socket.socket:
    check_exposure(host, token)
    if not 0 <= port <= 65535:
        raise UsageError(f"the port must lie between 0 and 65535, not {port}")
    host = "127.0.0.1" if host.lower() == "localhost" else host
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise UsageError(f"cannot listen on {one_line(host, 60)} port {port}: {one_line(str(error))}") from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
