"""The keys and values of one sequence, in pages that forks share until one of them writes."""

from array import array
from copy import copy
from typing import Any, Self

from tilewire.worker.state.page_pool import PagePool
from tilewire.worker.state.undo_log import UndoLog
from tilewire_kernels.ops.attention.arguments import PAGE_TOKENS
from tilewire_kernels.ops.attention.paged.format import KVScales, PageFormat


class PagedKVCache:
    preload_digest = None

    def __init__(self, pool: PagePool, undo_log: UndoLog, format: PageFormat, default_scales: KVScales) -> None:
        self._pool = pool
        self._undo_log = undo_log
        self.format = format
        self.default_scales = default_scales
        """Those of a new sequence whose first append gives none."""
        self.scales = default_scales
        self.length = 0
        self.pages = array("q")
        """The page table, which all layers share. It is replaced and never mutated, so forks can share it too."""

    def fork_cache(self) -> Self:
        self._pool.retain_pages(self.pages)
        return copy(self)

    def reserve_tokens(self, position: int, length: int, scales: KVScales, *, in_place: bool) -> None:
        """Keep `position` tokens, and make the slots from there to `length` writable.

        `in_place` says that no undo needs the old contents of those slots, as for an append at the end. Restoring the
        length then undoes the append. Otherwise the slots move to new pages.
        """
        pool, pages, page_count = self._pool, self.pages, -(-length // PAGE_TOKENS)
        kept_count, reusable_count = position // PAGE_TOKENS, min(page_count, len(pages)) if in_place else 0
        while kept_count < reusable_count and (length == position or pool.is_exclusive(pages[kept_count])):
            kept_count += 1
        if not kept_count == page_count == len(pages):
            pool.release_pages(pages[kept_count:])
            new_pages = pool.allocate_pages(self.format.page_bytes, page_count - kept_count)
            if kept_count * PAGE_TOKENS < position:
                pool.copy_page(pages[kept_count], new_pages[0])
            self._undo_log.set_attribute(self, "pages", pages[:kept_count] + new_pages)
        self._undo_log.set_attribute(self, "length", length)
        if scales != self.scales:
            self._undo_log.set_attribute(self, "scales", scales)

    def release_memory(self) -> None:
        self._pool.release_pages(self.pages)

    def get_metadata(self) -> dict[str, Any]:
        sizes = {"length": self.length, "bytes": len(self.pages) * self.format.page_bytes}
        return sizes | self.format._asdict() | {"dtype": self.format.dtype.value} | self.scales._asdict()
