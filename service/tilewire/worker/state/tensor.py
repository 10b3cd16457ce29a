"""A resident tensor."""

from itertools import count
from typing import Any

from tilewire.worker.state.quota import MemoryQuota
from tilewire_kernels.specs.layout import Layout

_versions = count()


class StoredTensor:
    """A preloaded tensor has one name for each API key. It counts once against the quota, and is copied on write."""

    def __init__(self, quota: MemoryQuota, layout: Layout) -> None:
        """Allocate uninitialized memory. The request must write every element, and give the tensor a name."""
        quota.add_usage("tensor", layout.nbytes)
        self._quota = quota
        self.layout = Layout.dense(layout.dtype, layout.shape)
        self.data = quota.allocate_bytes(layout.nbytes)
        self.address = self.data.data_ptr()
        self.ref_count = 1
        self.preload_digest: bytes | None = None
        """Set while the contents are those of a `--preload` file."""
        self.version = next(_versions)
        """Unique within the worker. Every write assigns a new value, so it can serve as a cache key."""

    def mark_written(self) -> None:
        self.version = next(_versions)
        self._quota.undo_log.set_attribute(self, "preload_digest", None)

    def release_memory(self) -> None:
        """Drop one name. torch frees the bytes once the undo log and all queued kernels are done with them."""
        self._quota.undo_log.set_attribute(self, "ref_count", self.ref_count - 1)
        if not self.ref_count:
            self._quota.add_usage("tensor", -self.layout.nbytes)

    def get_metadata(self) -> dict[str, Any]:
        return {"dtype": self.layout.dtype.value, "shape": self.layout.shape, "bytes": self.layout.nbytes}
