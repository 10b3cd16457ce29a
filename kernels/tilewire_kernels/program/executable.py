"""A program compiled for one backend and one set of sizes."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from tilewire_kernels.ops.attention.paged.format import KVScales, get_paged_options
from tilewire_kernels.ops.attention.paged.operation import PAGED_ATTENTION, add_page_table
from tilewire_kernels.ops.attention.paged.page_table import PageTableShape
from tilewire_kernels.program.fusion import fuse_calls
from tilewire_kernels.program.graph import capture_graph
from tilewire_kernels.program.memory_plan import pack_buffers, plan_workspace
from tilewire_kernels.program.typed import Call, TypedProgram
from tilewire_kernels.runtime.arrays import StridedView, wrap_address
from tilewire_kernels.runtime.backend import Backend
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import Layouts

_MAX_BINDINGS = 64
_BYTES_PER_CALL = 8 << 10
"""An estimate of the host and driver memory that one call takes in a binding or a graph."""
_WORKSPACE, _STAGING = 0, 1
"""Indices into the addresses that `Executable.run` takes."""


class PageTableSpec(NamedTuple):
    """One page table that the caller supplies. The steps for the layers of a cache share it."""

    step_indices: tuple[int, ...]
    shape: PageTableShape
    scales: KVScales


class Executable:
    """Fused calls and their memory plan.

    `run` takes raw addresses, in this order: the workspace; the I/O buffers (inputs, page tables, outputs); the
    resident tensors; and the tensors of `TypedProgram.stored`. With `staged`, the I/O buffers are a single address
    instead: host memory that the device can access, which holds them at `io_offsets`.

    It refers to no tensor, so it keeps no memory alive, and stays valid when a tensor is replaced.
    """

    def __init__(self, backend: Backend, typed: TypedProgram, tables: Sequence[PageTableSpec], *, staged: bool) -> None:
        self._backend = backend
        self._sizes = [*typed.buffer_sizes, *(table.shape.nbytes for table in tables)]
        input_count, table_slots = len(typed.signature.inputs), range(len(typed.buffer_sizes), len(self._sizes))
        io_slots = [*range(input_count), *table_slots, *(layout.slot for layout in typed.outputs.values())]
        state_slots = [*range(input_count, input_count + len(typed.signature.residents))]
        state_slots += [layout.slot for _, layout, _ in typed.stored]
        external_slots = {*io_slots, *state_slots}

        by_step = {
            i: (table, slot) for table, slot in zip(tables, table_slots, strict=True) for i in table.step_indices
        }
        calls = [_attach_page_table(typed, call, by_step) for call in typed.calls]
        self.calls = fuse_calls(calls, external_slots, [i for i, (_, views) in typed.index_inputs.items() if views])

        offsets, self.workspace_bytes = plan_workspace(self.calls, external_slots)
        self.io_offsets = pack_buffers(self._sizes[slot] for slot in io_slots)
        self._locations = {slot: (_WORKSPACE, offset) for slot, offset in offsets.items()}
        addressed_slots = state_slots if staged else [*io_slots, *state_slots]
        self._locations |= {
            slot: (index, 0) for index, slot in enumerate(addressed_slots, _STAGING + 1 if staged else 1)
        }
        if staged:
            self._stage_io(io_slots, len(typed.outputs))
        self._bindings: dict[tuple[int, ...], tuple[Callable[[], object], bool | None]] = {}
        """By addresses: the function that runs the calls, and whether it launches a graph (None before the capture)."""

    @property
    def nbytes(self) -> int:
        """An estimate of the memory that it takes, with one more binding."""
        return _BYTES_PER_CALL * len(self.calls) * (2 + len(self._bindings))

    def run(self, addresses: tuple[int, ...], *, may_capture: bool = True) -> bool:
        """Run the calls, or on a GPU queue them. Return whether they were launched as a graph.

        The first run on given addresses is eager. With `may_capture`, the second captures a graph for all later ones.
        """
        launch, is_graph = self._bindings.get(addresses, (None, None))
        if launch is None:
            if len(self._bindings) == _MAX_BINDINGS:
                del self._bindings[next(iter(self._bindings))]
            launch = partial(_run_all, [self._bind_call(call, addresses) for call in self.calls])
            self._bindings[addresses] = launch, None
        elif is_graph is None and may_capture:
            graph = capture_graph(self._backend, launch)
            launch, is_graph = self._bindings[addresses] = graph or launch, graph is not None
        launch()
        return bool(is_graph)

    def _stage_io(self, io_slots: Sequence[int], output_count: int) -> None:
        """Locate the I/O buffers in the staging memory or, on a GPU, in a copy of it at the end of the workspace.

        Kernels make the two transfers. They start sooner than a DMA engine does, and become part of the graph.
        """
        index, base = _STAGING, 0
        if self._backend.name != "cpu":
            index, base, total_bytes = _WORKSPACE, self.workspace_bytes, self.io_offsets[-1]
            host, device = (Layout(DType.UINT8, (total_bytes,), (1,), 0, len(self._sizes) + i) for i in range(2))
            self._sizes += total_bytes, total_bytes
            self._locations |= {host.slot: (_STAGING, 0), device.slot: (_WORKSPACE, base)}
            self.workspace_bytes += total_bytes
            split = self.io_offsets[-1 - output_count]
            self.calls.insert(0, Call.for_copy(host.slice(0, 0, split), device.slice(0, 0, split)))
            self.calls.append(Call.for_copy(device.slice(0, split, None), host.slice(0, split, None)))
        self._locations |= {
            slot: (index, base + offset) for slot, offset in zip(io_slots, self.io_offsets, strict=False)
        }

    def _bind_call(self, call: Call, addresses: Sequence[int]) -> Callable[[], object]:
        inputs, outputs = (self._create_views(layouts, addresses) for layouts in (call.inputs, call.outputs))
        return self._backend.bind(call.operation, inputs, call.options, outputs, call.destinations)

    def _create_views(self, layouts: Layouts, addresses: Sequence[int]) -> dict[str, StridedView]:
        views = {}
        for name, layout in layouts.items():
            index, offset = self._locations[layout.slot]
            memory = wrap_address(
                addresses[index] + offset, self._sizes[layout.slot], layout.dtype, self._backend.device
            )
            views[name] = StridedView(memory, layout._replace(slot=0))
        return views


def _attach_page_table(typed: TypedProgram, call: Call, tables: Mapping[int, tuple[PageTableSpec, int]]) -> Call:
    if call.cache_format is None or call.step_index is None:
        return call
    (_, shape, scales), slot = tables[call.step_index]
    layer = typed.program.steps[call.step_index].layer or 0
    options = get_paged_options(call.cache_format, call.options, "q_offset" in call.inputs, layer, scales, shape.even)
    inputs, outputs = add_page_table(call.inputs, call.outputs, shape.get_layouts(slot))
    return call._replace(operation=PAGED_ATTENTION, inputs=inputs, options=options, outputs=outputs)


def _run_all(calls: Sequence[Callable[[], object]]) -> None:
    for call in calls:
        call()
