"""Draws a token by inverting the row's cumulative distribution at one uniform random number, without sorting.

A filter keeps the logits above a cutoff, and the first `tie_count` that equal it. Bisection finds the cutoff. In the
cumulative distribution, the tokens above the cutoff come first, in index order, and then the ties.
"""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from tilewire_kernels.device import epilogue
from tilewire_kernels.ops.norm.arguments import RowArgs
from tilewire_kernels.ops.norm.kernels.rows import get_tile, load_tile
from tilewire_kernels.planning.arguments import OutputArgs

_FLOAT32_MAX = tl.constexpr(3.4028234663852886e38)


@triton.jit
def sample_tokens(
    logits: RowArgs,  # [row_count, row_length]
    temperature: tl.tuple,  # Each parameter is a pointer, a stride, and whether it was given.
    top_k: tl.tuple,
    top_p: tl.tuple,
    seed: tl.tuple,
    out: OutputArgs,  # [row_count]
    out_stride: tl.tensor,
    row_length: tl.tensor,
    unused_bit_count: tl.tensor,
    BLOCK_N: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    if USE_PDL:
        gdc_wait()
    row = (logits, row_length)
    row_temperature = _load_parameter(temperature, tl.float32, (seed[2] != 0).to(tl.float32))
    row_max, token = _find_max(row, BLOCK_N)
    if (row_temperature > 0) & (row_max > -float("inf")):
        # The scale of 8 keeps the factor a normal float, and the difference of two scaled logits finite.
        softmax = (row_max, 8 / tl.minimum(tl.maximum(row_temperature, 2.0**-124), _FLOAT32_MAX).to(row_max.dtype))
        cutoff, tie_count = tl.full((), -float("inf"), row_max.dtype), tl.zeros((), tl.float64)
        row_top_k = _load_parameter(top_k, tl.int64, 0)
        if (row_top_k > 0) & (row_top_k < row_length):
            cutoff = _find_cutoff(row, softmax, row_top_k.to(tl.float64), unused_bit_count, False, BLOCK_N)
            tie_count = row_top_k.to(tl.float64) - _sum_above(row, softmax, cutoff, False, BLOCK_N)
        mass_above = _sum_above(row, softmax, cutoff, True, BLOCK_N)
        tie_weight = _compute_weights(cutoff, softmax)
        row_top_p = _load_parameter(top_p, tl.float32, 1.0)
        if row_top_p < 1:
            # The most probable token has weight 1, and is always kept.
            min_mass = tl.maximum(row_top_p.to(tl.float64) * (mass_above + tie_count * tie_weight), 1.0)
            cutoff = _find_cutoff(row, softmax, min_mass, unused_bit_count, True, BLOCK_N)
            mass_above = _sum_above(row, softmax, cutoff, True, BLOCK_N)
            tie_weight = _compute_weights(cutoff, softmax)
            tie_count = tl.ceil((min_mass - mass_above) / tie_weight)
        quantile = _generate_uniform(_load_parameter(seed, tl.int64, 0)) * (mass_above + tie_count * tie_weight)
        is_tie = (quantile >= mass_above) & (tie_weight > 0)
        if is_tie:
            quantile = tl.minimum((quantile - mass_above) / tie_weight, tie_count - 1)
        token = _find_quantile(row, softmax, cutoff, is_tie, quantile, BLOCK_N)
    epilogue.store_output(out, tl.program_id(0).to(tl.int64) * out_stride, token, True)


@triton.jit
def _load_parameter(parameter: tl.tuple, DTYPE: tl.constexpr, default: tl.tensor) -> tl.tensor:
    base, stride, is_given = parameter
    return tl.load(base.to(tl.pointer_type(DTYPE)) + tl.program_id(0).to(tl.int64) * stride, is_given != 0, default)


@triton.jit
def _load_logits(row: tl.tuple, start: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Return a tile in which NaN and out-of-bounds elements are -inf."""
    tile = get_tile(start, (tl.program_id(0) + 1, row[1]), 1, BLOCK_N)
    values = load_tile(row[0], tile)
    return tl.where(tile[2] & (values == values), values, -float("inf"))


@triton.jit
def _find_max(row: tl.tuple, BLOCK_N: tl.constexpr) -> Any:
    """Return the maximum and its first index."""
    maxima, tile_indices = _load_logits(row, 0, BLOCK_N), tl.zeros((1, BLOCK_N), tl.int32)
    for start in range(BLOCK_N, row[1], BLOCK_N):
        values = _load_logits(row, start, BLOCK_N)
        tile_indices = tl.where(values > maxima, tl.cast(start // BLOCK_N, tl.int32), tile_indices)
        maxima = tl.maximum(maxima, values)
    row_max = tl.max(maxima)
    indices = tile_indices.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    return row_max, tl.min(tl.where(maxima == row_max, indices, row[1]))


@triton.jit
def _compute_weights(values: tl.tensor, softmax: tl.tuple) -> tl.tensor:
    """Return exp((values - row_max) / temperature) as float64. `factor` is 8 / temperature."""
    row_max, factor = softmax
    return tl.where(values == row_max, 1.0, tl.exp((0.125 * values - 0.125 * row_max) * factor)).to(tl.float64)


@triton.jit
def _sum_above(
    row: tl.tuple, softmax: tl.tuple, cutoff: tl.tensor, IS_WEIGHTED: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Return the count, or the total weight, of the logits above `cutoff`."""
    totals = tl.zeros((1, BLOCK_N), tl.float64)
    for start in range(0, row[1], BLOCK_N):
        values = _load_logits(row, start, BLOCK_N)
        totals = tl.where(values > cutoff, totals + (_compute_weights(values, softmax) if IS_WEIGHTED else 1.0), totals)
    return tl.sum(totals)


@triton.jit
def _find_cutoff(
    row: tl.tuple,
    softmax: tl.tuple,
    target: tl.tensor,
    unused_bit_count: tl.tensor,
    IS_WEIGHTED: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Return the smallest float for which `_sum_above` is less than `target`, by bisection over the floats' ranks."""
    DTYPE: tl.constexpr = softmax[0].dtype
    high = tl.full((), 0x7F800000 if DTYPE.is_fp32() else 0x7FF << 52, tl.int64) >> unused_bit_count  # Infinity.
    low = -high
    while low < high:
        middle = (low & high) + ((low ^ high) >> 1)  # The floor of the mean, without overflow.
        total = _sum_above(row, softmax, _convert_rank(middle, unused_bit_count, DTYPE), IS_WEIGHTED, BLOCK_N)
        low, high = tl.where(total < target, low, middle + 1), tl.where(total < target, middle, high)
    return _convert_rank(low, unused_bit_count, DTYPE)


@triton.jit
def _convert_rank(rank: tl.tensor, unused_bit_count: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the float that is `rank` representable values above zero."""
    bits = tl.abs(rank) << unused_bit_count
    magnitude = bits.to(tl.int32 if DTYPE.is_fp32() else tl.int64).to(DTYPE, bitcast=True)
    return tl.where(rank < 0, -magnitude, magnitude)


@triton.jit
def _generate_uniform(seed: tl.tensor) -> tl.tensor:
    """Return the first output of SplitMix64 for `seed`, as a float64 in [0, 1)."""
    state = seed.to(tl.uint64, bitcast=True) + 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return ((state ^ (state >> 31)) >> 11).to(tl.float64) * 2.0**-53


@triton.jit
def _find_quantile(
    row: tl.tuple, softmax: tl.tuple, cutoff: tl.tensor, is_tie: tl.tensor, quantile: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Return the last token of nonzero weight whose predecessors weigh at most `quantile`. A tie weighs 1."""
    start = tl.zeros((), tl.int64)
    tile_start, tile_quantile = start, quantile
    while (start < row[1]) & (quantile >= 0):
        tile_mass = tl.sum(_load_candidate_weights(row, softmax, cutoff, is_tie, start, BLOCK_N))
        if tile_mass > 0:
            tile_start, tile_quantile = start, quantile
        quantile -= tile_mass
        start += BLOCK_N
    weights = _load_candidate_weights(row, softmax, cutoff, is_tie, tile_start, BLOCK_N)
    is_reached = (weights > 0) & (tl.cumsum(weights, 1) - weights <= tile_quantile)
    return tile_start + tl.max(tl.where(is_reached, tl.arange(0, BLOCK_N)[None, :], 0))


@triton.jit
def _load_candidate_weights(
    row: tl.tuple, softmax: tl.tuple, cutoff: tl.tensor, is_tie: tl.tensor, start: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tensor:
    values = _load_logits(row, start, BLOCK_N)
    weights = tl.where(values > cutoff, _compute_weights(values, softmax), 0.0)
    return tl.where(is_tie, (values == cutoff).to(tl.float64), weights)
