"""A copy in canonical form: merged dimensions, sorted in destination order, and the transpose that it may contain."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import Any, NamedTuple

from tilewire_kernels.ops.copy.arguments import COPY_BITS, Dim, SourceArgs
from tilewire_kernels.planning.planner import Destination
from tilewire_kernels.planning.target import Target
from tilewire_kernels.planning.variant import Variant
from tilewire_kernels.specs.dtypes import INTEGER_BY_ITEMSIZE
from tilewire_kernels.specs.layout import ALIGNMENT, Layout, merge_dims

SECTOR_BYTES = 32
"""The smallest unit of a cache transfer. A partial write of a sector costs more than a full write."""
_MAX_MERGED_AXIS = 512
"""An axis of this many elements wastes little in partial tiles, so no further dimension is merged into it."""


@dataclass(frozen=True)
class CopyProblem:
    x: Layout
    out: Layout
    add: bool

    @classmethod
    def canonicalize(cls, x: Layout, out: Destination) -> "CopyProblem":
        """Reverse, sort and merge the dimensions of both operands together, since element order does not matter."""
        layouts = [x, out.layout]
        inner = min((abs(stride) for size, stride in out.layout.get_dims() if size > 1), default=0)
        for axis, (x_stride, out_stride) in enumerate(zip(x.strides, out.layout.strides, strict=True)):
            # Vector accesses need a positive stride along each operand's contiguous dimension.
            if (x_stride if abs(x_stride) == 1 and abs(out_stride) != inner else out_stride) < 0:
                layouts = [layout.slice(axis, None, None, -1) for layout in layouts]
        order = sorted(range(x.rank), key=lambda axis: -abs(out.layout.strides[axis]))
        layouts = merge_dims(*(layout.permute(order) for layout in layouts))
        source, destination = (layout if layout.rank else layout.with_dims([(1, 1)]) for layout in layouts)
        copy, dtype = cls(source, destination, out.add), INTEGER_BY_ITEMSIZE[x.dtype.itemsize]
        return (
            copy
            if copy.needs_conversion
            else cls(source._replace(dtype=dtype), destination._replace(dtype=dtype), False)
        )

    @property
    def needs_conversion(self) -> bool:
        """Whether the copy casts or adds. Otherwise it is bitwise, and only the element size matters."""
        return self.add or self.x.dtype != self.out.dtype

    @property
    def destination(self) -> Destination:
        return Destination(self.out, self.add)

    @property
    def dims(self) -> list[Dim]:
        """The dimensions, innermost first."""
        return [Dim(*dim) for dim in zip(self.x.shape, self.x.strides, self.out.strides, strict=True)][::-1]

    def is_small(self, target: Target) -> bool:
        """Whether launch overhead matters more than the memory access pattern."""
        return self.x.numel <= target.get_config("copy.small")["elements"]

    def is_aligned(self, numbers: Sequence[int], vector_size: int) -> bool:
        """Whether both operands start on a 16-byte boundary, and all `numbers` are multiples of `vector_size`."""
        starts = (layout.offset * layout.dtype.itemsize for layout in (self.x, self.out))
        return gcd(*starts) % ALIGNMENT == 0 and gcd(*numbers) % vector_size == 0

    def is_supported_by(self, variant: Variant) -> bool:
        """Whether `variant` supports the destination's dtype, alignment and add mode."""
        return not self.needs_conversion or variant["out"].accepts_destination(self.destination)

    def bind_operands(self, variant: Variant) -> dict[str, Any]:
        """Return the arguments `x` and `out` for a variant that supports this copy."""
        x, out = variant["x"], variant["out"]
        if x.choice is not None and not self.needs_conversion:
            return {"x": SourceArgs(self.x, COPY_BITS, None), "out": out._replace(base=self.out, add=False, choice=0)}
        source = SourceArgs(self.x._replace(dtype=x.base.dtype), x.dtypes.split().index(self.x.dtype), None)
        return {"x": source, "out": out.bind_destination(self.destination)}

    def bind_aligned_operands(self, variant: Variant) -> dict[str, Any]:
        """Return the arguments for a kernel that takes each operand as an aligned address plus an offset."""
        out = variant["out"].bind_destination(Destination(self.out._replace(offset=0)))
        return {"x": self.x._replace(offset=0), "out": out, "x_origin": self.x.offset, "out_origin": self.out.offset}

    def split_at(self, axis: int, index: int) -> tuple["CopyProblem", "CopyProblem"]:
        head, tail = (
            CopyProblem.canonicalize(self.x.slice(axis, *bounds), Destination(self.out.slice(axis, *bounds), self.add))
            for bounds in ((0, index), (index, None))
        )
        return head, tail

    def split_in_half(self, dim: Dim) -> tuple["CopyProblem", "CopyProblem"]:
        half = dim.size // 2
        return self.split_at(self.dims[::-1].index(dim), half - half % ALIGNMENT or half)

    def widen_elements(self) -> "CopyProblem":
        """Reinterpret a bitwise copy with the widest elements, up to 8 bytes, that contiguity and alignment allow."""
        inner, *outer = self.dims
        if self.needs_conversion or (inner.x, inner.out) != (1, 1):
            return self
        strides = (stride for dim in outer for stride in (dim.x, dim.out))
        factor = gcd(8 // self.x.dtype.itemsize, inner.size, self.x.offset, self.out.offset, *strides)
        dtype = INTEGER_BY_ITEMSIZE[factor * self.x.dtype.itemsize]

        def widen_layout(layout: Layout) -> Layout:
            dims = [*((size, stride // factor) for size, stride in layout.get_dims()[:-1]), (inner.size // factor, 1)]
            return layout.with_dims(dims)._replace(dtype=dtype, offset=layout.offset // factor)

        return CopyProblem.canonicalize(widen_layout(self.x), Destination(widen_layout(self.out)))


class Transposition(NamedTuple):
    """A batched matrix transpose. `rows` are jointly contiguous in the destination, and `cols` in the source."""

    batch: list[Dim]
    rows: list[Dim]
    cols: list[Dim]

    @classmethod
    def from_copy(cls, copy: CopyProblem) -> "Transposition | None":
        remaining = copy.dims
        rows: list[Dim] = []
        cols: list[Dim] = []
        for _ in range(2):
            _extend_axis(rows, remaining, lambda dim: dim.out)
            _extend_axis(cols, remaining, lambda dim: dim.x)
        if not rows or not cols or rows[0].x == 1:
            return None
        # A matrix that spans only a few sectors needs no tiling, because it stays in the cache.
        return (
            cls(remaining, rows, cols)
            if max(count_elements(rows), count_elements(cols)) * copy.x.dtype.itemsize >= SECTOR_BYTES
            else None
        )

    def drop_outer_dims(self) -> "Transposition":
        """Keep one dimension per axis, and move the others to `batch`."""
        return Transposition(self.batch + self.rows[1:] + self.cols[1:], self.rows[:1], self.cols[:1])

    def find_oversized_dim(self) -> Dim | None:
        """Return the dimension to halve if offsets within one matrix might overflow int32."""
        dims = self.rows + self.cols
        return None if fits_32_bits(dims) else max(dims, key=lambda dim: dim.size * max(abs(dim.x), abs(dim.out)))


def sort_by_source_stride(dims: Iterable[Dim]) -> list[Dim]:
    """Sort `dims` so that the source's innermost dimension comes first."""
    return sorted(dims, key=lambda dim: abs(dim.x))


def count_elements(dims: Sequence[Dim]) -> int:
    return prod(dim.size for dim in dims)


def fits_32_bits(dims: Sequence[Dim]) -> bool:
    """Whether all offsets within `dims` fit in int32, with a margin for a tile that starts before the first row."""
    return max(sum(dim.size * abs(dim.x) for dim in dims), sum(dim.size * abs(dim.out) for dim in dims)) < 1 << 30


def _extend_axis(axis: list[Dim], remaining: list[Dim], get_stride: Callable[[Dim], int]) -> None:
    """Move from `remaining` to `axis` the dimension, if any, that continues the contiguous run of `axis`."""
    length = count_elements(axis)
    if length < _MAX_MERGED_AXIS and (candidates := [dim for dim in remaining if get_stride(dim) == length]):
        remaining.remove(candidates[0])
        axis.append(candidates[0])
