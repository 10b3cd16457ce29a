"""Parses an HTTP response. A body of known length is received directly into the memory that the results will use."""

import httptools
import numpy as np


class Response:
    """Receive into `buffer`, pass the byte count to `consume_bytes`, and repeat until `is_complete`."""

    status = 0
    is_complete = keep_alive = False
    body = memoryview(b"")

    def __init__(self, read_buffer: memoryview) -> None:
        self.buffer = self._read_buffer = read_buffer
        self.headers: dict[bytes, bytes] = {}
        self._parser = httptools.HttpResponseParser(self)
        self._body_offset = 0
        self._unsized_body: bytearray | None = None  # A body of unknown length, which only a proxy sends.

    def consume_bytes(self, nbytes: int) -> None:
        if not nbytes:
            if self._unsized_body is None or b"transfer-encoding" in self.headers:
                raise ConnectionResetError("the connection closed before the response was complete")
            self.on_message_complete()
        elif self.buffer is self._read_buffer:
            try:
                self._parser.feed_data(self._read_buffer[:nbytes])
            except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
                raise ConnectionError(f"the response is not HTTP/1.1: {error}") from None
        else:
            self._body_offset += nbytes
            self.is_complete = self._body_offset == len(self.body)
        if self.is_complete:
            del self._parser  # Breaks a reference cycle, which would keep the body alive until a garbage collection.
        elif self.body:
            self.buffer = self.body[self._body_offset :]

    # httptools callbacks.

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()
        self.keep_alive = self._parser.should_keep_alive()
        if b"content-length" in self.headers:
            # Unlike a bytearray, NumPy requests huge pages and does not zero them.
            self.body = np.empty(int(self.headers[b"content-length"]), np.uint8).data
        elif self.status >= 200:
            self._unsized_body = bytearray()

    def on_body(self, chunk: bytes) -> None:
        if self._unsized_body is None:
            self.body[self._body_offset : self._body_offset + len(chunk)] = chunk
            self._body_offset += len(chunk)
        else:
            self._unsized_body += chunk

    def on_message_complete(self) -> None:
        self.is_complete = self.status >= 200
        if self._unsized_body is not None:
            self.body = memoryview(self._unsized_body)
