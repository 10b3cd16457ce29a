"""Operands that may be numbers, and PyTorch's rules for promoting them and tensors to a common dtype."""

from collections.abc import Iterable
from functools import reduce
from numbers import Integral, Real
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator

from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import InputSpec

Operand = Layout | bool | int | float


class NumberOrTensor(InputSpec):
    """An input that may be a number. A number is passed as the option of the same name, so no tensor is created."""


def format_number(value: Any) -> str | None:
    """Return `value` as text, or None if it is not a number. In a cache key, 1, 1.0 and True would be equal."""
    if isinstance(value, bool | np.bool_):
        return str(value)
    if isinstance(value, Integral):
        return str(int(value))
    return str(float(value)) if isinstance(value, Real) else None


def parse_number(text: str) -> bool | int | float:
    if text in ("True", "False"):
        return text == "True"
    return int(text) if text.removeprefix("-").isdigit() else float(text)


def _validate_number(value: Any) -> str | None:
    try:
        number = parse_number(format_number(value) or str(value))
    except ValueError:
        raise ValueError(f"got {value!r:.80}; give a tensor or a number") from None
    if isinstance(number, int) and not -(1 << 63) <= number < 1 << 63:
        raise ValueError(f"got {number!s:.80}, which int64 cannot hold; write it as a float")
    return format_number(number)


NumberText = Annotated[str, BeforeValidator(_validate_number)]


def _get_category(dtype: DType) -> int:
    return 2 if dtype.is_float else int(dtype.is_integer)


def promote_dtypes(first: DType, second: DType) -> DType:
    """`torch.promote_types`, extended to float8 as the narrowest float."""
    narrow, wide = sorted((first, second), key=lambda dtype: (_get_category(dtype), dtype.itemsize))
    if narrow != wide and (_get_category(narrow), narrow.itemsize) == (_get_category(wide), wide.itemsize):
        return DType.FLOAT32 if wide.is_float else DType.INT16
    return wide


def promote_operands(operands: Iterable[Operand]) -> DType:
    """`torch.result_type`: a tensor of rank 0, and then a number, counts only if its category is higher."""
    by_priority: tuple[list[DType], ...] = [], [], []
    for operand in operands:
        if isinstance(operand, Layout):
            by_priority[operand.rank == 0].append(operand.dtype)
        else:
            by_priority[2].append({bool: DType.BOOL, int: DType.INT64, float: DType.FLOAT32}[type(operand)])
    return max((reduce(promote_dtypes, dtypes) for dtypes in by_priority if dtypes), key=_get_category)
