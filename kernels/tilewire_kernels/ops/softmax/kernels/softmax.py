"""Softmax of rows. A row's first tile stays in registers; any further tiles are read twice."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from tilewire_kernels.ops.norm.arguments import RowArgs
from tilewire_kernels.ops.norm.kernels.rows import get_tile, load_tile, store_tile
from tilewire_kernels.planning.arguments import OutputArgs


@triton.jit
def compute_softmax(
    x: RowArgs,  # [row_count, row_length]
    out: OutputArgs,  # [row_count, row_length]
    out_stride: tl.tensor,
    row_count: tl.tensor,
    row_length: tl.tensor,
    is_log: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MULTI_TILE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    shape = (row_count, row_length)
    first_tile = get_tile(0, shape, BLOCK_M, BLOCK_N)
    if USE_PDL:
        gdc_wait()
    first_values = _load_logits(x, first_tile)
    row_max = tl.max(first_values, 1, keep_dims=True)
    row_sum = tl.sum(tl.exp(_subtract_max(first_values, row_max)), 1, keep_dims=True)
    if MULTI_TILE:
        wide_sum = row_sum.to(tl.float64)  # The rounding error must not grow with the tile count.
        for start in range(BLOCK_N, row_length, BLOCK_N):
            values = _load_logits(x, get_tile(start, shape, BLOCK_M, BLOCK_N))
            previous_max, row_max = row_max, tl.maximum(row_max, tl.max(values, 1, keep_dims=True))
            wide_sum *= tl.exp(_subtract_max(previous_max, row_max).to(tl.float64))
            wide_sum += tl.sum(tl.exp(_subtract_max(values, row_max)), 1, keep_dims=True)
        row_sum = wide_sum.to(row_sum.dtype)
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # A row of only -inf.

    store_tile(out, out_stride, first_tile, _normalize_logits(first_values, row_max, row_sum, is_log))
    if MULTI_TILE:
        for start in range(BLOCK_N, row_length, BLOCK_N):
            tile = get_tile(start, shape, BLOCK_M, BLOCK_N)
            store_tile(out, out_stride, tile, _normalize_logits(load_tile(x, tile), row_max, row_sum, is_log))


@triton.jit
def _load_logits(x: RowArgs, tile: tl.tuple) -> tl.tensor:
    return tl.where(tile[2], load_tile(x, tile), -float("inf"))


@triton.jit
def _subtract_max(values: tl.tensor, row_max: tl.tensor) -> tl.tensor:
    """Return `values - row_max`, except that +inf gives 0 and -inf gives -inf, whatever the maximum."""
    safe_row_max = tl.where(row_max == -float("inf"), 0.0, row_max)
    return tl.where(values == safe_row_max, 0.0, values - safe_row_max)


@triton.jit
def _normalize_logits(values: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, is_log: tl.tensor) -> tl.tensor:
    shifted = _subtract_max(values, row_max)
    return shifted - tl.log(row_sum) if is_log else tl.exp(shifted) * (1 / row_sum)
