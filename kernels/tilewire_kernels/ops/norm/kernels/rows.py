"""Tile indexing and loads for the kernels that read whole rows."""

from typing import Any

import triton
import triton.language as tl

from tilewire_kernels.device import epilogue
from tilewire_kernels.device.casts import decode_values
from tilewire_kernels.ops.norm.arguments import RowArgs
from tilewire_kernels.planning.arguments import OutputArgs


@triton.jit
def get_tile(start: tl.tensor, shape: tl.tuple, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> Any:
    """Return the row indices, column indices and bounds mask of this program's tile at column `start`."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.arange(0, BLOCK_N)[None, :]
    column_count = tl.minimum(shape[1] - start, BLOCK_N).to(tl.int32)
    return row, start + column, (row < shape[0]) & (column < column_count)


@triton.jit
def load_tile(matrix: RowArgs, tile: tl.tuple) -> tl.tensor:
    """Return float32 or float64 values, which are zero out of bounds."""
    row, column, mask = tile
    if matrix.base.dtype.element_ty == tl.uint8:
        bits = tl.load(matrix.base.to(tl.pointer_type(tl.uint16)) + row * matrix.row_stride + column, mask, 0)
        float16_values = bits.to(tl.float16, bitcast=True).to(tl.float32)
        values = tl.where(matrix.is_bfloat16 != 0, decode_values(bits, "bfloat16"), float16_values)
    else:
        values = tl.load(matrix.base + row * matrix.row_stride + column, mask, 0.0)
    return values


@triton.jit
def store_tile(out: OutputArgs, row_stride: tl.tensor, tile: tl.tuple, values: tl.tensor) -> None:
    row, column, mask = tile
    epilogue.store_output(out, row * row_stride + column, values, mask)
