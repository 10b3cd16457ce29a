"""Receives a request body into the arena, within the size limits."""

import asyncio
import zlib
from collections.abc import AsyncIterator

from tilewire.errors import Overloaded, TooLarge, Unreadable
from tilewire.pool.arena import ALIGNMENT, Arena, ArenaBlock
from tilewire.settings import Limits
from tilewire.wire.exchange import Exchange

_INITIAL_BLOCK_BYTES = 1 << 16
_MAX_DECOMPRESSED_CHUNK_BYTES = 1 << 18


class BodyReceiver:
    block: ArenaBlock | None = None
    start = _length = 0

    def __init__(self, arena: Arena, limits: Limits) -> None:
        self._arena = arena
        self._limits = limits

    async def receive_body(self, exchange: Exchange, tensor_start: int) -> memoryview:
        """The body is placed so that its byte `tensor_start` is aligned. A known length is reserved before reading."""
        padding, encoding = -tensor_start % ALIGNMENT, exchange.headers.get(b"content-encoding")
        codings = encoding.lower().replace(b"identity", b"").replace(b",", b" ").split() if encoding else None
        if exchange.length is not None and not codings:
            self._reserve_block(exchange.length, exchange.length, padding)
            view = self._arena.memory[self.start : self.start + exchange.length]
            await exchange.read_body_into(view)
            return view
        self._reserve_block(exchange.length or 0, _INITIAL_BLOCK_BYTES, padding)
        async for data in _decompress_body(exchange, b", ".join(codings)) if codings else exchange.read_chunks():
            self._check_size(exchange.received_bytes)  # Compressed data can be endless and still give no output.
            self._append_chunk(data, padding)
        return self._arena.memory[self.start : self.start + self._length]

    def release_block(self) -> None:
        if self.block:
            self.block.release()
            self.block = None

    def _check_size(self, nbytes: int) -> None:
        if nbytes > self._limits.max_body_bytes:
            raise TooLarge(f"the body has at least {nbytes} bytes; {self._limits.format_limit_hint('max_body_bytes')}")

    def _reserve_block(self, min_bytes: int, preferred_bytes: int, padding: int) -> None:
        self._check_size(min_bytes)
        limits, allocate = self._limits, self._arena.bodies.allocate
        self.block = allocate(padding + min(preferred_bytes, limits.max_body_bytes)) or allocate(padding + min_bytes)
        if not self.block:
            hint = limits.format_limit_hint("max_queued_bytes")
            raise Overloaded(f"the queue has no capacity for {min_bytes} more bytes; {hint}")
        self.start = self.block.start + padding

    def _append_chunk(self, data: bytes, padding: int) -> None:
        assert self.block
        memory, length = self._arena.memory, self._length + len(data)
        if padding + length > self.block.size or length > self._limits.max_body_bytes:
            # Freed first, so that the block can grow in place. No other task runs before the bytes have been moved.
            old_start = self.start
            self.release_block()
            self._reserve_block(length, 2 * length, padding)
            if self.start != old_start:
                memory[self.start : self.start + self._length] = memory[old_start : old_start + self._length]
        memory[self.start + self._length : self.start + length] = data
        self._length = length


async def _decompress_body(exchange: Exchange, encoding: bytes) -> AsyncIterator[bytes]:
    """Decompress in bounded chunks, so that a small body can neither exceed the limit nor block other requests.

    A gzip file is a series of members (RFC 1952), which may be padded with zeros.
    """
    if encoding not in (b"gzip", b"x-gzip", b"deflate"):
        raise Unreadable(f"Content-Encoding: got {encoding.decode('latin-1')!r:.80}; use one of gzip, deflate or none")
    decompressor = None
    try:
        async for chunk in exchange.read_chunks():
            data = b""
            while chunk or len(data) == _MAX_DECOMPRESSED_CHUNK_BYTES:
                if not decompressor or decompressor.eof:
                    if decompressor and not (chunk := chunk.lstrip(b"\0")):
                        break
                    # Some clients send "deflate" without the zlib header, whose first byte has compression method 8.
                    is_raw = encoding == b"deflate" and chunk[0] != 0x1F and chunk[0] & 0xF != zlib.DEFLATED
                    decompressor = zlib.decompressobj(-zlib.MAX_WBITS if is_raw else 32 + zlib.MAX_WBITS)
                yield (data := decompressor.decompress(chunk, _MAX_DECOMPRESSED_CHUNK_BYTES))
                chunk = decompressor.unused_data or decompressor.unconsumed_tail
                await asyncio.sleep(0)
    except zlib.error as error:
        raise Unreadable(f"the body is not {encoding.decode()} data, as Content-Encoding says: {error}") from None
    if not (decompressor and decompressor.eof):
        raise Unreadable("the compressed body is truncated")
