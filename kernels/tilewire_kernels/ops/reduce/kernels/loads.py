"""Addresses and loads a tile: LOADS_PER_TILE vectors for each of a thread's OUTPUTS_PER_THREAD outputs.

A vector is one element, or 16 bytes of one row (REDUCED_VEC elements), or 16 bytes that hold one element each of
OUTPUT_VEC adjacent outputs.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire_kernels.device import tiles
from tilewire_kernels.device.casts import decode_values, get_storage_type
from tilewire_kernels.ops.reduce.arguments import ElementTransform, Lanes, ReducedDims, Segments
from tilewire_kernels.ops.reduce.kernels.reducers.common import Tile, sum_tile
from tilewire_kernels.ops.reduce.kernels.threads import compute_log2, compute_pow2


@triton.jit
def load_segment_bounds(segments: Segments, output: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the start and stop index of each output's segment, clamped so that invalid offsets stay in bounds."""
    segment = tiles.fast_divmod(tiles.fast_divmod(output, segments.repeat)[0], segments.total)[1]
    start, stop = _load_segment_offset(segments, segment), _load_segment_offset(segments, segment + 1)
    return start, tl.maximum(start, stop)


@triton.jit
def _load_segment_offset(segments: Segments, index: tl.tensor) -> tl.tensor:
    address_offset = index.to(tl.int64) * segments.stride
    if segments.itemsize == 4:
        offset = tl.load(segments.offsets.to(tl.pointer_type(tl.int32)) + address_offset).to(tl.int64)
    else:
        offset = tl.load(segments.offsets.to(tl.pointer_type(tl.int64)) + address_offset)
    return clamp(offset, 0, segments.limit)


@triton.jit
def clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high)


class LoadPosition(NamedTuple):
    """The position of each thread's next tile, in a row that starts `offset` after its outputs' first elements."""

    offset: tl.tensor
    vector_index: tl.tensor
    vector_stride: tl.tensor
    """The distance, in vectors, between consecutive vectors of the tile."""
    length: tl.tensor
    """The row length, or 0 past the last row."""
    first_index: tl.tensor
    """The flat index of the row's first element."""


@triton.jit
def compute_load_position(
    first_tile: tl.tensor,
    lane: tl.tensor,
    length: tl.tensor,
    reduced: ReducedDims,
    lanes: Lanes,
    LOADS_PER_TILE: tl.constexpr,
) -> LoadPosition:
    """Return the position of tile `first_tile + lane`. Adjacent lanes load adjacent vectors."""
    row, offset = tl.zeros_like(lane), tl.zeros(lane.shape, tl.int64)
    vector_index, vector_stride = first_tile * LOADS_PER_TILE + lane, compute_pow2(lanes.bits)
    if reduced.rank > 0:
        row, vector_index = tiles.fast_divmod(first_tile + lane, reduced.tiles_per_row)
        offset = tiles.compute_offsets(row, reduced.rank, reduced.sizes, reduced.strides, reduced.strides)[0]
        vector_stride, length = reduced.tiles_per_row.value, tl.where(row < reduced.row_count, length, 0)
    return LoadPosition(offset, vector_index, vector_stride, length, row * reduced.length)


@triton.jit
def load_tile(
    source: tl.tensor,
    base: tl.tensor,
    position: LoadPosition,
    step: tl.tensor,
    REDUCED_VEC: tl.constexpr,
    OUTPUT_VEC: tl.constexpr,
    LOADS_PER_TILE: tl.constexpr,
    MASKED: tl.constexpr,
) -> Tile:
    """Load a tile of raw bits for the outputs at `base`, which has shape [OUTPUTS_PER_THREAD, threads]."""
    VECTOR: tl.constexpr = REDUCED_VEC * OUTPUT_VEC
    start, depth_indices = base + position.offset, tl.arange(0, LOADS_PER_TILE)[:, None]
    if REDUCED_VEC > 1:
        # Loads start at the 16-byte boundary at or before the row's start, so unaligned rows are vectorized too.
        element_index = position.vector_index * REDUCED_VEC - (start.to(tl.int32) & (REDUCED_VEC - 1))
        first_offset, stride = (
            (start >> compute_log2(REDUCED_VEC)) + _zero_extend(position.vector_index),
            _zero_extend(position.vector_stride),
        )
    else:
        element_index = position.vector_index[None, :]
        first_offset, stride = (
            start + _zero_extend(position.vector_index) * step,
            _zero_extend(position.vector_stride) * step,
        )
    element_index = element_index[:, None, :] + depth_indices * (position.vector_stride * REDUCED_VEC)
    addresses = (source + first_offset * VECTOR)[:, None, :] + depth_indices * (stride * VECTOR)
    if MASKED:
        valid_count, valid = _compute_row_mask(element_index, position.length, REDUCED_VEC)
        stored, count = (
            _load_vectors(addresses, (valid_count > 0).broadcast_to(addresses.shape), VECTOR),
            sum_tile(valid_count),
        )
    else:
        stored = _load_vectors(addresses, None, VECTOR)
        valid, count = tl.full((), True, tl.int1), tl.full((), REDUCED_VEC * LOADS_PER_TILE, tl.int32)
    indices = _flatten_depth(element_index[:, :, None, :] + tl.arange(0, REDUCED_VEC)[:, None]) + position.first_index
    return Tile(_regroup_as_tile(stored, OUTPUT_VEC == 1), indices, valid, count)


@triton.jit
def _compute_row_mask(
    element_index: tl.tensor, length: tl.tensor, REDUCED_VEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the count and the mask of each vector's elements inside the row. Shifts are cheaper than comparisons."""
    if REDUCED_VEC > 1:
        low, high = clamp(-element_index, 0, REDUCED_VEC), clamp(length - element_index, 0, REDUCED_VEC)
        valid_count = tl.maximum(high - low, 0)
        bits = ((1 << valid_count) - 1) << low
    else:
        valid_count = (element_index < length).to(tl.int32)
        bits = valid_count
    return valid_count, _flatten_depth((bits[:, :, None, :] >> tl.arange(0, REDUCED_VEC)[:, None]) & 1) != 0


@triton.jit
def _flatten_depth(elements: tl.tensor) -> tl.tensor:
    """Reshape [outputs, vectors, elements, threads] to [outputs, depth, threads]."""
    return elements.reshape(elements.shape[0], elements.shape[1] * elements.shape[2], elements.shape[3])


@triton.jit
def _zero_extend(count: tl.tensor) -> tl.tensor:
    """Multiplying by an int64 whose high half is known to be 0 takes fewer instructions."""
    return count.to(tl.uint32).to(tl.int64)


@triton.jit
def _load_vectors(addresses: tl.tensor, load_mask: tl.tensor, VECTOR: tl.constexpr) -> tl.tensor:
    """Load VECTOR elements from each address, along a new last dimension."""
    # Triton distributes threads over the first non-contiguous dimension, so that must include the thread axis.
    flat = addresses.ravel()[:, None]
    mask = None if load_mask is None else load_mask.ravel()[:, None]
    ELEMENT: tl.constexpr = addresses.dtype.element_ty
    if VECTOR == 1:
        stored = tl.load(flat, mask)
    else:
        # Extracting a narrow element from a word takes one instruction, and two if Triton unpacks it.
        WORD: tl.constexpr = tl.int64 if ELEMENT.primitive_bitwidth == 64 else tl.int32
        WORDS: tl.constexpr = 128 // WORD.primitive_bitwidth
        aligned = tl.multiple_of(flat.to(tl.pointer_type(WORD)), (16, 16))
        words = tl.load(aligned + tl.arange(0, WORDS), mask)
        stored = (words[:, :, None] >> tl.arange(0, VECTOR // WORDS) * ELEMENT.primitive_bitwidth).to(ELEMENT)
    return stored.reshape(addresses.shape[0], addresses.shape[1], addresses.shape[2], VECTOR)


@triton.jit
def _regroup_as_tile(vectors: tl.tensor, IS_REDUCED_VECTOR: tl.constexpr) -> tl.tensor:
    """Regroup [outputs, LOADS_PER_TILE, threads, vector] as [outputs, depth, threads]. No data leaves its thread."""
    if IS_REDUCED_VECTOR:
        tile = vectors.permute(0, 1, 3, 2).reshape(
            vectors.shape[0], vectors.shape[1] * vectors.shape[3], vectors.shape[2]
        )
    else:
        tile = vectors.permute(0, 3, 1, 2).reshape(
            vectors.shape[0] * vectors.shape[3], vectors.shape[1], vectors.shape[2]
        )
    return tile


@triton.jit
def decode_tile(
    tile: Tile,
    dtype: tl.tensor,
    factor: tl.tensor,
    transform: ElementTransform,
    identity: tl.tensor,
    DTYPES: tl.constexpr,
) -> Tile:
    """Decode the raw bits, multiply by `factor` unless it is None, apply `transform`, and mask with `identity`."""
    values = _decode_any(tile.elements, dtype, DTYPES, identity.dtype)
    values = _apply_transform(transform, values if factor is None else values * factor)
    return Tile(tl.where(tile.valid, values, identity), tile.indices, tile.valid, tile.count)


@triton.jit
def _decode_any(
    stored: tl.tensor, dtype_index: tl.tensor, DTYPES: tl.constexpr, COMPUTE_DTYPE: tl.constexpr
) -> tl.tensor:
    """Decode `stored` as entry `dtype_index` of DTYPES, which all have the same itemsize."""
    FIRST: tl.constexpr = _split_first(DTYPES, 0)
    if FIRST == DTYPES or dtype_index == 0:
        values = decode_values(stored.to(get_storage_type(FIRST), bitcast=True), FIRST).to(COMPUTE_DTYPE)
    else:
        values = _decode_any(stored, dtype_index - 1, _split_first(DTYPES, 1), COMPUTE_DTYPE)
    return values


@triton.constexpr_function
def _split_first(words: str, part: int) -> str:
    return words.split(maxsplit=1)[part]


@triton.jit
def _apply_transform(transform: ElementTransform, values: tl.tensor) -> Any:
    # Each flag is 0 or 1. A plain `if` compiles to predicated instructions, which are issued even if the flag is 0.
    for _ in range(transform.absolute | transform.square | transform.nonzero):
        if transform.absolute:
            values = tl.abs(values)
        if transform.square:
            values = values * values
        if transform.nonzero:
            values = (values != 0).to(values.dtype)
    for _ in range(transform.negate):
        values = negate(values)
    return values


@triton.jit
def negate(values: tl.tensor) -> tl.tensor:
    """Reverse the sort order. `-values` would overflow on the minimum integer, and in Triton loses the sign of zero."""
    return ~values if values.dtype.is_int() else values * -1.0
