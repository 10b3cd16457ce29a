"""Tilewire's operations, in process, on torch tensors.

The functions are imported lazily, so that `tilewire_kernels.specs` can be imported without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tilewire_kernels.errors import DeviceError, SpecError

if TYPE_CHECKING:
    from tilewire_kernels.functional import (
        attention,
        concat,
        copy,
        elementwise,
        gather,
        matmul,
        merge,
        norm,
        reduce,
        rope,
        sample,
        softmax,
    )

__all__ = [
    "DeviceError",
    "SpecError",
    "attention",
    "concat",
    "copy",
    "elementwise",
    "gather",
    "matmul",
    "merge",
    "norm",
    "reduce",
    "rope",
    "sample",
    "softmax",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = function = getattr(import_module("tilewire_kernels.functional"), name)
    return function
