"""The deadlines that `ttl_s` sets."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from time import monotonic

from tilewire.pool.messages import ResourceKey


class ExpiryQueue:
    def __init__(self) -> None:
        self.deadlines: dict[ResourceKey, float] = {}
        self._heap: list[tuple[float, ResourceKey]] = []
        """May also hold deadlines that have since been changed."""

    def set_deadline(self, key: ResourceKey, deadline: float | None) -> None:
        if deadline is None:
            self.deadlines.pop(key, None)
            return
        self.deadlines[key] = deadline
        heappush(self._heap, (deadline, key))
        if len(self._heap) > 2 * len(self.deadlines) + 64:
            self._heap = [(deadline, key) for key, deadline in self.deadlines.items()]
            heapify(self._heap)

    def pop_expired(self, now: float) -> Iterator[ResourceKey]:
        while self._heap and self._heap[0][0] <= now:
            deadline, key = heappop(self._heap)
            if self.deadlines.get(key) == deadline:
                yield key

    def get_remaining_s(self, key: ResourceKey) -> float | None:
        return round(max(self.deadlines[key] - monotonic(), 0), 3) if key in self.deadlines else None
