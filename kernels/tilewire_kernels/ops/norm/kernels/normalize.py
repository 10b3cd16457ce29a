"""Normalizes rows. A row's first tile stays in registers; any further tiles are read again for each statistic.

Each row is scaled by a power of two, which is exact, so that no sum or square overflows or underflows.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from tilewire_kernels.ops.norm.arguments import RowArgs
from tilewire_kernels.ops.norm.kernels.rows import get_tile, load_tile, store_tile
from tilewire_kernels.planning.arguments import OutputArgs

_MIN_SCALED_DENOMINATOR = tl.constexpr(2.0**-100)
"""Only a row whose numerators are all zero has a smaller denominator."""


@triton.jit
def normalize_rows(
    x: RowArgs,  # [row_count, row_length], as are all other tensors
    residual: RowArgs,
    weight: RowArgs,
    bias: RowArgs,
    out: OutputArgs,
    out_stride: tl.tensor,
    sum: OutputArgs,
    sum_stride: tl.tensor,
    row_count: tl.tensor,
    row_length: tl.tensor,
    min_denominator_bits: tl.tensor,  # The bits of a float64, since a float parameter is float32.
    has_residual: tl.tensor,
    has_weight: tl.tensor,
    has_bias: tl.tensor,
    is_layer: tl.tensor,
    is_l2: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MULTI_TILE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    shape, addends = (row_count, row_length), (x, residual, has_residual)
    first_tile = get_tile(0, shape, BLOCK_M, BLOCK_N)
    if USE_PDL:
        gdc_wait()
    values = _load_sum(addends, first_tile, 1.0)
    if has_residual:
        store_tile(sum, sum_stride, first_tile, values)
    row_max = tl.max(tl.abs(values), 1, keep_dims=True)
    if MULTI_TILE:
        for start in range(BLOCK_N, row_length, BLOCK_N):
            tile = get_tile(start, shape, BLOCK_M, BLOCK_N)
            tile_values = _load_sum(addends, tile, 1.0)
            if has_residual:
                store_tile(sum, sum_stride, tile, tile_values)
            row_max = tl.maximum(row_max, tl.max(tl.abs(tile_values), 1, keep_dims=True))

    # If x + residual overflowed, the sum of their halves does not.
    prescale = tl.where((row_max == float("inf")) & (has_residual != 0), 0.5, 1.0).to(values.dtype)
    if has_residual:  # noqa: SIM102 - `and` would evaluate the reduction without a residual too.
        if tl.min(prescale) < 1:
            values = _load_sum(addends, first_tile, prescale)
    min_denominator = min_denominator_bits.to(tl.float64, bitcast=True).to(values.dtype) * prescale
    scale = _compute_scale(tl.maximum(row_max, min_denominator))
    values *= scale
    min_denominator *= scale

    # The mean is the unevaluated sum of two floats, so a large mean does not round the deviations.
    mean, mean_error = tl.zeros_like(scale), tl.zeros_like(scale)
    count = row_length.to(values.dtype)
    if is_layer:
        total = _sum_rows(values, addends, shape, (prescale, scale, mean, mean_error), False, MULTI_TILE)
        mean = total / count
        values = tl.where(first_tile[2], values - mean, 0.0)
        total = _sum_rows(values, addends, shape, (prescale, scale, mean, mean_error), False, MULTI_TILE)
        # A constant row needs an exact quotient, and float32's `/` is approximate.
        mean_error = tl.div_rn(total, count) if values.dtype.is_fp32() else total / count
        values = tl.where(first_tile[2], values - mean_error, 0.0)
    transform = (prescale, scale, mean, mean_error)
    square_sum = _sum_rows(values, addends, shape, transform, True, MULTI_TILE)
    denominator = tl.sqrt(tl.where(is_l2 != 0, square_sum, square_sum / count + min_denominator * min_denominator))
    lower_bound = tl.maximum(min_denominator, _MIN_SCALED_DENOMINATOR)
    inverse = 1 / tl.where(denominator < lower_bound, lower_bound, denominator)

    affine = (weight, has_weight, bias, has_bias)
    store_tile(out, out_stride, first_tile, _apply_affine(values * inverse, affine, first_tile))
    if MULTI_TILE:
        for start in range(BLOCK_N, row_length, BLOCK_N):
            tile = get_tile(start, shape, BLOCK_M, BLOCK_N)
            normalized = _load_deviations(addends, tile, transform) * inverse
            store_tile(out, out_stride, tile, _apply_affine(normalized, affine, tile))


@triton.jit
def _load_sum(addends: tl.tuple, tile: tl.tuple, prescale: tl.tensor) -> tl.tensor:
    x, residual, has_residual = addends
    values = load_tile(x, tile)
    if has_residual:
        values = values * prescale + load_tile(residual, tile) * prescale
    return values


@triton.jit
def _load_deviations(addends: tl.tuple, tile: tl.tuple, transform: tl.tuple) -> tl.tensor:
    prescale, scale, mean, mean_error = transform
    return tl.where(tile[2], _load_sum(addends, tile, prescale) * scale - mean - mean_error, 0.0)


@triton.jit
def _sum_rows(
    first_values: tl.tensor,
    addends: tl.tuple,
    shape: tl.tuple,
    transform: tl.tuple,
    SQUARE: tl.constexpr,
    MULTI_TILE: tl.constexpr,
) -> tl.tensor:
    """Sum each row's deviations or their squares. `first_values` has the deviations of the first tile."""
    total = tl.sum(first_values * first_values if SQUARE else first_values, 1, keep_dims=True)
    if MULTI_TILE:
        BLOCK_M: tl.constexpr = first_values.shape[0]
        BLOCK_N: tl.constexpr = first_values.shape[1]
        wide_total = total.to(tl.float64)  # The rounding error must not grow with the tile count.
        for start in range(BLOCK_N, shape[1], BLOCK_N):
            values = _load_deviations(addends, get_tile(start, shape, BLOCK_M, BLOCK_N), transform)
            wide_total += tl.sum(values * values if SQUARE else values, 1, keep_dims=True)
        total = wide_total.to(total.dtype)
    return total


@triton.jit
def _compute_scale(magnitude: tl.tensor) -> tl.tensor:
    """Return the normal power of two that brings `magnitude` closest to the range [1, 2)."""
    if magnitude.dtype.is_fp32():
        bits = (254 - tl.minimum((magnitude.to(tl.int32, bitcast=True) >> 23) & 255, 253)) << 23
    else:
        bits = (2046 - tl.minimum((magnitude.to(tl.int64, bitcast=True) >> 52) & 2047, 2045)) << 52
    return bits.to(magnitude.dtype, bitcast=True)


@triton.jit
def _apply_affine(values: tl.tensor, affine: tl.tuple, tile: tl.tuple) -> tl.tensor:
    weight, has_weight, bias, has_bias = affine
    if has_weight:
        values *= load_tile(weight, tile)
    if has_bias:
        values += load_tile(bias, tile)
    return values
