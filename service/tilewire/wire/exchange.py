"""One request and its response on an HTTP connection."""

import json
from collections import deque
from collections.abc import AsyncIterator, Sequence
from http import HTTPStatus
from time import perf_counter
from typing import TYPE_CHECKING

from tilewire.errors import ServiceError
from tilewire.wire import json_format
from tilewire.wire.tensors import Bytes

if TYPE_CHECKING:
    from tilewire.wire.connection import Connection

Headers = dict[bytes, bytes]
"""By lower-case name. The values of a repeated header are joined by commas."""

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}
_MAX_MESSAGE_LENGTH = 2000
_MAX_BUFFERED_BYTES = 1 << 15
_MAX_JOINED_BYTES = 1 << 15


class Exchange:
    """The body is not read, beyond what arrived with the headers, until the handler requests it."""

    status = 0  # Until the response has started.
    is_body_complete = False
    received_bytes = _buffered_bytes = 0
    body_buffer: memoryview | None = None
    """The buffer into which the socket reads the rest of the body."""
    _failure: ServiceError | None = None

    def __init__(
        self, connection: "Connection", method: bytes, target: bytes, headers: Headers, keep_alive: bool
    ) -> None:
        self.started = perf_counter()
        self.connection = connection
        self.method = method
        self.path, _, self.query = target.partition(b"?")
        self.headers = headers
        self.keep_alive = keep_alive
        self.length = None if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))
        self.response_headers = b""  # Header lines for any response, including an error.
        self._awaits_continue = b"expect" in headers
        self._chunks: deque[bytes] = deque()

    async def read_body_into(self, view: memoryview) -> None:
        buffered = b"".join(self._chunks)
        view[: len(buffered)] = buffered
        self._chunks.clear()
        if self._buffered_bytes >= _MAX_BUFFERED_BYTES:
            self._resume_reading()
        if not self.is_body_complete:
            self.body_buffer = view[len(buffered) :]
            try:
                await self._wait_for_data()
            finally:
                self.body_buffer = None

    async def read_chunks(self) -> AsyncIterator[bytes]:
        while self._chunks or not self.is_body_complete:
            if self._chunks:
                yield self._chunks.popleft()
            else:
                await self._wait_for_data()
        self._resume_reading()

    async def send_response(self, status: int, headers: bytes, parts: Sequence[Bytes]) -> None:
        """Send a response with the header lines `headers`. On return, the transport holds no reference to `parts`."""
        connection, length = self.connection, sum(map(len, parts))
        head = self._start_response(status, headers, length)
        if self.method == b"HEAD":
            connection.write(head)
        elif length <= _MAX_JOINED_BYTES:
            connection.write(b"".join((head, *parts)))
        else:
            await connection.write_zero_copy((head, *parts))

    def send_error(self, error: ServiceError) -> None:
        body = json.dumps({"error": str(error)[:_MAX_MESSAGE_LENGTH], "code": error.code}).encode()
        head = self._start_response(error.status, json_format.CONTENT_TYPE + error.headers, len(body))
        self.connection.write(head if self.method == b"HEAD" else head + body)

    def _start_response(self, status: int, headers: bytes, length: int) -> bytes:
        """Return the status line and the headers."""
        self.status = status
        self._chunks.clear()
        if self._awaits_continue and not self.is_body_complete:
            self.keep_alive = False  # The client may or may not send the body, so the stream's position is unknown.
        return b"%b%b%b%bcontent-length: %d\r\n%b\r\n" % (
            _STATUS_LINES[status],
            self.connection.get_date_header(),
            self.response_headers,
            headers,
            length,
            b"" if self.keep_alive else b"connection: close\r\n",
        )

    def add_chunk(self, chunk: Bytes) -> None:
        self.received_bytes += len(chunk)
        if not self.status:
            self._chunks.append(bytes(chunk))
            self._buffered_bytes += len(chunk)
            if self._buffered_bytes >= _MAX_BUFFERED_BYTES and self.received_bytes != self.length:
                self.connection.transport.pause_reading()
            self.connection.wake_task()

    def end_body(self) -> None:
        self.is_body_complete = True
        self.connection.wake_task()

    def fail_body(self, error: ServiceError) -> None:
        """Abort the body. The handler receives `error` when it next waits for data."""
        self._failure, self.keep_alive, self.body_buffer = error, False, None
        self.connection.wake_task()

    async def _wait_for_data(self) -> None:
        if not self._failure:
            if self._awaits_continue:
                self._awaits_continue = False
                self.connection.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._resume_reading()
            await self.connection.wait_for_input()
        if self._failure:
            raise self._failure

    def _resume_reading(self) -> None:
        """Also needed once the body is complete, since only a read detects that the client has disconnected."""
        self._buffered_bytes = 0
        self.connection.resume_reading()
