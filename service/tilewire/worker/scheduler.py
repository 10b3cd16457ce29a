"""The worker's queue. It forms batches, and keeps the requests that use one name in arrival order."""

from bisect import bisect
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from time import monotonic

from tilewire.errors import Overloaded
from tilewire.jobs.types import Space
from tilewire.pool.bounded_cache import BoundedCache
from tilewire.worker.request import HttpProcessConnection, WorkerRequest

_RESUBMISSION_TIMEOUT_S = 2
"""How long later requests wait for a resubmission. They may hold the response memory that it needs."""
_MAX_PLACEHOLDER_AGE_S = 3600
"""The client may have left, and then there is no resubmission."""


class _NameLocks:
    """The names that requests earlier in the queue read and write."""

    def __init__(self, requests: Iterable[WorkerRequest]) -> None:
        self._read: set[tuple[Space, tuple[str, str]]] = set()
        self._written: set[tuple[Space, tuple[str, str]]] = set()
        for request in requests:
            self.add_request(request)

    def add_request(self, request: WorkerRequest) -> None:
        self._read.update((request.space, name) for name in request.job.read_names)
        self._written.update((request.space, name) for name in request.job.written_names)

    def conflicts_with(self, request: WorkerRequest) -> bool:
        space, job = request.space, request.job
        if any((space, name) in self._written for name in job.read_names):
            return True
        return any((space, name) in self._read or (space, name) in self._written for name in job.written_names)


class Scheduler:
    def __init__(self) -> None:
        self.waiting: deque[WorkerRequest] = deque()
        self._placeholders: dict[tuple[HttpProcessConnection, float], tuple[WorkerRequest, float]] = {}
        """Each request that went back for a larger response block, and when. It keeps its turn until it returns."""
        self._expired: BoundedCache[tuple[HttpProcessConnection, float], bool] = BoundedCache(4096)
        """The placeholders that later requests have passed."""

    def add_request(self, request: WorkerRequest, admit: Callable[[WorkerRequest], bool]) -> None:
        """Queue the request if `admit` accepts it."""
        key = request.peer, request.arrived_at
        is_resubmission = self._placeholders.pop(key, None)
        if self._expired.get(key):
            request.failure = Overloaded("there was no memory for the response in time; the request never ran")
            request.send_response()
        elif admit(request):
            index = (
                bisect(self.waiting, request.arrived_at, key=attrgetter("arrived_at"))
                if is_resubmission
                else len(self.waiting)
            )
            self.waiting.insert(index, request)

    def await_resubmission(self, request: WorkerRequest) -> None:
        self._placeholders[request.peer, request.arrived_at] = request, monotonic()

    def take_next(self) -> WorkerRequest | None:
        """Remove the oldest request that can run. That is the first, unless it must follow a resubmission."""
        if not self._placeholders:
            return self.waiting.popleft()
        return next(iter(self.take_matching([], lambda request: True, max_count=1)), None)

    def take_matching(
        self, running: Sequence[WorkerRequest], accept: Callable[[WorkerRequest], bool], max_count: int
    ) -> list[WorkerRequest]:
        """Remove the requests that `accept` takes, among those that conflict with no earlier one."""
        locks = _NameLocks([*running, *(request for request, _ in self._placeholders.values())])
        taken: list[WorkerRequest] = []
        skipped: list[WorkerRequest] = []
        while self.waiting and len(taken) < max_count:
            request = self.waiting.popleft()
            (taken if not locks.conflicts_with(request) and accept(request) else skipped).append(request)
            locks.add_request(request)
        self.waiting.extendleft(reversed(skipped))
        return taken

    def get_oldest_arrival(self, default: float) -> float:
        """Return the earliest of `default` and the arrival times of the requests that have yet to run."""
        if self.waiting:
            default = min(default, self.waiting[0].arrived_at)
        for request, since in self._placeholders.values():
            if monotonic() - since < _RESUBMISSION_TIMEOUT_S:
                default = min(default, request.arrived_at)
        return default

    def expire_placeholders(self, now: float) -> None:
        for key, (request, since) in list(self._placeholders.items()):
            locks = _NameLocks([request])
            is_blocking = now - since > _RESUBMISSION_TIMEOUT_S and any(map(locks.conflicts_with, self.waiting))
            if is_blocking or now - since > _MAX_PLACEHOLDER_AGE_S:
                del self._placeholders[key]
                self._expired.put(key, True)
