"""Dispatches each kind of job to the code that runs it, and batches program calls."""

from tilewire.jobs.regions import RegionJob, SharedMemoryJob
from tilewire.jobs.types import ComputeJob, KVCacheJob
from tilewire.worker.context import WorkerContext
from tilewire.worker.program_cache import ProgramCache
from tilewire.worker.program_call import CallPreparer, ProgramCall
from tilewire.worker.program_runner import ProgramRunner
from tilewire.worker.request import WorkerRequest
from tilewire.worker.scheduler import Scheduler
from tilewire.worker.shared_memory.regions import RegionTable
from tilewire.worker.state.handlers import run_state_job
from tilewire.worker.state.store import StateStore
from tilewire_kernels.ops.attention.paged.page_table import round_to_bucket


class Executor:
    def __init__(self, context: WorkerContext, store: StateStore, scheduler: Scheduler) -> None:
        self._context = context
        self._store = store
        self._scheduler = scheduler
        programs = ProgramCache(context.backend, context.limits)
        self._preparer = CallPreparer(context, store, programs)
        self._runner = ProgramRunner(context, store, programs)
        self._regions = RegionTable(context)

    def run_batch(self, batch: list[WorkerRequest]) -> None:
        """Run, or on a GPU queue, the one request in `batch`. Add to it the waiting ones that share its launches."""
        [request] = batch
        job = request.job
        if isinstance(job, SharedMemoryJob):
            request.regions, job = self._regions.bind_regions(request.space, job), job.compute
        with self._store.undo_log:
            if isinstance(job, ComputeJob | KVCacheJob):
                calls = [self._preparer.prepare_call(request, job)]
                if self._scheduler.waiting:
                    batch += self._add_followers(calls)
                self._runner.run_batch(calls)
            elif isinstance(job, RegionJob):
                request.metadata = self._regions.run_job(request.space, job)
            else:
                request.metadata = run_state_job(request, self._store, self._context)
        if request.regions:
            request.metadata = request.regions.pickled_outputs

    def _add_followers(self, calls: list[ProgramCall]) -> list[WorkerRequest]:
        """Extend `calls`, which holds one call, and return the requests that were added."""
        [leader] = calls
        if (batch_key := leader.get_batch_key()) is None:
            return []
        capacity = self._context.limits, self._store.quota.device_bytes
        max_load = leader.estimate_load(*capacity)

        def try_add(request: WorkerRequest) -> bool:
            nonlocal max_load
            job = request.job
            if not isinstance(job, KVCacheJob) or job.compute.lowered[0] is not leader.checked.typed.program:
                return False
            try:
                call = self._preparer.prepare_call(request, job)
            except Exception:  # It stays in the queue, and gets the error alone.
                return False
            load = max(max_load, call.estimate_load(*capacity))
            if load * round_to_bucket(len(calls) + 1) > 1 or call.get_batch_key() != batch_key:
                return False
            if is_added := request.mark_started():
                calls.append(call)
                max_load = load
            return is_added

        return self._scheduler.take_matching([leader.request], try_add, max_count=int(1 / max_load) - 1)
