"""Paged attention as an operation that a backend can run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from tilewire_kernels.ops.attention.arguments import PAGE_TOKENS
from tilewire_kernels.ops.attention.options import AttentionOptions
from tilewire_kernels.ops.attention.paged.format import KVScales, PageFormat, get_paged_options
from tilewire_kernels.ops.attention.paged.page_table import SequencePages, build_page_table
from tilewire_kernels.ops.attention.spec import OPERATION
from tilewire_kernels.runtime.arrays import StridedView
from tilewire_kernels.runtime.backend import Backend, StridedViews
from tilewire_kernels.specs.operation import Layouts


def _count_flops(inputs: Layouts, options: AttentionOptions) -> int:
    """Return an estimate from the table's width, since the lengths are data."""
    return 4 * inputs["q"].numel * inputs["table"].shape[1] * PAGE_TOKENS


PAGED_ATTENTION = replace(OPERATION, name="attention.paged", count_flops=_count_flops)


def add_page_table[T](
    inputs: Mapping[str, T], outputs: Mapping[str, T], table: Mapping[str, T]
) -> tuple[dict[str, T], dict[str, T]]:
    """`runs` is also an output. It stands for the pages that are written, so a call with no queries is not skipped."""
    return {**inputs, **table}, {**outputs, **({"runs": table["runs"]} if "runs" in table else {})}


def attend_pages(
    backend: Backend,
    format: PageFormat,
    sequences: Sequence[SequencePages],
    inputs: StridedViews,
    options: AttentionOptions,
    outputs: StridedViews,
    layer: int = 0,
) -> None:
    """Run one validated call outside a program."""
    shape, words = build_page_table(sequences, len(sequences))
    memory = torch.frombuffer(words, dtype=torch.int64).to(backend.device, non_blocking=True)
    table = {name: StridedView(memory, layout) for name, layout in shape.get_layouts().items()}
    scales = KVScales(options.k_scale, options.v_scale)
    paged_options = get_paged_options(format, options, "q_offset" in inputs, layer, scales, shape.even)
    inputs, outputs = add_page_table(inputs, outputs, table)
    backend.run(PAGED_ATTENTION, inputs, paged_options, outputs)
