"""Power-of-two scaling, which recovers float states of the `sum` and `moments` reducers from overflow and underflow.

An output whose state is out of range is reduced again, with its elements divided by a scale, which is exact. Retry 0
has the scale 1 / limit, for a sum of squares below that. Retry 1 has the scale `limit`, for a state above that or NaN.
"""

from typing import Any

import triton
import triton.language as tl

from tilewire_kernels.ops.reduce.kernels.reducers.common import find_tile_max, sum_tile


@triton.constexpr_function
def _get_limit(dtype: tl.dtype) -> float:
    """After scaling by this, 2^40 squares of the maximum float have a finite sum, or that of the minimum is normal."""
    return 2.0**88 if dtype.is_fp32() else 2.0**704


@triton.jit
def get_scale(retry: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.where(retry == 0, tl.full((), 1 / _get_limit(DTYPE), DTYPE), tl.full((), _get_limit(DTYPE), DTYPE))


@triton.jit
def compute_magnitude(state: tl.tuple) -> tl.tensor:
    # A nonzero deviation is at least an ulp of the mean, so it can only underflow if the mean is small too.
    return tl.abs(tl.fma(state[1] * 2.0**-48, state[1], state[2]) if len(state) == 3 else state[0])


@triton.jit
def choose_retry(low: tl.tensor, high: tl.tensor, is_squared: tl.tensor) -> tl.tensor:
    """Return the last retry that magnitudes between `low` and `high` need, or -1 if they are in range."""
    return tl.where(high < get_scale(1, high.dtype), (low < get_scale(0, low.dtype) * is_squared).to(tl.int32) - 1, 1)


@triton.jit
def plan_retries(state: tl.tuple, is_squared: tl.tensor) -> Any:
    """Return the block's range of retries, and each thread's mask, in which bit `2 * output + retry` selects a retry.

    The mask takes one register instead of one per output, and only the first reduction runs on in-range data.
    """
    magnitude = compute_magnitude(state)
    # Unlike a maximum, a sum propagates NaN.
    stop = tl.max(choose_retry(-find_tile_max(-magnitude[None]), sum_tile(magnitude[None]), is_squared)) + 1
    start, mask = stop, tl.zeros((magnitude.shape[1],), tl.int32)
    if stop > 0:
        retry = choose_retry(magnitude, magnitude, is_squared)
        start = tl.min((retry != 0).to(tl.int32))
        mask = tl.sum((retry + 1) << 2 * tl.arange(0, magnitude.shape[0])[:, None], 0)
    return start, stop, mask


@triton.jit
def scale_state(state: tl.tuple, factor: tl.tensor, is_squared: tl.tensor) -> Any:
    """Return the state that results if every element is multiplied by `factor`."""
    last = state[len(state) - 1] * factor * tl.where(is_squared != 0, factor, 1.0)
    return (state[0], state[1] * factor, last) if len(state) == 3 else (last,)


@triton.jit
def select_states(first: tl.tuple, retried: tl.tuple, factor: tl.tensor, is_squared: tl.tensor) -> Any:
    """Return partial states, scaled by `factor`: from `first` where that is in range, and otherwise from `retried`."""
    retry = choose_retry(compute_magnitude(first), compute_magnitude(first), is_squared)
    states: tl.tuple = ()
    for field in tl.static_range(len(first)):
        states += (tl.where(retry < 0, first[field], retried[field]),)
    return scale_state(states, tl.where(retry < 0, factor, factor * get_scale(retry, factor.dtype)), is_squared)


@triton.jit
def scale_results(results: tl.tuple, scale: tl.tensor, is_squared: tl.tensor, REDUCER: tl.constexpr) -> Any:
    """Multiply the results of a retry by its `scale`: twice for the variance and the sum of squares."""
    first = results[0] * scale if REDUCER == "moments" else scale_state(results[:1], scale, is_squared)[0]
    return first, results[1] * scale * (scale if REDUCER == "moments" else 1.0), results[2] * scale
