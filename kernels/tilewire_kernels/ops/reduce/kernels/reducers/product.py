"""The state is (mantissa, exponent), and the product is mantissa * 2^exponent, so no partial product is out of range.

The mantissa is float64 for floats. For integers it is the whole product, and the exponent is 0.
"""

from typing import Any

import triton
import triton.language as tl

from tilewire_kernels.ops.reduce.kernels.reducers.common import Tile
from tilewire_kernels.ops.reduce.kernels.threads import tree_reduce


@triton.jit
def init_state(identity: tl.tensor) -> Any:
    return identity if identity.dtype.is_int() else identity.to(tl.float64), tl.zeros(identity.shape, tl.int64)


@triton.jit
def accumulate(state: tl.tuple, tile: Tile) -> Any:
    factors = tile.elements
    if factors.dtype.is_fp32():
        # The product of four float32 values is within float64's range, so only one in four needs `_split_exponent`.
        groups = factors.to(tl.float64).reshape(factors.shape[0] * factors.shape[1] // 4, 4, factors.shape[2])
        factors = tree_reduce((groups,), _multiply_states)[0].reshape(
            factors.shape[0], factors.shape[1] // 4, factors.shape[2]
        )
    return merge(state, tree_reduce(_split_exponent(factors), merge))


@triton.jit
def merge(state: tl.tuple, other: tl.tuple) -> Any:
    mantissa, exponent = _split_exponent(state[0] * other[0])
    return mantissa, state[1] + other[1] + exponent


@triton.jit
def finalize(state: tl.tuple, count: tl.tensor, divisor: tl.tensor) -> Any:
    product, exponent = state[0], tl.minimum(tl.maximum(state[1], -2044), 2046)
    if product.dtype.is_floating():
        product = product * _make_power_of_2(exponent >> 1) * _make_power_of_2((exponent + 1) >> 1)
    return (product,)


@triton.jit
def _multiply_states(state: tl.tuple, other: tl.tuple) -> Any:
    return (state[0] * other[0],)


@triton.jit
def _split_exponent(value: tl.tensor) -> Any:
    """Like `frexp`, but a finite nonzero mantissa is in [2^-51, 4). Zero, infinity and NaN need no special case."""
    exponent = tl.zeros(value.shape, tl.int32)
    if value.dtype.is_floating():
        exponent = tl.minimum((value.to(tl.int64, bitcast=True) >> 52).to(tl.int32) & 0x7FF, 2045) - 1023
        value *= _make_power_of_2(-exponent)
    return value, exponent


@triton.jit
def _make_power_of_2(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)
