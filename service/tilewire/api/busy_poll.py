"""Makes the event loop busy-poll for `Settings.busy_poll_s`, for a worker's response or a client's next request."""

import asyncio
import os
from time import monotonic


class BusyPoller:
    def __init__(self, duration_s: float) -> None:
        self._duration_s = duration_s
        self._loop = asyncio.get_running_loop()
        self._deadline = 0.0

    def extend_deadline(self) -> None:
        if not self._deadline:
            self._loop.call_soon(self._poll_once)
        self._deadline = monotonic() + self._duration_s

    def _poll_once(self) -> None:
        """While a callback is scheduled, the loop polls its sockets without blocking."""
        if monotonic() < self._deadline:
            os.sched_yield()
            self._loop.call_soon(self._poll_once)
        else:
            self._deadline = 0
