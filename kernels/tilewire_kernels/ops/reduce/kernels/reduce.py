"""The reduction kernel. The reducer determines what is computed, and the tiling how elements are loaded."""

from typing import Any

import triton
import triton.language as tl

from tilewire_kernels.device import epilogue, tiles
from tilewire_kernels.device.casts import get_storage_type
from tilewire_kernels.ops.reduce.arguments import (
    ElementTransform,
    Lanes,
    OffsetCalculator,
    OutputStrides,
    ReducedDims,
    Segments,
)
from tilewire_kernels.ops.reduce.kernels import loads, scaling, threads
from tilewire_kernels.ops.reduce.kernels.loads import LoadPosition
from tilewire_kernels.ops.reduce.kernels.reducers.registry import get_reducer
from tilewire_kernels.planning.arguments import OutputArgs


@triton.jit
def reduce(
    source: tl.tuple,
    origin: tl.tensor,
    dtype: tl.tensor,
    kept: OffsetCalculator,
    output_strides: OutputStrides,
    reduced: ReducedDims,
    segments: Segments,
    lanes: Lanes,
    transform: ElementTransform,
    identity: tl.tensor,
    count: tl.tensor,
    divisor: tl.tensor,
    check_range: tl.tensor,
    output_mask: tl.tensor,
    out0: OutputArgs,
    out1: OutputArgs,
    out2: OutputArgs,
    partials: tl.tuple,
    split_stride: tl.tensor,
    REDUCER: tl.constexpr,
    DTYPES: tl.constexpr,
    COMPUTE_DTYPE: tl.constexpr,
    REDUCED_VEC: tl.constexpr,
    OUTPUT_VEC: tl.constexpr,
    OUTPUTS_PER_THREAD: tl.constexpr,
    LOADS_PER_TILE: tl.constexpr,
    CAN_RETRY: tl.constexpr,
    THREADS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Reduce the elements in `source` or, if DTYPES is empty, the partial states that an earlier launch stored.

    Grid axis 1 splits the reduced dimensions. Bit i of `output_mask` requests result i of the reducer; if it is 0, each
    split stores its state in `partials`. The merge order depends only on sizes, so results are deterministic. If
    OUTPUT_VEC > 1, all offsets count vectors, which proves to the compiler that each access is aligned.

    With `check_range`, a block that has stored out-of-range outputs retries them, as `scaling` describes, and
    overwrites them. A retry stores partial states in the second half of `partials`, which the merge launch reads only
    in its own retries.
    """
    threads.wait_for_previous_launch(USE_PDL)
    lane, first_output = threads.assign_lanes(lanes, THREADS)
    identity = identity.to(get_storage_type(COMPUTE_DTYPE))
    is_squared = tl.full((), 1 if REDUCER == "moments" else transform.square, tl.int32)
    retry_start, retry_stop, retry_mask = 0, 1, tl.zeros_like(lane)
    # The body is compiled twice, so that retries add no instructions or registers to the first reduction.
    for IS_RETRY in tl.static_range(1 + CAN_RETRY):
        for retry in tl.range(retry_start, retry_stop, disable_licm=True):
            # `retry >> 1` is 0, but keeps the compiler from holding the first reduction's addresses in registers.
            # `disable_licm` likewise limits the registers of a retry, which count against occupancy.
            output = first_output + (retry >> 1)
            is_writer = (output < kept.total) & (lane == 0)
            output = tl.minimum(output, kept.total - 1)
            base, out_offset = tiles.compute_offsets(output, kept.rank, kept.sizes, kept.strides, kept.out_strides)
            length = tl.full((THREADS,), reduced.length, tl.int32)
            tile_count = reduced.tiles_per_row.value * reduced.row_count
            element_count = tl.full((THREADS,), count, tl.int64)
            if segments is not None and segments.itemsize > 0:
                start, stop = loads.load_segment_bounds(segments, output)
                element_count = stop - start
                if DTYPES != "":
                    start = loads.clamp(start - reduced.first_index, 0, reduced.length)
                    base += start * reduced.step
                    length = (loads.clamp(stop - reduced.first_index, 0, reduced.length) - start).to(tl.int32)
                    tile_count = tl.cdiv(tl.max(length) + REDUCED_VEC - 1, REDUCED_VEC * LOADS_PER_TILE)
            base = origin + base + tl.arange(0, OUTPUTS_PER_THREAD)[:, None] * output_strides.source

            factor = scaling.get_scale(1 - retry, identity.dtype) if IS_RETRY else None
            rows = source, base, lane, length, tile_count, identity, is_squared
            state = _reduce_rows(
                rows, dtype, reduced, lanes, transform, factor, REDUCER, DTYPES, REDUCED_VEC, OUTPUT_VEC, LOADS_PER_TILE
            )
            if REDUCER == "argmax":
                state = state[0], state[1] + reduced.first_index

            out_offset += tl.program_id(1) * split_stride
            out_offset = out_offset + tl.arange(0, OUTPUTS_PER_THREAD)[:, None] * output_strides.out
            out_offset = out_offset * OUTPUT_VEC + tl.arange(0, OUTPUT_VEC)[:, None]
            mask = is_writer[None, :].broadcast_to(out_offset.shape)
            if IS_RETRY:
                mask &= (retry_mask >> (2 * tl.arange(0, mask.shape[0])[:, None] + retry) & 1) != 0
            out_offset, mask = _reshape_for_store(out_offset, OUTPUT_VEC), _reshape_for_store(mask, OUTPUT_VEC)
            if output_mask:
                if transform.negate:
                    state = (loads.negate(state[0]),) + state[1:]  # noqa: RUF005 (Triton has no unpacking)
                results = get_reducer(REDUCER).finalize(state, element_count, divisor.to(tl.float64, bitcast=True))
                if IS_RETRY:
                    results = scaling.scale_results(
                        results, scaling.get_scale(retry, identity.dtype), is_squared, REDUCER
                    )
                for slot in tl.static_range(len(results)):
                    if output_mask & (1 << slot):
                        result = _reshape_for_store(results[slot], OUTPUT_VEC)
                        epilogue.store_output((out0, out1, out2)[slot], out_offset, result, mask)
            elif DTYPES != "":
                for field in tl.static_range(len(state)):
                    value = _reshape_for_store(state[field], OUTPUT_VEC)
                    tl.store(partials[IS_RETRY * len(state) + field] + out_offset, value, mask)
            if CAN_RETRY and not IS_RETRY:
                retry_stop = 0
                if check_range:
                    retry_start, retry_stop, retry_mask = scaling.plan_retries(state, is_squared)


@triton.jit
def _reduce_rows(
    rows: tl.tuple,
    dtype: tl.tensor,
    reduced: ReducedDims,
    lanes: Lanes,
    transform: ElementTransform,
    factor: tl.tensor,
    REDUCER: tl.constexpr,
    DTYPES: tl.constexpr,
    REDUCED_VEC: tl.constexpr,
    OUTPUT_VEC: tl.constexpr,
    LOADS_PER_TILE: tl.constexpr,
) -> Any:
    """Return each output's state for this split, merged across lanes. Elements are multiplied by `factor`, if any."""
    source, base, lane, length, tile_count, identity, is_squared = rows
    empty_state = get_reducer(REDUCER).init_state(
        tl.full((base.shape[0] * OUTPUT_VEC, base.shape[1]), identity, identity.dtype)
    )
    # Partial states hold 64-bit indices.
    state = (empty_state[0], empty_state[1].to(tl.int64)) if DTYPES == "" and REDUCER == "argmax" else empty_state
    for first_tile in tl.range(
        tl.program_id(1) << lanes.bits, tile_count, tl.num_programs(1) << lanes.bits, disable_licm=factor is not None
    ):
        position = loads.compute_load_position(first_tile, lane, length, reduced, lanes, LOADS_PER_TILE)
        if DTYPES == "":
            states = _load_states(source, base, position, reduced.step, empty_state, factor, is_squared, LOADS_PER_TILE)
            state = get_reducer(REDUCER).merge(state, threads.tree_reduce(states, get_reducer(REDUCER).merge))
        elif (
            factor is None
            and first_tile >= reduced.unmasked_start
            and first_tile + threads.compute_pow2(lanes.bits) <= reduced.unmasked_stop
        ):
            # Most tiles lie entirely inside their rows, and masking would double their instruction count.
            full_tile = loads.load_tile(
                source[0], base, position, reduced.step, REDUCED_VEC, OUTPUT_VEC, LOADS_PER_TILE, MASKED=False
            )
            state = get_reducer(REDUCER).accumulate(
                state, loads.decode_tile(full_tile, dtype, factor, transform, identity, DTYPES)
            )
        else:
            masked_tile = loads.load_tile(
                source[0], base, position, reduced.step, REDUCED_VEC, OUTPUT_VEC, LOADS_PER_TILE, MASKED=True
            )
            state = get_reducer(REDUCER).accumulate(
                state, loads.decode_tile(masked_tile, dtype, factor, transform, identity, DTYPES)
            )
    return threads.merge_lanes(state, get_reducer(REDUCER).merge, lanes)


@triton.jit
def _load_states(
    source: tl.tuple,
    base: tl.tensor,
    position: LoadPosition,
    step: tl.tensor,
    empty_state: tl.tuple,
    factor: tl.tensor,
    is_squared: tl.tensor,
    LOADS_PER_TILE: tl.constexpr,
) -> Any:
    """Load a tile of partial states. A retry replaces those that are out of range, and multiplies by `factor`."""
    FIELDS: tl.constexpr = len(empty_state)
    states: tl.tuple = ()
    for field in tl.static_range(FIELDS if factor is None else 2 * FIELDS):
        tile = loads.load_tile(source[field], base, position, step, 1, 1, LOADS_PER_TILE, MASKED=True)
        states += (tl.where(tile.valid, tile.elements, empty_state[field % FIELDS][:, None, :]),)
    if factor is not None:
        states = scaling.select_states(states[:FIELDS], states[FIELDS:], factor, is_squared)
    return states


@triton.jit
def _reshape_for_store(field: tl.tensor, OUTPUT_VEC: tl.constexpr) -> tl.tensor:
    return field if OUTPUT_VEC > 1 else field.ravel()
