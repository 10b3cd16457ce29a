"""An HTTP/1.1 connection for uvicorn, which reads bodies from the socket directly into the handler's buffer.

ASGI delivers a body as new `bytes`, and does not report when the transport has released a response's buffers. So
uvicorn handles the listening socket, TLS and graceful shutdown, httptools parses, and this class replaces the layer
between them.
"""

import asyncio
import fcntl
import select
import sys
import termios
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, cast

import httptools
from uvicorn.server import ServerState

from tilewire.errors import ServiceError, Stalled, TooLarge, Unreadable
from tilewire.wire.exchange import Exchange, Headers
from tilewire.wire.tensors import Bytes

Handler = Callable[[Exchange], Awaitable[None]]

MAX_HEAD_BYTES = 1 << 16
IDLE_TIMEOUT_S = 120  # Longer than the idle timeout of proxies, so that the proxy closes first.
_MIN_PROGRESS_BYTES = 1 << 14
_TLS_CHUNK_BYTES = 1 << 18
_READ_BUFFER = memoryview(bytearray(1 << 16))
"""Shared by all connections, since each read is parsed before the next one."""


class Connection(asyncio.BufferedProtocol):
    transport: asyncio.Transport

    def __init__(self, handler: Handler, stall_timeout_s: float, server_state: ServerState, **_: Any) -> None:
        self.loop = asyncio.get_running_loop()
        self._handler = handler
        self._stall_timeout_s = stall_timeout_s
        self._server = server_state
        self._parser = httptools.HttpRequestParser(self)
        self._target = b""
        self._headers: Headers = {}
        self._head_bytes = 0
        self._receiving: Exchange | None = None  # The request whose body is being received.
        self._pending: deque[Exchange] = deque()
        self._waiter = self.loop.create_future()
        self._writable = asyncio.Event()
        self._writable.set()
        self._is_broken = False
        self._bytes_read = self._bytes_written = self._progress = 0
        self._waiting_since = self.loop.time()

    # Event loop callbacks.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.is_tls = transport.get_extra_info("sslcontext") is not None
        if not self.is_tls:
            self.transport.set_write_buffer_limits(0)  # "Writable" then means that the buffer is empty.
        self._server.connections.add(self)  # type: ignore[arg-type]
        self._task = self.loop.create_task(self._serve_requests())
        self._server.tasks.add(self._task)
        self._task.add_done_callback(self._close_transport)
        self._timer = self.loop.call_later(self._stall_timeout_s / 4, self._check_progress)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._timer.cancel()
        self._task.cancel()
        del self._parser

    def get_buffer(self, sizehint: int) -> memoryview:
        return (self._receiving and self._receiving.body_buffer) or _READ_BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self._bytes_read += nbytes
        exchange = self._receiving
        if self._is_broken:
            return
        if not exchange or not (exchange.body_buffer or exchange.length):
            self._parse_data(_READ_BUFFER[:nbytes])
        elif exchange.body_buffer:
            exchange.body_buffer = exchange.body_buffer[nbytes:]
            self._advance_body(exchange, nbytes)
        else:
            self._buffer_body_bytes(exchange, nbytes)

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    # httptools callbacks.

    def on_url(self, fragment: bytes) -> None:
        self._target += fragment

    def on_header(self, name: bytes, value: bytes) -> None:
        name, value, headers = name.lower(), value.rstrip(), self._headers
        headers[name] = b"%b, %b" % (headers[name], value) if name in headers else value

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade():
            return
        keep_alive = parser.should_keep_alive() and parser.get_http_version() == "1.1"
        self._receiving = Exchange(self, parser.get_method(), self._target, self._headers, keep_alive)
        self._target, self._headers, self._head_bytes = b"", {}, 0
        self._pending.append(self._receiving)
        if len(self._pending) > 1:
            self.transport.pause_reading()
        else:
            self.wake_task()

    def on_body(self, chunk: bytes) -> None:
        assert self._receiving
        self._head_bytes = 0
        self._receiving.add_chunk(chunk)

    def on_message_complete(self) -> None:
        if self._receiving:
            self._receiving.end_body()
            # `_headers` holds any trailers, which must not be mistaken for the next request's headers.
            self._receiving, self._head_bytes, self._headers = None, 0, {}

    # Called by uvicorn.

    def shutdown(self) -> None:
        """Close after responding to the requests that have arrived."""
        if self._pending:
            self._pending[-1].keep_alive = False
        else:
            self.transport.close()

    # Called by `Exchange`.

    def get_date_header(self) -> bytes:
        return b"%b: %b\r\n" % self._server.default_headers[0] if self._server.default_headers else b""

    def wait_for_input(self) -> Awaitable[None]:
        """Suspend the connection's task, which needs the next request or more of a body, until `wake_task`."""
        self._waiter = self.loop.create_future()
        return self._waiter

    def wake_task(self) -> None:
        if not self._waiter.done():
            self._waiter.set_result(None)

    def resume_reading(self) -> None:
        """Reading stays paused while pipelined requests are pending, so that their number is bounded."""
        if len(self._pending) <= 1:
            self.transport.resume_reading()

    def cancel_if_disconnected(self) -> None:
        """The loop would see EOF only in its next iteration, when a worker may already have started the job."""
        if not self.transport.is_closing():
            poll = select.poll()
            poll.register(self.transport.get_extra_info("socket").fileno(), select.POLLRDHUP)
            if not poll.poll(0):
                return
        raise asyncio.CancelledError

    def write(self, data: bytes) -> None:
        if not self.transport.is_closing():
            self._bytes_written += len(data)
            self.transport.write(data)

    async def write_zero_copy(self, parts: Sequence[Bytes]) -> None:
        """Send `parts` without copying them, and return only when the transport holds no reference to them."""
        if self.is_tls:
            for part in parts:
                for start in range(0, len(part), _TLS_CHUNK_BYTES):
                    self.write(bytes(part[start : start + _TLS_CHUNK_BYTES]))
                    await self._writable.wait()
        elif not self.transport.is_closing():
            self._bytes_written += sum(map(len, parts))
            self.transport.writelines(parts)
            try:
                await self._writable.wait()
            except asyncio.CancelledError:
                self.transport.abort()
                raise

    async def _serve_requests(self) -> None:
        while True:
            while not self._pending:
                await self.wait_for_input()
            exchange = self._pending[0]
            await self._handler(exchange)
            if not self._writable.is_set():
                await self._writable.wait()
            self._pending.popleft()
            self._waiting_since = self.loop.time()
            if not exchange.keep_alive:
                return
            self.resume_reading()

    def _close_transport(self, task: asyncio.Task[None]) -> None:
        """Closing with unread data resets the connection, and the client may then lose the response."""
        self._server.tasks.discard(task)
        has_unread_data = self._is_broken or self._receiving
        self._pending.clear()
        if has_unread_data and not self.transport.is_closing() and self.transport.can_write_eof():
            self._is_broken = True
            self.transport.write_eof()
            self.transport.resume_reading()
        else:
            self.transport.close()

    def _parse_data(self, data: Bytes) -> None:
        if not self._head_bytes and not self._receiving:
            self._waiting_since = self.loop.time()
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            self._reject_stream(Unreadable(f"the request is not valid HTTP/1.1: {error}"))
        if self._head_bytes > MAX_HEAD_BYTES:
            self._reject_stream(
                TooLarge(f"the URL and headers are over {MAX_HEAD_BYTES} bytes; put options in the body")
            )

    def _buffer_body_bytes(self, exchange: Exchange, nbytes: int) -> None:
        """Handle bytes of a body of known length that has no buffer yet, or whose request was rejected."""
        assert exchange.length is not None
        body_bytes = min(nbytes, exchange.length - exchange.received_bytes)
        exchange.add_chunk(_READ_BUFFER[:body_bytes])
        self._advance_body(exchange, 0)
        if body_bytes < nbytes:
            self._parse_data(_READ_BUFFER[body_bytes:nbytes])

    def _advance_body(self, exchange: Exchange, nbytes: int) -> None:
        exchange.received_bytes += nbytes
        if exchange.received_bytes == exchange.length:
            self._parser = httptools.HttpRequestParser(self)  # The old parser still expects this body.
            self.on_message_complete()

    def _decline_upgrade(self, remainder: Bytes) -> None:
        """The parser stops at an Upgrade header, such as one for HTTP/2, so parse the request again without it."""
        method, target, headers = self._parser.get_method(), self._target, self._headers
        if headers.pop(b"upgrade", None) is None:
            self._reject_stream(Unreadable("the service is not a proxy, and takes no CONNECT"))
            return
        self._parser, self._target, self._headers = httptools.HttpRequestParser(self), b"", {}
        lines = [b"%b %b HTTP/1.1" % (method, target), *(b"%b: %b" % header for header in headers.items())]
        self._parse_data(b"\r\n".join([*lines, b"", remainder]))

    def _reject_stream(self, error: ServiceError) -> None:
        """Stop reading requests, since the rest of the stream cannot be parsed."""
        if self._is_broken:
            return
        self._is_broken = True
        if self._receiving and self._pending:
            self._receiving.fail_body(error)
        elif self._pending:
            self._pending[-1].keep_alive = False
        else:
            if not self._receiving:
                Exchange(self, b"", b"", {}, keep_alive=False).send_error(error)
            self._task.cancel()

    def _check_progress(self) -> None:
        """Disconnect a client that holds a queue entry or a socket but makes almost no progress."""
        now, unsent_bytes = self.loop.time(), self.transport.get_write_buffer_size()
        self._timer = self.loop.call_later(self._stall_timeout_s / 4, self._check_progress)
        current = self._pending[0] if self._pending else None
        is_uploading = current is not None and not current.is_body_complete and not current.status
        progress = self._bytes_read + self._bytes_written - unsent_bytes - self._get_unacknowledged_bytes()
        is_idle = not (current or unsent_bytes or self._receiving or self._head_bytes or self._is_broken)
        is_processing = current is not None and not is_uploading and not unsent_bytes and self._writable.is_set()
        if is_processing or (progress >= self._progress + _MIN_PROGRESS_BYTES and (current or unsent_bytes)):
            self._progress, self._waiting_since = progress, now
        elif now - self._waiting_since < (IDLE_TIMEOUT_S if is_idle else self._stall_timeout_s):
            return
        elif is_uploading and not self._is_broken:
            self._reject_stream(
                Stalled(f"the body stopped arriving for {self._stall_timeout_s:g} s (--stall-timeout-s)")
            )
        else:
            self.transport.abort()

    def _get_unacknowledged_bytes(self) -> int:
        """The socket becomes writable only after megabytes are sent, so a slow reader's progress shows only here."""
        descriptor = self.transport.get_extra_info("socket").fileno()
        return int.from_bytes(fcntl.ioctl(descriptor, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
