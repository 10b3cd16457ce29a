"""Validation shared by views and operations."""

from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewire_kernels.errors import SpecError
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import MAX_ELEMENTS, MAX_RANK, Layout

_MAX_ENUMERATED_OFFSETS = 1 << 22
_MAX_OVERLAP_WORK = 1 << 16
_ORIGIN = np.zeros(1, np.uint8)


def check_shape(field: str, shape: Sequence[int]) -> None:
    if len(shape) > MAX_RANK:
        raise SpecError(field, f"got rank {len(shape)}; the rank can be 0 to {MAX_RANK}")
    if any(size < 0 for size in shape):
        raise SpecError(field, f"got shape {list(shape)}; sizes cannot be negative")
    if prod(size or 1 for size in shape) > MAX_ELEMENTS:
        raise SpecError(field, f"got shape {list(shape)}; its non-zero sizes can multiply to at most 2^56")


def check_dtype(field: str, tensor: Layout, allowed: Collection[DType]) -> None:
    if tensor.dtype not in allowed:
        raise SpecError(field, f"got {tensor.dtype}; use {', '.join(allowed)}")


def check_axes(field: str, axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """Check that `axes` are distinct and in range, and return them as non-negative indices."""
    if not all(-rank <= axis < rank for axis in axes):
        valid = f"dimensions {-rank} to {rank - 1}" if rank else "no dimensions"
        raise SpecError(field, f"got {list(axes)}; a tensor of rank {rank} has {valid}")
    normalized = tuple(axis % rank for axis in axes)
    if len(set(normalized)) < len(normalized):
        raise SpecError(field, f"got {list(axes)}; list each dimension once at most")
    return normalized


def check_permutation(field: str, order: Sequence[int], rank: int) -> tuple[int, ...]:
    if len(order) != rank:
        raise SpecError(field, f"got {list(order)}; list each of the {rank} dimensions once")
    return check_axes(field, order, rank)


def check_writable(field: str, layout: Layout) -> None:
    """Reject a destination in which two indices address the same element."""
    dims = sorted((abs(stride), size) for size, stride in layout.get_dims() if size > 1 and layout.numel)
    # A dimension whose stride exceeds the span of all smaller strides cannot cause an overlap.
    while dims and dims[-1][0] > sum(stride * (size - 1) for stride, size in dims[:-1]):
        dims.pop()
    element_count = prod(size for _, size in dims)
    if element_count <= _MAX_ENUMERATED_OFFSETS:
        offsets = np.zeros(1, np.int64)
        for stride, size in dims:
            offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
        if len(np.unique(offsets)) == element_count:
            return
    raise SpecError(
        field,
        f"shape {list(layout.shape)} with strides {list(layout.strides)} overlaps itself; "
        "use a view in which each stride exceeds the span of the dimensions with smaller strides",
    )


def check_disjoint(outputs: Mapping[str, tuple[int, Layout]]) -> None:
    """Reject outputs that share a byte. Each is a base address and a layout; NumPy never dereferences the address."""
    views = {}
    for name, (address, layout) in outputs.items():
        itemsize = layout.dtype.itemsize
        start = as_strided(_ORIGIN, [address + layout.offset * itemsize + 1], [1])[-1:]
        views[name] = as_strided(
            start, (*layout.shape, itemsize), (*(stride * itemsize for stride in layout.strides), 1)
        )
    for first, second in combinations(views, 2):
        if np.may_share_memory(views[first], views[second], _MAX_OVERLAP_WORK):
            raise SpecError("out", f"outputs {first} and {second} have overlapping memory; use disjoint views")
