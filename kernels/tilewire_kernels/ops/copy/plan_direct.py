"""Plans copies whose source and destination share their innermost dimension, using the widest possible accesses."""

from collections.abc import Iterator, Sequence

from tilewire_kernels.ops.copy import variants
from tilewire_kernels.ops.copy.arguments import FAST_RANK, Dim
from tilewire_kernels.ops.copy.plan_tiled_nd import launch_tiled_nd
from tilewire_kernels.ops.copy.problem import (
    SECTOR_BYTES,
    CopyProblem,
    count_elements,
    fits_32_bits,
    sort_by_source_stride,
)
from tilewire_kernels.planning.arguments import FastDivmod
from tilewire_kernels.planning.planner import Planner, ceil_div
from tilewire_kernels.planning.target import Target
from tilewire_kernels.planning.variant import Variant
from tilewire_kernels.specs.dtypes import DType

_MAX_PADDING, _MAX_BYTE_PADDING = 1.25, 3.5
"""The maximum ratio of padded to actual row size in `copy_unaligned_rows`.

The alternative kernels copy one element at a time, which is slowest for 1-byte elements.
"""


def launch_direct(planner: Planner, copy: CopyProblem) -> None:
    launchers = _launch_vectors, _launch_unaligned_rows, _launch_scattered, launch_elements_int32, launch_tiled_nd
    if not any(launch(planner, copy) for launch in launchers):
        _launch_variant(planner, variants.get_element_variant(planner.target, copy.x.dtype.itemsize), copy, copy.dims)


def launch_elements_int32(planner: Planner, copy: CopyProblem) -> bool:
    """Handle a contiguous destination, with any source strides whose offsets fit in int32."""
    variant = variants.get_element_int32_variant(planner.target, copy.x.dtype.itemsize)
    is_supported = copy.out.is_dense and len(copy.dims) <= FAST_RANK and fits_32_bits(copy.dims)
    if not (is_supported and copy.is_supported_by(variant)):
        return False
    _launch_variant(planner, variant, copy, copy.dims)
    return True


def _launch_vectors(planner: Planner, copy: CopyProblem) -> bool:
    """Handle aligned contiguous rows. A bitwise copy already has the widest dtype, from `widen_elements`."""
    inner, *outer = copy.dims
    numbers = [inner.size, *(stride for dim in outer for stride in (dim.x, dim.out))]
    for variant in _list_vector_variants(planner.target, copy):
        vector_size, rank_fits = variant["VECTOR_SIZE"], len(outer) < len(variant["vectors"].x_strides)
        if (
            rank_fits
            and copy.is_supported_by(variant)
            and inner.x == inner.out == 1
            and copy.is_aligned(numbers, vector_size)
        ):
            _launch_variant(planner, variant, copy, [Dim(inner.size // vector_size, vector_size, vector_size), *outer])
            return True
    return False


def _list_vector_variants(target: Target, copy: CopyProblem) -> Iterator[Variant]:
    dtype = copy.x.dtype
    if copy.needs_conversion:
        if dtype in variants.COMMON_FLOAT_DTYPES:
            yield variants.get_float8_cast_variant(target, dtype)
        yield variants.get_common_cast_variant(target, dtype.itemsize)
        yield variants.get_rare_cast_variant(target, dtype)
    elif dtype == variants.WIDEST_DTYPE:
        yield variants.get_vector_variant(target)


def _launch_unaligned_rows(planner: Planner, copy: CopyProblem) -> bool:
    """Handle long contiguous rows at any alignment."""
    (inner, *outer), itemsize = copy.dims, copy.x.dtype.itemsize
    if copy.needs_conversion or len(outer) > FAST_RANK or (inner.x, inner.out) != (1, 1):
        return False
    variant, row_bytes = variants.get_unaligned_rows_variant(planner.target), inner.size * itemsize
    chunk_bytes = variant["THREADS_PER_CHUNK"] * variant["WORDS_PER_THREAD"] * 8
    chunks_per_row = ceil_div(row_bytes + SECTOR_BYTES - 1, chunk_bytes)
    if chunks_per_row * chunk_bytes > row_bytes * (_MAX_BYTE_PADDING if itemsize == 1 else _MAX_PADDING):
        return False
    x, out = (layout._replace(dtype=DType.UINT8, offset=layout.offset * itemsize) for layout in (copy.x, copy.out))
    planner.add_launch(
        variant,
        [ceil_div(count_elements(outer) * chunks_per_row, variant["CHUNKS_PER_PROGRAM"])],
        **CopyProblem(x, out, add=False).bind_aligned_operands(variant),
        rows=variant["rows"].bind_dims([Dim(dim.size, dim.x * itemsize, dim.out * itemsize) for dim in outer]),
        row_bytes=row_bytes,
        chunks_per_row=FastDivmod.from_divisor(chunks_per_row),
    )
    return True


def _launch_scattered(planner: Planner, copy: CopyProblem) -> bool:
    """Handle copies in which loading in destination order would use only part of each source sector at a time."""
    dims, run_bytes = [dim for dim in copy.dims if dim.x], copy.x.dtype.itemsize
    for dim, source_dim in zip(dims, sort_by_source_stride(dims), strict=True):
        if dim != source_dim:
            return run_bytes < SECTOR_BYTES and launch_tiled_nd(planner, copy)
        run_bytes *= dim.size
    return False


def _launch_variant(planner: Planner, variant: Variant, copy: CopyProblem, vectors: Sequence[Dim]) -> None:
    calculator = variant["vectors"].bind_dims(vectors, variant["VECTOR_SIZE"], variant["VECTOR_SIZE"])
    planner.add_launch(
        variant, [ceil_div(calculator.total, variant["BLOCK_SIZE"])], **copy.bind_operands(variant), vectors=calculator
    )
