"""Tensor layouts: dtype, shape, strides and offset within a buffer."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from tilewire_kernels.specs.dtypes import DType

MAX_RANK = 8
MAX_ELEMENTS = 1 << 56
"""Keeps every byte offset within 64 bits, including those of a partial tile that extends past the last element."""
ALIGNMENT = 16
"""Offsets are relative to an address that is a multiple of this many bytes, the widest load of a GPU thread."""

Shape = tuple[int, ...]


def compute_dense_strides(shape: Sequence[int]) -> Shape:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= max(size, 1)
    return tuple(reversed(strides))


class Layout(NamedTuple):
    """A tensor without its data. Strides and offset are in elements; strides may be zero or negative."""

    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0
    slot: int = 0
    """The index of the plan's buffer that holds the tensor."""

    @classmethod
    def dense(cls, dtype: DType, shape: Sequence[int]) -> "Layout":
        """Return the contiguous row-major layout of a new tensor."""
        return cls(dtype, tuple(shape), compute_dense_strides(shape))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether the elements are contiguous in row-major order."""
        pairs = zip(self.shape, self.strides, compute_dense_strides(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or stride == dense for size, stride, dense in pairs)

    @property
    def extent(self) -> range:
        """The range of element offsets, from the lowest to the highest."""
        if 0 in self.shape:
            return range(0)
        spans = [(size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum(span for span in spans if span < 0), sum(span for span in spans if span > 0)
        return range(self.offset + low, self.offset + high + 1)

    @property
    def rows_aligned(self) -> bool:
        """Whether the last dimension is contiguous and every row starts on a 16-byte boundary."""
        *outer, (_, inner_stride) = self.get_dims() or [(1, 1)]
        starts = [self.offset, *(stride for size, stride in outer if size > 1)]
        contiguous = inner_stride == 1 or self.shape[-1] == 1
        return contiguous and all(start * self.dtype.itemsize % ALIGNMENT == 0 for start in starts)

    def get_dims(self) -> list[tuple[int, int]]:
        """Return (size, stride) for each dimension."""
        return list(zip(self.shape, self.strides, strict=True))

    def with_dims(self, dims: Sequence[tuple[int, int]]) -> "Layout":
        return self._replace(shape=tuple(size for size, _ in dims), strides=tuple(stride for _, stride in dims))

    def permute(self, order: Sequence[int]) -> "Layout":
        dims = self.get_dims()
        return self.with_dims([dims[axis] for axis in order])

    def unsqueeze(self, axis: int) -> "Layout":
        dims = self.get_dims()
        dims.insert(axis % (self.rank + 1), (1, 0))
        return self.with_dims(dims)

    def slice(self, axis: int, start: int | None, stop: int | None, step: int | None = None) -> "Layout":
        """Apply a Python slice along `axis`."""
        dims = self.get_dims()
        size, stride = dims[axis]
        indices = range(size)[start:stop:step]
        dims[axis] = (len(indices), stride * indices.step if len(indices) > 1 else stride)
        return self.with_dims(dims)._replace(offset=self.offset + (indices.start * stride if indices else 0))

    def broadcasts_to(self, shape: Sequence[int]) -> bool:
        pairs = zip(reversed(self.shape), reversed(shape), strict=False)
        return self.rank <= len(shape) and all(size in (1, target_size) for size, target_size in pairs)

    def broadcast(self, shape: Sequence[int]) -> "Layout":
        dims = [(1, 0)] * (len(shape) - self.rank) + self.get_dims()
        pairs = zip(dims, shape, strict=True)
        return self.with_dims(
            [(target_size, stride if size == target_size else 0) for (size, stride), target_size in pairs]
        )

    def reshape(self, shape: Sequence[int]) -> "Layout | None":
        """Return a view with `shape` and the same row-major element order, or None if that requires a copy."""
        if 0 in shape:
            return self._replace(shape=tuple(shape), strides=compute_dense_strides(shape))
        merged_dims = merge_dims(self)[0].get_dims()
        remaining, stride = 1, 1
        dims = []
        for size in reversed(shape):
            if remaining == 1 and size > 1:
                remaining, stride = merged_dims.pop()
            if remaining % size:
                return None
            dims.append((size, stride))
            remaining, stride = remaining // size, stride * size
        return self.with_dims(dims[::-1])


def merge_dims(*layouts: Layout) -> list[Layout]:
    """Drop size-1 dimensions, and merge adjacent ones that are contiguous in all `layouts`, which share one shape."""
    merged: list[tuple[int, Shape]] = []
    for axis, size in enumerate(layouts[0].shape):
        if size == 1:
            continue
        strides = tuple(layout.strides[axis] for layout in layouts)
        if merged and merged[-1][1] == tuple(stride * size for stride in strides):
            size *= merged.pop()[0]
        merged.append((size, strides))
    return [layout.with_dims([(size, strides[i]) for size, strides in merged]) for i, layout in enumerate(layouts)]
