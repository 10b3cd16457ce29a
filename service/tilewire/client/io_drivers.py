"""The two ways in which a request's coroutine can wait: by blocking its thread, or in an event loop."""

import asyncio
import os
import select
import threading
from collections.abc import Awaitable, Callable, Coroutine
from time import monotonic
from typing import Any, NamedTuple

_BUSY_POLL_LOCK = threading.Lock()


class IoDriver(NamedTuple):
    wait_for_event: Callable[[float, int, int, float], Awaitable[object]]
    """Takes (timeout_s, file descriptor, poll event or 0 to sleep, busy_poll_s). Ends at the event or the timeout."""
    call_blocking: Callable[..., Awaitable[Any]]
    """Takes a function that blocks, and its arguments."""


def run_blocking(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Run a coroutine that waits only through `BLOCKING_DRIVER`. It never suspends, so it needs no event loop."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value


async def _wait_blocking(timeout_s: float, descriptor: int, event: int, busy_poll_s: float) -> object:
    poller = select.poll()
    if event:
        poller.register(descriptor, event)
    if busy_poll_s and _BUSY_POLL_LOCK.acquire(blocking=False):
        try:
            deadline = monotonic() + min(busy_poll_s, timeout_s)
            while not poller.poll(0) and monotonic() < deadline:
                os.sched_yield()
            return None
        finally:
            _BUSY_POLL_LOCK.release()
    return poller.poll(timeout_s * 1e3)


async def _call_in_this_thread(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


async def _wait_in_loop(timeout_s: float, descriptor: int, event: int, busy_poll_s: float) -> None:
    if not event:
        return await asyncio.sleep(timeout_s)
    loop, is_ready = asyncio.get_running_loop(), asyncio.Event()
    timer = loop.call_later(timeout_s, is_ready.set)
    (loop.add_reader if event == select.POLLIN else loop.add_writer)(descriptor, is_ready.set)
    try:
        await is_ready.wait()
    finally:
        timer.cancel()
        (loop.remove_reader if event == select.POLLIN else loop.remove_writer)(descriptor)


BLOCKING_DRIVER = IoDriver(_wait_blocking, _call_in_this_thread)
ASYNCIO_DRIVER = IoDriver(_wait_in_loop, asyncio.to_thread)
