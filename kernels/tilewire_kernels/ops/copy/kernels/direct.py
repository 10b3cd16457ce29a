"""Copies through registers only, for operands that share their innermost dimension."""

import triton
import triton.language as tl

from tilewire_kernels.device import tiles
from tilewire_kernels.ops.copy.arguments import OffsetCalculator, SourceArgs
from tilewire_kernels.ops.copy.kernels import convert
from tilewire_kernels.ops.copy.kernels.offsets import compute_copy_offsets
from tilewire_kernels.planning.arguments import OutputArgs


@triton.jit
def copy_direct(
    x: SourceArgs, out: OutputArgs, vectors: OffsetCalculator, VECTOR_SIZE: tl.constexpr, BLOCK_SIZE: tl.constexpr
) -> None:
    """Copy BLOCK_SIZE vectors, each of VECTOR_SIZE contiguous elements aligned to VECTOR_SIZE."""
    vector_index, element_index = (
        tiles.get_tile_indices(tl.program_id(0), BLOCK_SIZE),
        tl.arange(0, VECTOR_SIZE)[:, None],
    )
    x_offset, out_offset = compute_copy_offsets(vectors, vector_index, VECTOR_SIZE, VECTOR_SIZE)
    mask = (vector_index < vectors.total)[None, :]
    values = tl.load(x.base + (x_offset[None, :] + element_index), mask)
    convert.store_converted(x, out, out_offset[None, :] + element_index, values, mask)
