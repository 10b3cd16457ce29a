"""One HTTP/1.1 connection. Only connecting blocks.

Python's HTTP libraries copy a body at least once each way, and spend longer on a small request than the service does.
"""

import os
import select
import socket
import ssl
from collections.abc import Awaitable, Sequence
from time import monotonic

from tilewire.client.io_drivers import IoDriver
from tilewire.client.response import Response
from tilewire.wire.congestion_control import disable_loopback_pacing
from tilewire.wire.tensors import Bytes

_READ_BUFFER_BYTES = 1 << 15
_MAX_IOVEC_COUNT = 512
_YIELD_INTERVAL_BYTES = 1 << 22  # After this many bytes without a wait, the event loop's other tasks get to run.
_MAX_WAIT_S = 3600.0
_CONNECT_TIMEOUT_S = 10


class DeadlineExceeded(Exception):
    """The call's deadline has passed."""


class Connection:
    def __init__(
        self, driver: IoDriver, host: str, port: int, tls: ssl.SSLContext | None, busy_poll_s: float, deadline: float
    ) -> None:
        self._socket = socket.create_connection(
            (host, port), max(min(deadline - monotonic(), _CONNECT_TIMEOUT_S), 1e-3)
        )
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        disable_loopback_pacing(self._socket)
        if tls:
            self._socket = tls.wrap_socket(self._socket, server_hostname=host)
        self._socket.setblocking(False)
        self._driver = driver
        self._is_tls = tls is not None
        self._read_buffer = memoryview(bytearray(_READ_BUFFER_BYTES))
        self._pid = os.getpid()
        self._busy_poll_s = busy_poll_s
        self._latency_s = 0.0
        self._poller = select.poll()
        self._poller.register(self._socket, select.POLLIN)

    def is_reusable(self) -> bool:
        """False once the peer has closed it, and after a fork, when two processes would read each other's responses."""
        return self._pid == os.getpid() and not self._poller.poll(0)

    def close(self) -> None:
        self._socket.close()

    async def exchange_messages(self, parts: Sequence[Bytes], deadline: float) -> Response:
        is_fully_sent = await self._send_parts(parts, deadline)
        response, unyielded_bytes, start_time = Response(self._read_buffer), 0, monotonic()
        # Waking a core is slow, so busy-poll if the previous response arrived within that time.
        await self._wait_for_event(select.POLLIN, deadline, self._busy_poll_s * (self._latency_s < self._busy_poll_s))
        while not response.is_complete:
            try:
                nbytes = self._socket.recv_into(response.buffer)
            except (BlockingIOError, ssl.SSLWantReadError):
                unyielded_bytes = 0
                await self._wait_for_event(select.POLLIN, deadline)
                continue
            response.consume_bytes(nbytes)
            if (unyielded_bytes := unyielded_bytes + nbytes) > _YIELD_INTERVAL_BYTES:
                unyielded_bytes = 0
                await self._driver.wait_for_event(0, -1, 0, 0)
        self._latency_s = monotonic() - start_time
        response.keep_alive &= is_fully_sent
        return response

    async def _send_parts(self, parts: Sequence[Bytes], deadline: float) -> bool:
        """Return False if the peer rejected the request, or closed the connection, before all of it was sent."""
        unyielded_bytes, remaining_bytes = 0, sum(map(len, parts))
        if self._is_tls and remaining_bytes <= _READ_BUFFER_BYTES:
            parts = [b"".join(parts)]
        while True:
            try:
                nbytes = self._socket.send(parts[0]) if self._is_tls else self._socket.sendmsg(parts[:_MAX_IOVEC_COUNT])
            except (BlockingIOError, ssl.SSLWantWriteError):
                nbytes = 0
            except (ConnectionError, ssl.SSLEOFError):
                return False
            if not (remaining_bytes := remaining_bytes - nbytes):
                return True
            parts = _skip_bytes(parts, nbytes)
            if not nbytes or (unyielded_bytes := unyielded_bytes + nbytes) > _YIELD_INTERVAL_BYTES:
                unyielded_bytes = 0
                await self._wait_for_event(select.POLLOUT, deadline)
                if self._has_error_response():
                    return False

    def _has_error_response(self) -> bool:
        """A TLS socket does not support MSG_PEEK, so there an error is seen only after the whole body is sent."""
        try:
            return not self._is_tls and self._socket.recv(10, socket.MSG_PEEK) in (b"HTTP/1.1 4", b"HTTP/1.1 5")
        except OSError:
            return False

    def _wait_for_event(self, event: int, deadline: float, busy_poll_s: float = 0) -> Awaitable[object]:
        if (remaining_s := deadline - monotonic()) <= 0:
            raise DeadlineExceeded
        return self._driver.wait_for_event(min(remaining_s, _MAX_WAIT_S), self._socket.fileno(), event, busy_poll_s)


def _skip_bytes(parts: Sequence[Bytes], nbytes: int) -> list[Bytes]:
    index = 0
    while nbytes >= len(parts[index]):
        nbytes, index = nbytes - len(parts[index]), index + 1
    return [memoryview(parts[index])[nbytes:], *parts[index + 1 :]]
