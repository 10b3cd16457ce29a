"""Validates one request's call of a program against the current state, without changing that state."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from math import prod

from tilewire.jobs.types import ComputeJob, InlineTensor, KVCacheJob
from tilewire.jobs.validation import check_cost, check_response_size
from tilewire.metrics.kernel_metrics import KernelCost
from tilewire.settings import Limits
from tilewire.worker.context import WorkerContext
from tilewire.worker.index_validation import IndexValidator
from tilewire.worker.kv_cache_planner import CacheAccess, KVCachePlanner, find_cache_formats
from tilewire.worker.program_cache import CheckedProgram, ProgramCache
from tilewire.worker.request import WorkerRequest
from tilewire.worker.state.store import StateStore
from tilewire.worker.state.tensor import StoredTensor
from tilewire.worker.transfers.base import STAGING_BYTES
from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops.attention.arguments import PAGE_TOKENS
from tilewire_kernels.ops.attention.paged.page_table import PageTableShape, get_table_width
from tilewire_kernels.program.ir import prefix_error
from tilewire_kernels.program.memory_plan import BUFFER_ALIGNMENT
from tilewire_kernels.program.typed import Cost, Signature

_MAX_STAGED_IO_BYTES = 128 << 10
"""For a larger request, copying on the host takes longer than separate transfers do."""
_MAX_BATCH_SEQUENCES = 256
_MAX_GATHERED_FRACTION = 0.25
"""Of the device's memory. For some formats, the kernels first gather a batch's pages into scratch memory."""


@dataclass(slots=True)
class ProgramCall:
    request: WorkerRequest
    job: ComputeJob
    checked: CheckedProgram
    inputs: Sequence[InlineTensor]
    residents: list[StoredTensor]
    accesses: Sequence[CacheAccess]
    cost: Cost
    can_stage: bool

    def get_batch_key(self) -> Hashable | None:
        """Calls with equal keys can run as one. None if this call must run alone."""
        if not (self.can_stage and (spec := self.checked.batch_spec)):
            return None
        shared_values = [bytes(self.request.get_input_bytes(self.inputs[index])) for index in spec.shared_inputs]
        tables = [(*access.step_indices, access.scales) for access in self.accesses]
        return self.checked.typed.program, spec, *shared_values, *self.residents, *tables

    def estimate_load(self, limits: Limits, device_bytes: int) -> float:
        """Return the fraction of a batch's capacity that each call takes, if all are padded to this one's sizes."""
        staged_bytes, loads = self.checked.io_bytes, [(self.cost.flops + self.cost.overhead) / limits.max_flops]
        # A batch pads each table separately, so take the widest for all of them.
        width = get_table_width(max([max(access.lengths) for access in self.accesses]))
        for access in self.accesses:
            sequence_count, format = len(access.names), access.format
            page_count = sequence_count * width
            run_count = 2 * sequence_count + (sum(access.lengths) - sum(access.positions)) // PAGE_TOKENS
            staged_bytes += (
                BUFFER_ALIGNMENT + PageTableShape(1, sequence_count + page_count, 2 * run_count, True).nbytes
            )
            for step_index in access.step_indices:
                if mask := self.checked.typed.cache_calls[step_index].inputs.get("mask"):
                    staged_bytes += prod(mask.shape[-3:-1]) * page_count * PAGE_TOKENS * mask.dtype.itemsize
            gathered_bytes = page_count * format.page_bytes // format.layers
            loads += sequence_count / _MAX_BATCH_SEQUENCES, gathered_bytes / (device_bytes * _MAX_GATHERED_FRACTION)
        return max(*loads, staged_bytes / STAGING_BYTES, self.cost.element_count / limits.max_elements)


class CallPreparer:
    def __init__(self, context: WorkerContext, store: StateStore, programs: ProgramCache) -> None:
        self._limits = context.limits
        self._store = store
        self._programs = programs
        self._indices = IndexValidator(context.backend, context.limits)

    def prepare_call(self, request: WorkerRequest, job: ComputeJob | KVCacheJob) -> ProgramCall:
        """Raise the request's error, if it has one that can be found before it runs."""
        store, space, limits, compute = self._store, request.space, self._limits, job.compute
        program, inputs, input_layouts = compute.lowered
        residents = store.tensors.get_all(space, program.resident_names)
        cache_formats = find_cache_formats(store, space, program.steps, job.uses) if job.uses else ()
        signature = Signature(input_layouts, tuple([tensor.layout for tensor in residents]), cache_formats)
        checked = self._programs.get_checked(program, signature)
        typed, cost = checked.typed, checked.typed.cost
        check_response_size(typed.outputs, limits, compute.as_text)

        planner = KVCachePlanner(store.caches.get_entries(space))
        for step_index in typed.data_dependent_steps:
            # The job's own step, since `Program` does not tell an option's default from the same value given.
            step, indices = compute.steps[step_index], typed.index_inputs.get(step_index)
            try:
                if use := job.uses.get(step_index):
                    values = self._indices.read_values(request, indices, [*inputs, *residents]) if indices else {}
                    access = planner.add_step(step_index, step, typed.cache_calls[step_index], use, values)
                    cost += typed.estimate_cache_cost(step_index, access.lengths)
                elif indices:
                    cost += Cost(0, self._indices.check_values(request, indices, [*inputs, *residents]), 0, 0)
            except SpecError as error:
                raise prefix_error(step.label, error) from None
            check_cost(cost, limits)
        planner.check_complete()

        request.cost = KernelCost(
            "pipeline" if program.steps[0].label else program.steps[0].operation, cost.flops, cost.nbytes
        )
        can_stage = checked.io_bytes <= _MAX_STAGED_IO_BYTES and not request.regions
        return ProgramCall(request, compute, checked, inputs, residents, planner.accesses, cost, can_stage)
