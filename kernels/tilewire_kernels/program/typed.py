"""A program with concrete shapes: a list of calls over numbered buffers. `Layout.slot` is the buffer's number."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.ops.attention.options import AttentionOptions
from tilewire_kernels.ops.attention.paged import checks as paged
from tilewire_kernels.ops.attention.paged.format import PageFormat
from tilewire_kernels.ops.attention.paged.page_table import round_to_bucket
from tilewire_kernels.program.ir import Program
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import Layouts, Operation, Options

_COPY = OPERATIONS["copy"]


class Signature(NamedTuple):
    """Everything that shape inference depends on, besides the program."""

    inputs: tuple[Layout, ...]
    residents: tuple[Layout, ...] = ()
    """In the order of `Program.resident_names`."""
    cache_formats: tuple[tuple[int, PageFormat | int], ...] = ()
    """The index and cache format of each step that uses KV caches.

    For caches that the call creates, the format is the index of the step whose k and v define it.
    """


class Call(NamedTuple):
    """One operation, validated."""

    operation: Operation[Any]
    inputs: Layouts
    options: Options
    outputs: Layouts
    destinations: Collection[str] = ()
    """The outputs that are written into existing tensors. Only these follow `mode` and may overlap an input."""
    step_index: int | None = None
    """None for a copy that the compiler inserted."""
    cache_format: PageFormat | None = None
    """Set for attention over KV caches."""

    @classmethod
    def for_copy(cls, source: Layout, destination: Layout) -> "Call":
        return cls(_COPY, {"x": source}, _COPY.options(), {"out": destination})

    @property
    def appends(self) -> bool:
        return self.cache_format is not None and "k" in self.inputs


@dataclass(slots=True)
class Cost:
    flops: int
    overhead: int
    """See `Operation.estimate_overhead`."""
    element_count: int
    """Elements read and written, counted after views."""
    nbytes: int
    """Bytes read and written. A broadcast element counts once."""

    def __add__(self, other: "Cost") -> "Cost":
        flops, overhead = self.flops + other.flops, self.overhead + other.overhead
        return Cost(flops, overhead, self.element_count + other.element_count, self.nbytes + other.nbytes)


class IndexInputs(NamedTuple):
    """A call that has index inputs, and those of them whose values are known before the program runs."""

    call: Call
    views: Mapping[str, Sequence[Layout]]
    """For each input, the result of `resolve_view`. Its first layout is over an input or a resident tensor."""


@dataclass(frozen=True, eq=False)
class TypedProgram:
    """The buffers are numbered from the inputs, followed by the resident tensors and then by all others."""

    program: Program
    signature: Signature
    calls: Sequence[Call]
    buffer_sizes: Sequence[int]
    """In bytes."""
    outputs: Layouts
    """The results by name. Each fills a buffer of its own."""
    stored: Sequence[tuple[str, Layout, float | None]]
    """The name, layout and `ttl_s` of each tensor that `store_as` creates, in order."""
    index_inputs: Mapping[int, IndexInputs]
    """By step index."""

    @cached_property
    def nbytes(self) -> int:
        """An estimate of the host memory that it and its program take: 1 KiB for a buffer, operand or view step."""
        operands = [operand for step in self.program.steps for operand in (*step.inputs.values(), *step.out.values())]
        return (len(self.buffer_sizes) + sum(1 + len(view) for _, view in operands)) << 10

    @cached_property
    def cache_calls(self) -> dict[int, Call]:
        """The calls that use KV caches, by step index."""
        return {call.step_index: call for call in self.calls if call.cache_format and call.step_index is not None}

    @cached_property
    def data_dependent_steps(self) -> list[int]:
        """The indices of the steps whose validation and cost depend on index values or on the lengths of caches."""
        return sorted({*self.index_inputs, *self.cache_calls})

    @cached_property
    def resident_writes(self) -> list[tuple[Call, Layout]]:
        """The views of previously resident tensors that calls write into."""
        slot_count = len(self.signature.inputs) + len(self.signature.residents)
        writes = [(call, call.outputs[name]) for call in self.calls for name in call.destinations]
        return [(call, layout) for call, layout in writes if layout.slot < slot_count]

    @cached_property
    def final_write(self) -> Call | None:
        """The last call, if it makes exactly one write. Nothing can fail after that write, so it needs no undo."""
        return next((call for call in self.calls[-1:] if len(call.destinations) + call.appends == 1), None)

    def estimate_cache_cost(self, step_index: int, lengths: Sequence[int]) -> Cost:
        """Return the cost of a step's attention over caches of these `lengths`."""
        call, window, flops_per_key, overheads = self._cache_cost_models[step_index]
        format = call.cache_format
        assert format
        if max(lengths) > window:
            lengths = [min(length, window) for length in lengths]
        kv_len = max(lengths) if "cu_seqlens_q" in call.inputs else sum(lengths) // len(lengths)
        if (bucket := round_to_bucket(kv_len)) not in overheads:
            overheads[bucket] = paged.estimate_overhead(format, call.inputs, call.options, bucket)
        element_count = sum(lengths) * format.kv_heads * (format.head_dim + format.v_head_dim)
        return Cost(kv_len * flops_per_key, overheads[bucket], element_count, element_count * format.dtype.itemsize)

    @cached_property
    def _cache_cost_models(self) -> dict[int, tuple[Call, int, int, dict[int, int]]]:
        """By step index: the call, the most keys that a query sees, the FLOPs for each, and overheads by key count."""
        models: dict[int, tuple[Call, int, int, dict[int, int]]] = {}
        for step_index, call in self.cache_calls.items():
            assert isinstance(call.options, AttentionOptions)
            flops_per_key = 2 * (call.inputs["q"].numel + call.outputs["out"].numel)
            models[step_index] = call, sum(call.options.window) + 1, flops_per_key, {}
        return models

    @cached_property
    def cost(self) -> Cost:
        """Excludes the work on cached keys, which depends on the caches' lengths."""
        layouts = [layout for call in self.calls for layout in (*call.inputs.values(), *call.outputs.values())]
        calls = [call for call in self.calls if not call.cache_format]
        return Cost(
            sum(call.operation.count_flops(call.inputs, call.options) for call in calls),
            sum(call.operation.estimate_overhead(call.inputs, call.options) for call in calls),
            sum(layout.numel for layout in layouts),
            sum(map(_count_accessed_bytes, layouts)),
        )


def _count_accessed_bytes(layout: Layout) -> int:
    return prod(size if stride else min(size, 1) for size, stride in layout.get_dims()) * layout.dtype.itemsize


def remove_dead_calls(calls: Sequence[Call], live_slots: Collection[int]) -> list[Call]:
    """Drop the calls that contribute to none of `live_slots`, write no resident tensor and use no cache."""
    live, kept = set(live_slots), []
    for call in reversed(calls):
        if call.destinations or call.cache_format or any(out.slot in live for out in call.outputs.values()):
            kept.append(call)
            live.update(layout.slot for layout in call.inputs.values())
    return kept[::-1]
