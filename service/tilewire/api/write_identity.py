"""Reads the headers with which a worker orders and deduplicates writes. See `worker/write_order.py`."""

import asyncio
import re
from functools import lru_cache
from hashlib import sha256

from tilewire.errors import Invalid
from tilewire.pool.messages import WriteIdentity
from tilewire.wire.exchange import Exchange

_SESSION = re.compile(rb"([\w-]{1,64}) (\d{1,18})(?: (\d{1,9}))?")
_MAX_KEY_BYTES = 255
_MAX_INLINE_HASH_BYTES = 1 << 19  # Hashing more would block the event loop for over a millisecond.


async def read_write_identity(exchange: Exchange, body: memoryview) -> WriteIdentity | None:
    session, key, digest = exchange.headers.get(b"tilewire-session"), exchange.headers.get(b"idempotency-key"), b""
    if key is not None:
        if not 0 < len(key) <= _MAX_KEY_BYTES:
            raise Invalid(f"Idempotency-Key: got {len(key)} bytes; expected 1 to {_MAX_KEY_BYTES}")
        hasher = sha256(b"%b %b?%b %d\n" % (exchange.method, exchange.path, exchange.query, len(body)))
        # A session generates a random key for each call, so hashing its uploads would only slow them down.
        if session is None and len(body) > _MAX_INLINE_HASH_BYTES:
            await asyncio.to_thread(hasher.update, body)
        elif session is None:
            hasher.update(body)
        digest = hasher.digest()
    if session is not None:
        return *_parse_session(session), key, digest
    # Without an epoch, this is the only check that stops an abandoned write from overwriting the next one.
    exchange.connection.cancel_if_disconnected()
    return (None, 0, None, key, digest) if key else None


@lru_cache(1024)
def _parse_session(header: bytes) -> tuple[bytes, int, float | None]:
    if not (match := _SESSION.fullmatch(header)):
        raise Invalid(f"Tilewire-Session: got {header.decode('latin-1')!r:.80}; expected `ID EPOCH [RETRY_AGE_S]`")
    return match[1], int(match[2]), float(match[3]) if match[3] else None
