"""The state is (count, mean, sum of squared deviations). The results are the mean, variance and standard deviation.

States merge by the parallel algorithm of Chan, Golub and LeVeque, which never subtracts large sums of squares.
"""

from typing import Any

import triton
import triton.language as tl

from tilewire_kernels.ops.reduce.kernels.reducers.common import Tile, divide_rn, find_tile_max, sqrt_rn, sum_tile
from tilewire_kernels.ops.reduce.kernels.threads import tree_reduce


@triton.jit
def init_state(identity: tl.tensor) -> Any:
    zero = tl.zeros_like(identity)
    return zero, zero, zero


@triton.jit
def accumulate(state: tl.tuple, tile: Tile) -> Any:
    # Deviations from a pivot in the tile are small, and exactly 0 for constant input and for padding.
    if len(tile.valid.shape) == 0:
        pivot = _zero_non_finite(tree_reduce((tile.elements,), _keep_first)[0])
        deviations = tile.elements - pivot[:, None, :]
    else:
        pivot = _zero_non_finite(find_tile_max(_get_first_vector(tile.elements)))
        deviations = tl.where(tile.valid, tile.elements - pivot[:, None, :], 0.0)
    count = tile.count.to(pivot.dtype)
    deviation_sum = sum_tile(deviations)
    offset = deviation_sum * _invert_count(count)
    return merge(state, (count, pivot + offset, sum_tile(deviations * deviations) - deviation_sum * offset))


@triton.jit
def merge(state: tl.tuple, other: tl.tuple) -> Any:
    count, delta = state[0] + other[0], other[1] - state[1]
    mean_update = delta * (other[0] * _invert_count(count))
    mean = state[1] + tl.where((state[0] > 0) & (tl.abs(delta) < float("inf")), mean_update, other[1])
    return count, mean, state[2] + other[2] + mean_update * (delta * state[0])


@triton.jit
def finalize(state: tl.tuple, count: tl.tensor, divisor: tl.tensor) -> Any:
    variance = divide_rn(state[2], divisor)
    return tl.where(count > 0, state[1], float("nan")), variance, sqrt_rn(variance)


@triton.jit
def _get_first_vector(values: tl.tensor) -> tl.tensor:
    """Return the first 8 values along the depth axis. If any value in the tile is valid, one of these is."""
    if values.shape[1] > 8:
        halves = values.reshape(values.shape[0], 2, values.shape[1] // 2, values.shape[2])
        values = _get_first_vector(halves.permute(0, 2, 3, 1).split()[0])
    return values


@triton.jit
def _keep_first(earlier: tl.tuple, later: tl.tuple) -> Any:
    return earlier


@triton.jit
def _zero_non_finite(value: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(value) < float("inf"), value, 0.0)


@triton.jit
def _invert_count(count: tl.tensor) -> tl.tensor:
    return 1.0 / tl.maximum(count, 1.0)
