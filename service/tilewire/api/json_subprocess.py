"""Parses and encodes long JSON in a subprocess. A thread would hold the GIL and block the event loop."""

import asyncio
import subprocess
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tilewire.errors import OutOfMemory, Unavailable, as_service_error
from tilewire.pool.channel import AsyncChannel
from tilewire.pool.subprocesses import ignore_sigterm, join_parent, spawn_child

MAX_INLINE_JSON_BYTES = 1 << 16  # More JSON, or more tensor bytes to encode as JSON, takes over a millisecond.


class JsonSubprocess:
    """The process starts on first use, and runs one function at a time."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._channel: AsyncChannel | None = None
        self._result: asyncio.Future[Any] | None = None

    async def run_function[T](self, create_function: Callable[[], Callable[[], T]]) -> T:
        """`create_function` returns the picklable function. It is called under the lock, so waiters hold no copies."""
        async with self._lock:
            if self._result:
                await asyncio.wait([self._result])  # The result of a cancelled request.
            channel = self._channel or await self._start_process()
            channel.send(create_function())
            self._result = asyncio.get_running_loop().create_future()
            result: T | Exception = await asyncio.shield(self._result)
            self._result = None
        if isinstance(result, Exception):
            raise result
        return result

    async def _start_process(self) -> AsyncChannel:
        process, parent_socket = spawn_child(__name__)
        channel = AsyncChannel(self._set_result, lambda: self._handle_close(process))
        await channel.connect(parent_socket)
        self._channel = channel
        return channel

    def _set_result(self, result: object) -> None:
        if self._result and not self._result.done():
            self._result.set_result(result)

    def _handle_close(self, process: subprocess.Popen[bytes]) -> None:
        process.kill()
        process.wait()
        self._channel = None
        self._set_result(Unavailable("the process that handles long JSON stopped; send the request again"))


def _call_function(function: Callable[[], object]) -> object:
    try:
        return function()
    except MemoryError:
        return OutOfMemory("the service has no memory for this much JSON; use safetensors")
    except Exception as error:
        # Any other exception may not be picklable. The HTTP process logs this one, under the request id.
        return as_service_error(error) or RuntimeError(traceback.format_exc())


if __name__ == "__main__":
    parent = join_parent()
    ignore_sigterm()
    with suppress(EOFError):
        while True:
            for result in [*map(_call_function, parent.receive())]:
                parent.send(result)
