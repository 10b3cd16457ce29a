"""A worker's registered regions. Like resident tensors, they belong to a space."""

from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from tilewire.errors import Conflict, Forbidden, OutOfMemory
from tilewire.jobs.regions import RegionJob, RegisterRegion, SharedMemoryJob, UnregisterRegion
from tilewire.jobs.types import Job, Space
from tilewire.pool.messages import ResourceKey
from tilewire.settings import format_flag
from tilewire.worker.context import WorkerContext
from tilewire.worker.shared_memory.binding import SharedMemoryBinding
from tilewire.worker.shared_memory.region import Region

_KIND = "region"


class RegionTable:
    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._regions: dict[ResourceKey, Region] = {}
        self._bindings: WeakKeyDictionary[Job, dict[Space, SharedMemoryBinding]] = WeakKeyDictionary()

    def bind_regions(self, space: Space, job: SharedMemoryJob) -> SharedMemoryBinding:
        self._check_enabled()
        bindings = self._bindings.setdefault(job, {})
        if space not in bindings:
            bindings[space] = SharedMemoryBinding(job, partial(self._get_region, space))
        bindings[space].check_region_sizes()
        return bindings[space]

    def run_job(self, space: Space, job: RegionJob) -> Any:
        """Return the response's metadata."""
        self._check_enabled()
        if isinstance(job, RegisterRegion):
            return self._register_region(ResourceKey(space, _KIND, job.name), job)
        names = [key.name for key in self._regions if key.space == space] if job.name is None else [job.name]
        if isinstance(job, UnregisterRegion):
            return self._unregister_regions([ResourceKey(space, _KIND, name) for name in names])
        requests = [self._get_region(space, name).request for name in names]
        return [{"name": r.name, "key": r.key, "offset": r.offset, "byte_size": r.nbytes} for r in requests]

    def _register_region(self, key: ResourceKey, job: RegisterRegion) -> None:
        limits = self._context.limits
        if key in self._regions:
            raise Conflict(f"region {job.name!r:.80} is already registered; unregister it first")
        if len(self._regions) >= limits.max_regions:
            raise OutOfMemory(f"the worker can hold no more regions; {limits.format_limit_hint('max_regions')}")
        self._regions[key] = Region(job, key.space.owner)
        self._context.name_registry.report_name(key, exists=True)

    def _unregister_regions(self, keys: list[ResourceKey]) -> None:
        """An unknown name is not an error, because clients unregister as a precaution before they start."""
        self._bindings.clear()
        for key in keys:
            if region := self._regions.pop(key, None):
                self._context.transfers.unpin_memory(region)
            self._context.name_registry.report_name(key, exists=False)

    def _get_region(self, space: Space, name: str) -> Region:
        if region := self._regions.get(key := ResourceKey(space, _KIND, name)):
            return region
        raise self._context.name_registry.make_missing_error(key)

    def _check_enabled(self) -> None:
        if not self._context.settings.allow_shared_memory:
            flag = format_flag("allow_shared_memory")
            raise Forbidden(f"system shared memory is off; the operator can turn it on with {flag}")
