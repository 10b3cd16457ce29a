"""Builds the arguments of the reduction kernel."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilewire_kernels.ops.reduce.arguments import MAX_RANK, OffsetCalculator, OutputStrides, ReducedDims, Segments
from tilewire_kernels.ops.reduce.passes import ReducePass
from tilewire_kernels.ops.reduce.problem import Chunk, ReduceProblem, slice_chunk, split_into_chunks
from tilewire_kernels.ops.reduce.schedule import Schedule, count_row_tiles
from tilewire_kernels.planning.arguments import FastDivmod
from tilewire_kernels.planning.planner import Destination, Planner
from tilewire_kernels.planning.variant import Variant
from tilewire_kernels.specs.layout import Layout, merge_dims

OUTPUT_PARAMS = ("out0", "out1", "out2")


class PassArgs(NamedTuple):
    """The arguments that all launches of one pass share."""

    reduce_pass: ReducePass
    identity: float
    size: int
    """The number of elements reduced into each output."""
    check_range: bool


def add_reduce_launches(
    planner: Planner,
    pass_args: PassArgs,
    problem: ReduceProblem,
    schedule: Schedule,
    sources: Sequence[Layout],
    result_layouts: Mapping[int, Layout],
    partial_layouts: Sequence[Layout] = (),
    first_index: int = 0,
) -> None:
    """Add one launch per chunk of outputs. The layouts in `problem` apply to each of `sources`.

    A launch writes either results, by slot, or the fields of partial states, of shape [splits, *kept].
    """
    variant, reduce_pass = schedule.variant, pass_args.reduce_pass
    output_vec = variant["OUTPUT_VEC"]
    for chunk in split_into_chunks(problem.kept.shape, schedule.get_max_outputs(planner.target)):
        results = {slot: slice_chunk(layout, chunk) for slot, layout in result_layouts.items()}
        partials = [slice_chunk(layout, (range(layout.shape[0]), *chunk)) for layout in partial_layouts]
        out = next(iter(results.values())) if results else partials[0].permute(range(1, partials[0].rank))
        kept, out = (
            _convert_to_vector_units(layout, output_vec) for layout in merge_dims(slice_chunk(problem.kept, chunk), out)
        )
        kept, out, output_strides = _split_thread_outputs(kept, out, variant["OUTPUTS_PER_THREAD"])
        planner.add_launch(
            variant,
            (schedule.count_blocks(kept.numel), schedule.splits),
            source=tuple(
                _make_pointer(param, source, source.offset)
                for param, source in zip(variant["source"], sources, strict=True)
            ),
            origin=(kept.offset + problem.reduced.offset) // output_vec,
            dtype=variant["DTYPES"].split().index(kept.dtype) if variant["DTYPES"] else 0,
            kept=OffsetCalculator.from_layouts(kept, out),
            output_strides=output_strides,
            reduced=_build_reduced_dims(problem, variant, first_index),
            segments=variant["segments"] and _build_segments(problem, chunk, output_vec),
            lanes=schedule.lanes,
            transform=reduce_pass.transform,
            identity=pass_args.identity,
            count=pass_args.size,
            divisor=int(np.float64(max(pass_args.size - reduce_pass.correction, 0)).view(np.int64)),
            check_range=int(pass_args.check_range),
            output_mask=sum(1 << slot for slot in results),
            **_bind_outputs(variant, results, out),
            partials=tuple(partials or (_make_pointer(param, out) for param in variant["partials"])),
            split_stride=partials[0].strides[0] // output_vec if partials else 0,
        )


def _make_pointer(param: Any, buffer: Layout, offset: int = 0) -> Layout:
    """Return a pointer to `offset` in `buffer`, with the dtype that `param` declares."""
    return buffer._replace(dtype=param.dtype or buffer.dtype, offset=offset)


def _convert_to_vector_units(layout: Layout, vector_length: int) -> Layout:
    """Express the size of the innermost dimension, and all strides, in vectors of `vector_length` elements."""
    if vector_length == 1:
        return layout
    *outer, (size, _) = layout.get_dims()
    return layout.with_dims([*((size, stride // vector_length) for size, stride in outer), (size // vector_length, 1)])


def _split_thread_outputs(kept: Layout, out: Layout, part_count: int) -> tuple[Layout, Layout, OutputStrides]:
    """Split the longest dimension into `part_count` equal parts. Return the first, and the strides between parts.

    The parts overlap if the size is not divisible. Writing a few outputs twice is cheaper than masking every load.
    """
    if part_count == 1 or not kept.rank:
        return kept, out, OutputStrides(0, 0)
    axis = kept.shape.index(max(kept.shape))
    part_offset = kept.shape[axis] // part_count
    first, first_out = (
        layout.slice(axis, 0, kept.shape[axis] - (part_count - 1) * part_offset) for layout in (kept, out)
    )
    return first, first_out, OutputStrides(part_offset * kept.strides[axis], part_offset * out.strides[axis])


def _build_reduced_dims(problem: ReduceProblem, variant: Variant, first_index: int) -> ReducedDims:
    reduced_vec, output_vec = variant["REDUCED_VEC"], variant["OUTPUT_VEC"]
    *outer, (length, step) = [(size, stride // output_vec) for size, stride in problem.reduced.get_dims()]
    rows = problem.reduced.with_dims(outer)
    row_offsets, tile_length = OffsetCalculator.from_layouts(rows, rows), reduced_vec * variant["LOADS_PER_TILE"]
    aligned = reduced_vec == 1 or problem.are_rows_aligned
    is_always_masked = problem.segments or (outer and not (aligned and length % tile_length == 0))
    unmasked_range = range(0) if is_always_masked else range(0 if aligned else 1, rows.numel * length // tile_length)
    return ReducedDims(
        length=length,
        step=step,
        tiles_per_row=FastDivmod.from_divisor(max(count_row_tiles(problem, length, variant), 1)),
        row_count=rows.numel,
        rank=rows.rank,
        sizes=row_offsets.sizes[: MAX_RANK - 2],
        strides=row_offsets.strides[: MAX_RANK - 1],
        unmasked_start=unmasked_range.start,
        unmasked_stop=unmasked_range.stop,
        first_index=first_index,
    )


def _build_segments(problem: ReduceProblem, chunk: Chunk, output_vec: int) -> Segments:
    if not problem.segments:
        return Segments(
            problem.kept._replace(offset=0), 0, 0, FastDivmod.from_divisor(1), FastDivmod.from_divisor(1), 0
        )
    offsets, axis, limit = problem.segments
    return Segments(
        offsets=offsets.slice(0, chunk[axis].start, None),
        itemsize=offsets.dtype.itemsize,
        stride=offsets.strides[0],
        repeat=FastDivmod.from_divisor(prod(map(len, chunk[axis + 1 :])) // output_vec),
        total=FastDivmod.from_divisor(len(chunk[axis])),
        limit=limit,
    )


def _bind_outputs(variant: Variant, results: Mapping[int, Layout], dummy_layout: Layout) -> dict[str, Any]:
    output_params = {}
    for slot, name in enumerate(OUTPUT_PARAMS):
        if output_param := variant[name]:
            unused = output_param._replace(base=_make_pointer(output_param.base, dummy_layout), choice=0)
            output_params[name] = (
                output_param.bind_destination(Destination(results[slot])) if slot in results else unused
            )
    return output_params
