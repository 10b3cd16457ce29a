"""The listening sockets. The supervisor holds them, so clients wait in the backlog while a process is replaced."""

import socket

from tilewire.settings import Settings
from tilewire.wire.congestion_control import disable_loopback_pacing

BACKLOG = 2048


def create_listeners(settings: Settings) -> list[socket.socket]:
    """Create one socket for each HTTP process. The kernel balances these, but not the processes of a shared socket."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    # First without SO_REUSEPORT, or this service could silently share the port of another.
    with socket.create_server((settings.host, settings.port), family=family) as probe:
        address = probe.getsockname()
    listeners = [
        socket.create_server(address, family=family, backlog=BACKLOG, reuse_port=settings.http_workers > 1)
        for _ in range(settings.http_workers)
    ]
    for listener in listeners:
        disable_loopback_pacing(listener)
    return listeners
