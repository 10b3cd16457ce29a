"""The state is (sum,). The results are the sum, the mean and the square root of the sum."""

from typing import Any

import triton
import triton.language as tl

from tilewire_kernels.ops.reduce.kernels.reducers.common import Tile, add_states, divide_rn, sqrt_rn, sum_tile

merge = add_states


@triton.jit
def init_state(identity: tl.tensor) -> Any:
    return (identity.to(tl.int64) if identity.dtype.is_int() else identity,)


@triton.jit
def accumulate(state: tl.tuple, tile: Tile) -> Any:
    return (state[0] + sum_tile(tile.elements),)


@triton.jit
def finalize(state: tl.tuple, count: tl.tensor, divisor: tl.tensor) -> Any:
    if state[0].dtype.is_int():
        return state[0], divide_rn(state[0].to(tl.float64), count)
    else:  # noqa: RET505 (Triton would compile what follows a return)
        return state[0], divide_rn(state[0], count), sqrt_rn(state[0])
