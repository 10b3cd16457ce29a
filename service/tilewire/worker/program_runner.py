"""Runs a batch of program calls: prepares their writes, transfers their tensors, and runs the executable."""

from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewire.errors import ServiceError
from tilewire.metrics.families import GRAPH_LAUNCHES
from tilewire.pool.messages import ResponseBufferTooSmall
from tilewire.wire.tensors import HostTensor
from tilewire.worker.context import WorkerContext
from tilewire.worker.kv_cache_planner import apply_accesses
from tilewire.worker.program_cache import ProgramCache
from tilewire.worker.program_call import ProgramCall
from tilewire.worker.state.store import StateStore
from tilewire.worker.transfers.base import STAGING_BYTES
from tilewire_kernels.ops.attention.arguments import PAGE_TOKENS
from tilewire_kernels.ops.attention.paged.page_table import SequencePages, build_page_table, round_to_bucket
from tilewire_kernels.program.executable import PageTableSpec
from tilewire_kernels.runtime.arrays import TORCH_DTYPES, StridedView
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout

_SHARED_WORKSPACE_BYTES = 32 << 20


class ProgramRunner:
    def __init__(self, context: WorkerContext, store: StateStore, programs: ProgramCache) -> None:
        self._backend = context.backend
        self._transfers = context.transfers
        self._store = store
        self._programs = programs
        self._use_graphs = context.settings.use_graphs
        self._workspace = store.quota.allocate_bytes(_SHARED_WORKSPACE_BYTES)
        """For every executable that fits. Batches run in stream order, so they can share it."""
        self._graph_launches = context.metrics.get_series(GRAPH_LAUNCHES)

    def run_batch(self, calls: Sequence[ProgramCall]) -> None:
        """Call inside `with store.undo_log:`. The calls have equal batch keys, or there is only one."""
        ready, tables_by_call, stored_addresses = [], [], []
        for call in calls:
            try:
                call.request.reserve_outputs(call.checked.typed.outputs)
                with self._store.undo_log:
                    stored_addresses = self._prepare_tensor_writes(call)
                    tables_by_call.append(self._prepare_cache_writes(call))
                ready.append(call)
            except (ServiceError, ResponseBufferTooSmall) as error:
                call.request.failure = error.with_traceback(None)
        if not ready:
            return

        first, padded_count = ready[0], round_to_bucket(len(ready))
        table_specs, table_words = [], []
        for index, access in enumerate(first.accesses):
            sequences = [sequence for tables in tables_by_call for sequence in tables[index]]
            shape, words = build_page_table(sequences, padded_count * len(access.names))
            table_specs.append(PageTableSpec(tuple(access.step_indices), shape, access.scales))
            table_words.append(words)
        typed, spec, is_staged = first.checked.typed, first.checked.batch_spec, first.can_stage
        if is_staged and spec and (padded_count > 1 or spec.masks):
            kv_lens = {index: table.shape.width * PAGE_TOKENS for table in table_specs for index in table.step_indices}
            typed = self._programs.get_batched(typed.program, spec.stack_signature(padded_count, kv_lens))
        executable = self._programs.get_executable(typed, tuple(table_specs), is_staged)
        if is_staged and executable.io_offsets[-1] > STAGING_BYTES:
            assert len(ready) == 1  # A call whose page table or mask is too large is never batched.
            typed, is_staged = first.checked.typed, False
            executable = self._programs.get_executable(typed, tuple(table_specs), is_staged)

        workspace = self._workspace
        if executable.workspace_bytes > _SHARED_WORKSPACE_BYTES or not is_staged:
            output_bytes = sum([layout.nbytes for layout in typed.outputs.values()])
            self._store.quota.check_free_memory(executable.workspace_bytes + output_bytes)
        if executable.workspace_bytes > _SHARED_WORKSPACE_BYTES:
            workspace = StridedView.empty(
                Layout.dense(DType.UINT8, [executable.workspace_bytes]), workspace.device
            ).memory
        if is_staged:
            self._stage_io(ready, padded_count, typed.signature.inputs, executable.io_offsets, table_words)
            io_tensors = [self._transfers.batch.staging_tensor]
        else:
            tables = [HostTensor(DType.INT64, (len(words),), words.tobytes()) for words in table_words]
            io_tensors = self._transfers.upload_tensors(first.request, [*first.inputs, *tables])
            io_tensors += [self._transfers.allocate_output(first.request, name) for name in typed.outputs]
        addresses = [tensor.data_ptr() for tensor in (workspace, *io_tensors)]
        self._transfers.start_kernels()
        addresses += [*[tensor.address for tensor in first.residents], *stored_addresses]
        is_graph = executable.run(tuple(addresses), may_capture=self._use_graphs)
        self._graph_launches.add(is_graph)  # Adding 0 makes the series visible.
        for call in ready:
            self._finish_call(call)

    def _prepare_tensor_writes(self, call: ProgramCall) -> list[int]:
        """Save what `out` will overwrite, create the tensors of `store_as`, and return their addresses."""
        store, space, typed = self._store, call.request.space, call.checked.typed
        for writer, layout in typed.resident_writes:
            index = layout.slot - len(call.inputs)
            tensor = call.residents[index] = store.get_writable_tensor(space, typed.program.resident_names[index])
            if writer is not typed.final_write:
                view, _ = StridedView(tensor.data.view(TORCH_DTYPES[layout.dtype]), layout).to_tensor_view()
                store.undo_log.record_undo(view.copy_, view.clone())  # It allocates nothing, so it cannot fail.
        return [store.create_tensor(space, name, layout).address for name, layout, _ in typed.stored]

    def _prepare_cache_writes(self, call: ProgramCall) -> list[list[SequencePages]]:
        # A CPU kernel can run out of memory after it has appended. A GPU call allocates before its first launch.
        final_write = call.checked.typed.final_write
        is_last_write = call.accesses and final_write and call.accesses[-1].step_indices == [final_write.step_index]
        may_overwrite_last = bool(is_last_write) and self._backend.name != "cpu"
        return apply_accesses(self._store, call.request.space, call.accesses, may_overwrite_last)

    def _stage_io(
        self,
        calls: Sequence[ProgramCall],
        padded_count: int,
        input_layouts: Sequence[Layout],
        io_offsets: Sequence[int],
        tables: Sequence["array[int]"],
    ) -> None:
        """Pack the inputs and page tables into the staging memory, and record where each output will be."""
        batch, spec = self._transfers.batch, calls[0].checked.batch_spec
        staging, offsets = batch.staging, iter(io_offsets)
        masks = dict(spec.masks) if spec else {}
        for index, offset in zip(range(len(input_layouts)), offsets, strict=False):
            if index in masks:
                layout = input_layouts[index]
                _stage_masks(
                    calls, index, np.ndarray(layout.shape, f"u{layout.dtype.itemsize}", staging, offset), padded_count
                )
                continue
            for call in calls[:1] if spec and index in spec.shared_inputs else calls:
                data = call.request.get_input_bytes(call.inputs[index])
                staging[offset : (offset := offset + len(data))] = data
        for words, offset in zip(tables, offsets, strict=False):
            staging[offset : offset + 8 * len(words)] = memoryview(words).cast("B")
        for name, offset in zip(calls[0].checked.typed.outputs, offsets, strict=False):
            for call in calls:
                batch.staged_outputs.append((destination := call.request.get_output_bytes(name), offset))
                offset += len(destination)

    def _finish_call(self, call: ProgramCall) -> None:
        """Start each `ttl_s` now, so that the time that the call took does not count."""
        store, space, typed = self._store, call.request.space, call.checked.typed
        for access in call.accesses:
            for step_index in access.step_indices if access.appends else ():
                for name in access.names if (ttl_s := call.job.steps[step_index].ttl_s) else ():
                    store.caches.set_ttl(space, name, ttl_s)
        if typed.stored:
            ttls = {name: ttl_s for name, _, ttl_s in typed.stored}
            for name, ttl_s in ttls.items():
                store.tensors.set_ttl(space, name, ttl_s)
            call.request.metadata = {"stored": [store.tensors.describe_entry(space, name) for name in ttls]}


def _stage_masks(calls: Sequence[ProgramCall], input_index: int, stacked: NDArray[Any], padded_count: int) -> None:
    """Write each call's mask into its rows of `stacked`, [B, H, Lq, padded kv_len], and zero the columns beyond it."""
    stacked[:] = 0
    for call, rows in zip(calls, stacked.reshape(padded_count, -1, *stacked.shape[1:]), strict=False):
        tensor = call.inputs[input_index]
        mask = np.frombuffer(call.request.get_input_bytes(tensor), stacked.dtype).reshape(tensor.shape or 1)
        rows[..., : None if mask.shape[-1] == 1 else mask.shape[-1]] = mask
