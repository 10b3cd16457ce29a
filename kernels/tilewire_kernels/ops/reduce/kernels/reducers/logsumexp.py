"""The state is (row_max, sum of exp(x - row_max)). `row_max` is kept finite, which avoids inf - inf."""

from typing import Any

import triton
import triton.language as tl

from tilewire_kernels.ops.reduce.kernels.reducers.common import Tile, find_tile_max, sum_tile


@triton.jit
def init_state(identity: tl.tensor) -> Any:
    return -_fill_with_max_float(identity), tl.zeros_like(identity)


@triton.jit
def accumulate(state: tl.tuple, tile: Tile) -> Any:
    row_max = tl.minimum(tl.maximum(state[0], find_tile_max(tile.elements)), _fill_with_max_float(state[0]))
    return row_max, state[1] * _compute_exp(state[0] - row_max) + sum_tile(
        _compute_exp(tile.elements - row_max[:, None, :])
    )


@triton.jit
def merge(state: tl.tuple, other: tl.tuple) -> Any:
    row_max = tl.maximum(state[0], other[0])
    return row_max, state[1] * _compute_exp(state[0] - row_max) + other[1] * _compute_exp(other[0] - row_max)


@triton.jit
def finalize(state: tl.tuple, count: tl.tensor, divisor: tl.tensor) -> Any:
    return (state[0] + tl.log(state[1]),)


@triton.jit
def _fill_with_max_float(like: tl.tensor) -> tl.tensor:
    MAX_FLOAT: tl.constexpr = 3.4028234663852886e38 if like.dtype.is_fp32() else 1.7976931348623157e308
    return tl.full(like.shape, MAX_FLOAT, like.dtype)


@triton.jit
def _compute_exp(value: tl.tensor) -> tl.tensor:
    return tl.exp2(value * 1.4426950408889634)
