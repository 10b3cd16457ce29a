"""Argument groups of the reduce kernels. The defaults are the parameter types that a variant declares."""

from typing import Any, NamedTuple

from tilewire_kernels.planning.arguments import FastDivmod
from tilewire_kernels.planning.variant import I32, I64, Pointer
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout

MAX_RANK = 4
"""The maximum rank of the kept and of the reduced dimensions. A contiguous tensor of rank 8 never exceeds it."""


class OffsetCalculator(NamedTuple):
    """The arguments of `tiles.compute_offsets`, which maps a flat index to an input offset and an output offset."""

    total: Any = I32
    rank: Any = I32
    sizes: Any = (FastDivmod(),) * (MAX_RANK - 1)
    strides: Any = (I64,) * MAX_RANK
    out_strides: Any = (I64,) * MAX_RANK

    @classmethod
    def from_layouts(cls, x: Layout, out: Layout) -> "OffsetCalculator":
        padding = MAX_RANK - x.rank
        sizes = tuple(FastDivmod.from_divisor(size) for size in (x.shape[::-1] + (1,) * padding)[:-1])
        return cls(x.numel, x.rank, sizes, *(side.strides[::-1] + (0,) * padding for side in (x, out)))


class OutputStrides(NamedTuple):
    """The input and output strides between a thread's outputs, if OUTPUTS_PER_THREAD > 1."""

    source: Any = I64
    out: Any = I64


class ReducedDims(NamedTuple):
    """The elements reduced into one output: `row_count` rows of `length` elements.

    A vector is the data of one load instruction, and a tile is the LOADS_PER_TILE vectors that a thread loads in
    one iteration.
    """

    length: Any = I32
    step: Any = I64
    """The element stride within a row."""
    tiles_per_row: Any = FastDivmod()
    row_count: Any = I32
    rank: Any = I32
    sizes: Any = (FastDivmod(),) * (MAX_RANK - 2)
    strides: Any = (I64,) * (MAX_RANK - 1)
    unmasked_start: Any = I32
    unmasked_stop: Any = I32
    """Tiles in [unmasked_start, unmasked_stop), indexed across all rows, lie entirely inside their rows."""
    first_index: Any = I64
    """The flat index of the first element. It is nonzero if the launch reduces a later chunk of a large tensor."""


class Segments(NamedTuple):
    """Offsets that assign each output a segment of the single reduced dimension."""

    offsets: Any = Pointer(None)
    itemsize: Any = I32
    """4 or 8, or 0 for a call without segments."""
    stride: Any = I64
    repeat: Any = FastDivmod()
    """The number of consecutive outputs that belong to one segment."""
    total: Any = FastDivmod()
    limit: Any = I64
    """The size of the segmented dimension."""


class Lanes(NamedTuple):
    """The threads that reduce one output: their thread indices differ only in bits [shift, shift + bits)."""

    shift: Any = I32
    bits: Any = I32


class ElementTransform(NamedTuple):
    """Flags for the functions applied to each element, in this order. Negation is undone on the result."""

    absolute: Any = 0
    square: Any = 0
    nonzero: Any = 0
    negate: Any = 0


class TopkInput(NamedTuple):
    """The input rows of topk as raw bits, and the parameters that convert those to order-preserving integer keys."""

    base: Any = Pointer(None)
    step: Any = I64
    length: Any = I64
    itemsize: Any = I32
    unsigned: Any = I32
    max_magnitude_bits: Any = I64
    """For a float, the bits of the largest magnitude that is not NaN; for an integer, 0."""


class IndexList(NamedTuple):
    """A contiguous [rows, length] tensor of indices. A `length` of 0 means every index of the row, in order."""

    base: Any = Pointer(DType.INT64)
    length: Any = I64
