"""A worker's resident tensors and caches, by space and name. Every change is made inside `with store.undo_log:`."""

from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any

from tilewire.errors import OutOfMemory
from tilewire.jobs.state import ResourceKind
from tilewire.jobs.types import Space
from tilewire.metrics.families import RESIDENT_BYTES, RESIDENT_LIMIT, RESIDENT_NAMES
from tilewire.pool.messages import ResourceKey
from tilewire.worker.context import WorkerContext
from tilewire.worker.state.expiry import ExpiryQueue
from tilewire.worker.state.kv_cache import PagedKVCache
from tilewire.worker.state.page_pool import PagePool
from tilewire.worker.state.quota import MemoryQuota
from tilewire.worker.state.tensor import StoredTensor
from tilewire.worker.state.undo_log import UndoLog
from tilewire_kernels.ops.attention.paged.format import KVScales, PageFormat
from tilewire_kernels.specs.layout import Layout


class StateStore:
    def __init__(self, context: WorkerContext) -> None:
        self.undo_log = UndoLog(self._commit_changes)
        self.quota = MemoryQuota(context.backend.device, context.limits, context.worker_count, self.undo_log)
        self.expiry = ExpiryQueue()
        self._page_pool = PagePool(self.quota)
        self.tensors: ResourceTable[StoredTensor] = ResourceTable("tensor", self, context)
        self.caches: ResourceTable[PagedKVCache] = ResourceTable("cache", self, context)
        context.metrics.get_series(RESIDENT_LIMIT, str(context.worker_index)).set(self.quota.limit)
        self._commit_changes()

    def get_table(self, kind: str) -> "ResourceTable[Any]":
        return self.tensors if kind == "tensor" else self.caches

    def create_tensor(self, space: Space, name: str, layout: Layout) -> StoredTensor:
        """Any tensor of that name is released first, so a replacement needs quota only for what it adds."""
        self.tensors.discard_entry(space, name)
        return self.tensors.add_entry(space, name, StoredTensor(self.quota, layout))

    def create_cache(self, space: Space, name: str, format: PageFormat, default_scales: KVScales) -> PagedKVCache:
        return self.caches.add_entry(space, name, PagedKVCache(self._page_pool, self.undo_log, format, default_scales))

    def get_writable_tensor(self, space: Space, name: str) -> StoredTensor:
        tensor = self.tensors.get_entry(space, name)
        if tensor.ref_count > 1:
            shared, tensor = tensor, self.create_tensor(space, name, tensor.layout)
            tensor.data.copy_(shared.data)
        self.tensors.mark_changed(space, name)
        tensor.mark_written()
        return tensor

    def delete_expired(self, now: float) -> None:
        for space, kind, name in self.expiry.pop_expired(now):
            with self.undo_log:
                self.get_table(kind).discard_entry(space, name)

    def _commit_changes(self) -> None:
        self._page_pool.free_unreferenced()
        self.tensors.publish_changes()
        self.caches.publish_changes()


class ResourceTable[Resource: (StoredTensor, PagedKVCache)]:
    """The resources of one kind."""

    def __init__(self, kind: ResourceKind, store: StateStore, context: WorkerContext) -> None:
        self._kind: ResourceKind = kind
        self._store = store
        self._registry = context.name_registry
        self._limits = context.limits
        self._spaces: dict[Space, dict[str, Resource]] = {}
        self._previous_statuses: dict[ResourceKey, tuple[bool, bytes | None]] = {}
        """The result of `_get_status` before the current batch, for each name that the batch has changed."""
        self.entry_count = 0
        self._bytes_gauge = context.metrics.get_series(RESIDENT_BYTES, str(context.worker_index), kind)
        self._names_gauge = context.metrics.get_series(RESIDENT_NAMES, str(context.worker_index), kind)

    def get_entries(self, space: Space) -> Mapping[str, Resource]:
        return self._spaces.get(space) or {}

    def get_entry(self, space: Space, name: str) -> Resource:
        if (resource := self.get_entries(space).get(name)) is None:
            raise self._registry.make_missing_error(ResourceKey(space, self._kind, name))
        return resource

    def get_all(self, space: Space, names: Sequence[str]) -> list[Resource]:
        entries = self.get_entries(space)
        return [entries.get(name) or self.get_entry(space, name) for name in names]

    def add_entry(self, space: Space, name: str, resource: Resource) -> Resource:
        """Replace any entry of that name. The table takes over one reference to `resource`."""
        self.discard_entry(space, name)
        if (count := self._store.tensors.entry_count + self._store.caches.entry_count) >= self._limits.max_names:
            hint = self._limits.format_limit_hint("max_names")
            raise OutOfMemory(f"the worker holds {count} names, so delete some; {hint}")
        self._set_entry(space, name, resource)
        return resource

    def discard_entry(self, space: Space, name: str) -> None:
        if resource := self.get_entries(space).get(name):
            resource.release_memory()
            self._set_entry(space, name, None)
            self.set_ttl(space, name, None)

    def delete_entry(self, space: Space, name: str) -> None:
        """Raise `NotFound` for an unknown name. Deleting a lost name makes it unknown."""
        if (key := ResourceKey(space, self._kind, name)) in self._registry.lost:
            self._registry.report_name(key, exists=False)
        else:
            self.get_entry(space, name)
            self.discard_entry(space, name)

    def set_ttl(self, space: Space, name: str, ttl_s: float | None) -> None:
        expiry, key = self._store.expiry, ResourceKey(space, self._kind, name)
        self._store.undo_log.record_undo(expiry.set_deadline, key, expiry.deadlines.get(key))
        expiry.set_deadline(key, None if ttl_s is None else monotonic() + ttl_s)

    def describe_entry(self, space: Space, name: str) -> dict[str, Any]:
        ttl_s = self._store.expiry.get_remaining_s(ResourceKey(space, self._kind, name))
        return {"name": name, **self.get_entry(space, name).get_metadata(), "ttl_s": ttl_s}

    def mark_changed(self, space: Space, name: str) -> None:
        """Call before the change."""
        self._previous_statuses.setdefault(ResourceKey(space, self._kind, name), self._get_status(space, name))

    def publish_changes(self) -> None:
        """Report the net effect of a batch to the supervisor and the metrics."""
        while self._previous_statuses:
            key, previous = self._previous_statuses.popitem()
            if (status := self._get_status(key.space, key.name)) != previous:
                self._registry.report_name(key, exists=status[0], preload_digest=status[1])
        self._bytes_gauge.set(self._store.quota.used_bytes[self._kind])
        self._names_gauge.set(self.entry_count)

    def _get_status(self, space: Space, name: str) -> tuple[bool, bytes | None]:
        """Return what the supervisor records about a name: whether it exists, and its `preload_digest`."""
        resource = self.get_entries(space).get(name)
        return (True, resource.preload_digest) if resource else (False, None)

    def _set_entry(self, space: Space, name: str, resource: Resource | None) -> None:
        self.mark_changed(space, name)
        self._store.undo_log.record_undo(self._swap_entry, space, name, self._swap_entry(space, name, resource))

    def _swap_entry(self, space: Space, name: str, resource: Resource | None) -> Resource | None:
        entries = self._spaces.setdefault(space, {})
        previous = entries.pop(name, None)
        if resource:
            entries[name] = resource
        elif not entries:
            del self._spaces[space]
        self.entry_count += (resource is not None) - (previous is not None)
        return previous
