"""A least-recently-used cache that is bounded in entries and in bytes, which `functools.lru_cache` cannot be."""

from collections import OrderedDict
from math import inf


class BoundedCache[Key, Value]:
    def __init__(self, max_entries: int, max_bytes: float = inf) -> None:
        self._max_entries = max_entries
        self._free_bytes = max_bytes
        self._entries: OrderedDict[Key, tuple[Value, int]] = OrderedDict()

    def get(self, key: Key) -> Value | None:
        if entry := self._entries.get(key):
            self._entries.move_to_end(key)
        return entry and entry[0]

    def put(self, key: Key, value: Value, nbytes: int = 0) -> Value | None:
        """Insert or replace an entry that takes `nbytes`. Return the last value that this evicts, if any."""
        self._free_bytes += self._entries.pop(key, (None, 0))[1] - nbytes
        self._entries[key], evicted = (value, nbytes), None
        while len(self._entries) > self._max_entries or self._free_bytes < 0:
            _, (evicted, evicted_bytes) = self._entries.popitem(last=False)
            self._free_bytes += evicted_bytes
        return evicted
