"""Pickled messages over a socket pair. Pickle is safe here: only the service's own processes hold either end."""

import asyncio
import pickle
import socket
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, cast

_LENGTH_BYTES = 8
_READ_BYTES = 1 << 16
_ANCILLARY_BYTES = socket.CMSG_SPACE(8 * 4)  # Up to 8 file descriptors.


def _encode_frame(message: object) -> bytes:
    payload = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(payload).to_bytes(_LENGTH_BYTES) + payload


def _decode_frames(pending: bytearray, data: bytes) -> list[Any]:
    """Return the messages that `data` completes. `pending` holds the bytes of an incomplete message between calls."""
    if not pending and int.from_bytes(data[:_LENGTH_BYTES]) == len(data) - _LENGTH_BYTES:
        return [pickle.loads(data[_LENGTH_BYTES:])]
    pending += data
    messages = []
    while len(pending) >= (end := _LENGTH_BYTES + int.from_bytes(pending[:_LENGTH_BYTES])):
        messages.append(pickle.loads(pending[_LENGTH_BYTES:end]))
        del pending[:end]
    return messages


class Channel:
    """A blocking endpoint, which can also pass file descriptors."""

    def __init__(self, endpoint_socket: socket.socket) -> None:
        self.socket = endpoint_socket
        self.descriptors: deque[int] = deque()
        """The file descriptors received so far, in order."""
        self._pending = bytearray()
        self._send_lock = threading.Lock()

    def fileno(self) -> int:
        return self.socket.fileno()

    def send(self, message: object, descriptors: Sequence[int] = ()) -> None:
        """A message to a process that has exited is dropped. `receive` reports the exit."""
        data = _encode_frame(message)
        try:
            with self._send_lock:
                sent = socket.send_fds(self.socket, [data[:1]], descriptors) if descriptors else 0
                self.socket.sendall(data[sent:])
        except ConnectionError:
            pass

    def receive(self) -> list[Any]:
        """Read once, and return the messages that are now complete. Raise EOFError if the peer has exited."""
        try:
            data, ancillary, _, _ = self.socket.recvmsg(_READ_BYTES, _ANCILLARY_BYTES, socket.MSG_CMSG_CLOEXEC)
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        for _, _, descriptor_bytes in ancillary:
            self.descriptors.extend(memoryview(descriptor_bytes).cast("i"))
        return _decode_frames(self._pending, data)


class AsyncChannel(asyncio.Protocol):
    """An endpoint for an event loop. `send` never blocks."""

    def __init__(self, on_message: Callable[[Any], None], on_close: Callable[[], None]) -> None:
        self._on_message = on_message
        self._on_close = on_close
        self._pending = bytearray()

    async def connect(self, endpoint_socket: socket.socket) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, sock=endpoint_socket)

    def send(self, message: object) -> None:
        if not self._transport.is_closing():
            self._transport.write(_encode_frame(message))

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(0)  # uvloop otherwise defers a write to the end of the iteration.

    def data_received(self, data: bytes) -> None:
        for message in _decode_frames(self._pending, data):
            self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_close()
