"""Sends requests: the connection pool, deadlines, retries, the ordering of writes, and errors."""

import asyncio
import json
import random
import secrets
import ssl
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache, partial
from time import monotonic
from typing import Any
from urllib.parse import quote, urlsplit

from tilewire.client.connection import Connection, DeadlineExceeded
from tilewire.client.io_drivers import IoDriver
from tilewire.client.requests import RequestSpec
from tilewire.client.response import Response
from tilewire.errors import Overloaded, ServiceError, TimedOut, Unavailable
from tilewire.wire.tensors import Bytes

_MAX_ASYNC_CALLS = 256  # Each takes a socket and an entry in the service's queue.
_INITIAL_BACKOFF_S = 0.1
_MAX_BACKOFF_S = 5
_TIMEOUT_GRACE_S = 1  # Time for the service's own 504 to arrive, which says whether the request ran.
_ERROR_TYPES = {error.status: error for error in ServiceError.__subclasses__()} | {502: Unavailable}


class _RetryableError(Exception):
    """`args` is (error, may_have_run, retry_after_s)."""


def format_header(name: str, value: str | None) -> bytes:
    if value is not None and not (value.strip() and value.strip().isprintable()):
        raise ValueError(f"the {name} header's value is empty, or has a character that is not printable")
    return b"" if value is None else f"{name}: {value.strip()}\r\n".encode()


class Session:
    """Each call uses a connection exclusively, so threads and tasks can share a session."""

    def __init__(
        self, driver: IoDriver, url: str, timeout_s: float, retries: int, tls: ssl.SSLContext | None, busy_poll_s: float
    ) -> None:
        self._idle_connections: deque[Connection] = deque()
        parts = urlsplit(url.strip() if "://" in url else f"{'https' if tls else 'http'}://{url.strip()}")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or "@" in parts.netloc:
            raise ValueError("url: give a scheme, a host and perhaps a port and path, as in http://127.0.0.1:8000")
        if tls and parts.scheme == "http":
            raise ValueError("tls: got a context for an http URL; use https")
        if parts.scheme == "https":
            tls = tls or ssl.create_default_context()
        port = parts.port or (443 if tls else 80)
        self._driver = driver
        self._create_connection = partial(Connection, driver, parts.hostname, port, tls, busy_poll_s)
        self._origin = f"{parts.scheme}://{parts.netloc}"
        self._path_prefix = quote(parts.path.rstrip("/"), safe="/%").encode()
        self._host = parts.netloc.encode("idna")
        self._timeout_s = timeout_s
        self._retries = retries
        self._id = secrets.token_hex(16).encode()
        self._epoch = 0
        """Exceeds the epoch of every write attempt with an unknown outcome, so that the next write fences them off.

        A forked process keeps the id and the epoch, so it also fences off its parent's earlier attempts.
        """
        self._epoch_lock = threading.Lock()
        # By event loop, since a semaphore is bound to one.
        self.get_call_semaphore = lru_cache(8)(lambda loop: asyncio.Semaphore(_MAX_ASYNC_CALLS))

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle_connections.pop().close()

    __del__ = close

    async def send_request(self, request: RequestSpec, client_headers: bytes) -> Any:
        method, target, headers, body, parse_response, writes, call_timeout_s = request
        head = b"%b %b%b HTTP/1.1\r\nhost: %b\r\n%b%bcontent-length: %d\r\n" % (
            (method, self._path_prefix, target.encode(), self._host, client_headers, headers, sum(map(len, body)))
        )
        timeout_s = self._timeout_s if call_timeout_s is None else max(float(call_timeout_s), 0) + _TIMEOUT_GRACE_S
        start_time, retry_count, may_have_run = monotonic(), 0, False
        while True:
            epoch, session_header = self._epoch, b""
            if writes:
                retry_age = b" %d" % (monotonic() - start_time + 1) if may_have_run else b""
                session_header = b"tilewire-session: %b %d%b\r\n" % (self._id, epoch, retry_age)
            next_epoch = epoch + writes  # The outcome is unknown until a response says otherwise.
            try:
                response = await self._send_attempt([head + session_header + b"\r\n", *body], start_time + timeout_s)
                if response.status < 500:  # A proxy can send a 5xx status while it still holds the request.
                    next_epoch = int(response.headers.get(b"tilewire-epoch", epoch))
                    if next_epoch > epoch:
                        continue  # Another thread, task or process of this session advanced the epoch. Nothing ran.
                if response.status >= 300:
                    raise _create_error(response)
                return parse_response(response.body)
            except DeadlineExceeded:
                raise TimedOut(
                    f"{self._origin} gave no response in {timeout_s:g} s; the request may have run"
                ) from None
            except _RetryableError as failure:
                error, attempt_may_have_run, delay_s = failure.args
                delay_s += min(_INITIAL_BACKOFF_S * 2 ** min(retry_count, 16), _MAX_BACKOFF_S) * random.uniform(0.5, 1)
                retry_count, may_have_run = retry_count + 1, may_have_run or attempt_may_have_run
                if retry_count > self._retries or monotonic() + delay_s > start_time + timeout_s:
                    raise error from failure.__cause__
            finally:
                if next_epoch > epoch:
                    with self._epoch_lock:
                        self._epoch = max(self._epoch, next_epoch)
            await self._driver.wait_for_event(delay_s, -1, 0, 0)

    async def _send_attempt(self, parts: Sequence[Bytes], deadline: float) -> Response:
        connection = self._pop_idle_connection() or await self._open_connection(deadline)
        try:
            response = await connection.exchange_messages(parts, deadline)
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError):
                message = f"the connection to {self._origin} broke, and the request may have run: {error}"
                raise _RetryableError(Unavailable(message), True, 0) from error
            raise
        if response.keep_alive:
            self._idle_connections.append(connection)
        else:
            connection.close()
        return response

    def _pop_idle_connection(self) -> Connection | None:
        try:
            while not (connection := self._idle_connections.pop()).is_reusable():
                connection.close()
        except IndexError:
            return None
        return connection

    async def _open_connection(self, deadline: float) -> Connection:
        try:
            return await self._driver.call_blocking(self._create_connection, deadline)  # type: ignore[no-any-return]
        except OSError as cause:
            error = Unavailable(f"could not connect to {self._origin}: {cause}")
            is_permanent = isinstance(cause, ssl.SSLCertVerificationError)
            raise (error if is_permanent else _RetryableError(error, False, 0)) from cause


def _create_error(response: Response) -> Exception:
    try:
        message = json.loads(bytes(response.body))["error"]
    except (ValueError, TypeError, KeyError):  # A proxy's error page.
        message = f"HTTP {response.status}: {bytes(response.body[:200]).decode(errors='replace').strip()}"
    error = _ERROR_TYPES.get(response.status, ServiceError)(message)
    if response.status >= 500 and b"x-request-id" in response.headers:
        error.add_note(f"request id {response.headers[b'x-request-id'].decode('latin-1')}")
    if not isinstance(error, Overloaded | Unavailable) or response.headers.get(b"x-should-retry") == b"false":
        return error
    retry_after = response.headers.get(b"retry-after", b"")
    return _RetryableError(error, isinstance(error, Unavailable), float(retry_after) if retry_after.isdigit() else 0)
