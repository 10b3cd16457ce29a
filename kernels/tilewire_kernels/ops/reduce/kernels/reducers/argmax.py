"""The state is (maximum, index of its first occurrence). NaN is greater than any number."""

from typing import Any

import triton
import triton.language as tl

from tilewire_kernels.ops.reduce.kernels.reducers.common import Tile
from tilewire_kernels.ops.reduce.kernels.threads import tree_reduce


@triton.jit
def init_state(identity: tl.tensor) -> Any:
    # If no element exceeds the identity, all equal it, and index 0 is the result. Indices are unsigned so that padding
    # before a row's start cannot win a tie.
    return identity, tl.zeros(identity.shape, tl.uint32)


@triton.jit
def accumulate(state: tl.tuple, tile: Tile) -> Any:
    values, indices = tl.broadcast(tile.elements, tile.indices.to(tl.uint32))
    return merge(state, tree_reduce((values, indices), _merge_in_order))


@triton.jit
def merge(state: tl.tuple, other: tl.tuple) -> Any:
    is_replaced = tl.where(other[1] < state[1], ~_is_greater(state[0], other[0]), _is_greater(other[0], state[0]))
    return tl.where(is_replaced, other[0], state[0]), tl.where(is_replaced, other[1], state[1])


@triton.jit
def finalize(state: tl.tuple, count: tl.tensor, divisor: tl.tensor) -> Any:
    return state


@triton.jit
def _merge_in_order(earlier: tl.tuple, later: tl.tuple) -> Any:
    is_replaced = _is_greater(later[0], earlier[0])
    return tl.where(is_replaced, later[0], earlier[0]), tl.where(is_replaced, later[1], earlier[1])


@triton.jit
def _is_greater(value: tl.tensor, other: tl.tensor) -> tl.tensor:
    return ~(value <= other) & (other == other)
