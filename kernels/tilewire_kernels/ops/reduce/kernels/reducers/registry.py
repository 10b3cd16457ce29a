"""Maps the REDUCER constant of a variant to the reducer's functions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import triton

from tilewire_kernels.ops.reduce.kernels.reducers import argmax, logsumexp, maximum, moments, product, sums


@dataclass(frozen=True)
class Reducer:
    init_state: Callable[..., Any]
    accumulate: Callable[..., Any]
    merge: Callable[..., Any]
    finalize: Callable[..., Any]


@triton.constexpr_function
def get_reducer(name: str) -> Reducer:
    # Triton's cache finds a kernel's dependencies only if each function is referenced explicitly.
    return {
        "sum": Reducer(sums.init_state, sums.accumulate, sums.merge, sums.finalize),
        "product": Reducer(product.init_state, product.accumulate, product.merge, product.finalize),
        "max": Reducer(maximum.init_state, maximum.accumulate, maximum.merge, maximum.finalize),
        "argmax": Reducer(argmax.init_state, argmax.accumulate, argmax.merge, argmax.finalize),
        "moments": Reducer(moments.init_state, moments.accumulate, moments.merge, moments.finalize),
        "logsumexp": Reducer(logsumexp.init_state, logsumexp.accumulate, logsumexp.merge, logsumexp.finalize),
    }[name]
