"""The tile type that reducers accumulate, and arithmetic that several reducers share."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewire_kernels.ops.reduce.kernels.threads import tree_reduce


class Tile(NamedTuple):
    """Values of shape [outputs, depth, threads], in ascending index order along the depth axis."""

    elements: tl.tensor
    indices: tl.tensor
    valid: tl.tensor
    """A mask, or a scalar if all values are valid. `loads.decode_tile` replaces invalid values with the identity."""
    count: tl.tensor
    """The number of valid values of each output."""


@triton.jit
def add_states(state: tl.tuple, other: tl.tuple) -> Any:
    return (state[0] + other[0],)


@triton.jit
def sum_tile(values: tl.tensor) -> tl.tensor:
    return tree_reduce((values,), add_states)[0]


@triton.jit
def _merge_max(state: tl.tuple, other: tl.tuple) -> Any:
    return (tl.maximum(state[0], other[0]),)


@triton.jit
def find_tile_max(values: tl.tensor) -> tl.tensor:
    """Return the maximum along the depth axis, ignoring NaN."""
    return tree_reduce((values,), _merge_max)[0]


@triton.jit
def divide_rn(value: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Correctly rounded, which Triton's float32 `/` and `sqrt` are not."""
    return tl.div_rn(value, divisor.to(tl.float32)) if value.dtype.is_fp32() else value / divisor.to(tl.float64)


@triton.jit
def sqrt_rn(value: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(value) if value.dtype.is_fp32() else tl.sqrt(value)
