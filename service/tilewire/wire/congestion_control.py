"""If the system's congestion control is BBR, it also paces loopback, which slows a large transfer by a third."""

import ipaddress
import socket
from contextlib import suppress


def disable_loopback_pacing(tcp_socket: socket.socket) -> None:
    """Accepted connections inherit this from a listening socket. Linux lets any process select Reno."""
    if ipaddress.ip_address(tcp_socket.getsockname()[0]).is_loopback:
        with suppress(OSError, AttributeError):  # A sandbox or another operating system may not support it.
            tcp_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")
