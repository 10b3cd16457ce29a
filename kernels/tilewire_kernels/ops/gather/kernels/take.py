"""Copies each vector of the output from the slice of `x` that its index selects."""

import triton
import triton.language as tl

from tilewire_kernels.device import epilogue, tiles
from tilewire_kernels.device.casts import get_storage_type
from tilewire_kernels.ops.elementwise.arguments import IndexSpace
from tilewire_kernels.planning.arguments import OutputArgs


@triton.jit
def gather_vectors(
    x: tl.tensor,
    x_strides: tl.tuple,  # In vectors, as are `dim_stride` and `out_strides`.
    dim_size: tl.tensor,
    dim_stride: tl.tensor,
    indices: tl.tensor,
    index_strides: tl.tuple,
    has_int64_indices: tl.tensor,
    out: OutputArgs,
    out_strides: tl.tuple,
    space: IndexSpace,
    VECTOR_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    vector_index = tiles.get_tile_indices(tl.program_id(0), BLOCK_SIZE)[None, :]
    element_index, mask = tl.arange(0, VECTOR_SIZE)[:, None], vector_index < space.total
    index_offset = tiles.compute_offsets(vector_index, space.rank, space.sizes, index_strides, index_strides)[0]
    if has_int64_indices:
        index = tl.load(indices.to(tl.pointer_type(tl.int64)) + index_offset, mask)
    else:
        index = tl.load(indices.to(tl.pointer_type(tl.int32)) + index_offset, mask).to(tl.int64)
    x_offset, out_offset = tiles.compute_offsets(vector_index, space.rank, space.sizes, x_strides, out_strides)
    # The host cannot validate indices that are on the GPU, so they are clamped.
    index = tl.minimum(tl.maximum(tl.where(index < 0, index + dim_size, index), 0), dim_size - 1)
    base = x.to(tl.pointer_type(get_storage_type(out.dtypes)))
    values = tl.load(base + ((x_offset + index * dim_stride) * VECTOR_SIZE + element_index), mask)
    epilogue.store_output(out, out_offset * VECTOR_SIZE + element_index, values, mask)
