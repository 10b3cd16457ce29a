"""The pages of all KV caches on a worker. A page is identified by its address, and is reference-counted.

Each page is one block of torch's caching allocator, so the memory of a freed page can serve any format or tensor.
Larger slabs would keep it for one page size, outside the quota.
"""

from array import array
from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from tilewire.worker.state.quota import MemoryQuota

_TABLE_ENTRY_BYTES = 8


class PagePool:
    """A page counts against the quota once, and each further page table that lists it counts for its entry."""

    def __init__(self, quota: MemoryQuota) -> None:
        self._quota = quota
        self._undo_log = quota.undo_log
        self._memory: dict[int, Tensor] = {}
        self._ref_counts: Counter[int] = Counter()
        self._released: set[int] = set()
        """The pages that lost a reference in the current batch. An undo needs their contents."""

    def allocate_pages(self, page_bytes: int, count: int) -> "array[int]":
        """Return uninitialized pages that have one reference each."""
        self._quota.add_usage("cache", page_bytes * count)
        blocks = [self._quota.allocate_bytes(page_bytes) for _ in range(count)]
        pages = array("q", map(Tensor.data_ptr, blocks))
        self._memory.update(zip(pages, blocks, strict=True))
        self._add_references(pages)
        return pages

    def retain_pages(self, pages: Sequence[int]) -> None:
        self._quota.add_usage("cache", _TABLE_ENTRY_BYTES * len(pages))
        self._add_references(pages)

    def release_pages(self, pages: Sequence[int]) -> None:
        self._remove_references(pages)
        self._undo_log.record_undo(self._ref_counts.update, pages)
        nbytes = sum([_TABLE_ENTRY_BYTES if self._ref_counts[page] else self._memory[page].nbytes for page in pages])
        self._quota.add_usage("cache", -nbytes)

    def is_exclusive(self, page: int) -> bool:
        """Whether one cache has the page, and no undo can give it back to another."""
        return self._ref_counts[page] == 1 and page not in self._released

    def copy_page(self, source: int, destination: int) -> None:
        self._memory[destination].copy_(self._memory[source])

    def free_unreferenced(self) -> None:
        """Call when a batch can no longer be undone. Its queued kernels run before any that reuse these pages."""
        while self._released:
            if not self._ref_counts[page := self._released.pop()]:
                del self._ref_counts[page], self._memory[page]

    def _add_references(self, pages: Sequence[int]) -> None:
        self._ref_counts.update(pages)
        self._undo_log.record_undo(self._remove_references, pages)

    def _remove_references(self, pages: Sequence[int]) -> None:
        self._ref_counts.subtract(pages)
        self._released.update(pages)
