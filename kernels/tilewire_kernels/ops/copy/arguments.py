"""Argument groups of the copy kernels: the source tensor, offset calculation and tiling."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from tilewire_kernels.planning.arguments import FastDivmod
from tilewire_kernels.planning.planner import ceil_div
from tilewire_kernels.planning.variant import I32, I64, Int, Pointer
from tilewire_kernels.specs.dtypes import INTEGER_BY_ITEMSIZE, DType

FAST_RANK = 4
"""The maximum rank of most variants. Each additional dimension costs launch arguments and registers."""
COPY_BITS = -1
"""The value of `SourceArgs.choice` for a bitwise copy."""


class SourceArgs(NamedTuple):
    """The source tensor of a kernel: either one fixed dtype, or any dtype of one element size.

    In the second case `choice` selects at run time between a bitwise copy and decoding one of `dtypes`.
    """

    base: Any
    choice: Any
    dtypes: Any
    """Space-separated dtype names, as in `OutputArgs`."""

    @classmethod
    def declare_dtype(cls, dtype: DType, align: int = 1) -> "SourceArgs":
        return cls(Pointer(dtype, align), None, dtype.value)

    @classmethod
    def declare_itemsize(cls, itemsize: int, align: int = 1) -> "SourceArgs":
        return cls(
            Pointer(INTEGER_BY_ITEMSIZE[itemsize], align),
            I32,
            " ".join(dtype for dtype in DType if dtype.itemsize == itemsize),
        )


class Dim(NamedTuple):
    """One dimension of a copy, with its source stride `x` and destination stride `out`."""

    size: int
    x: int
    out: int


class OffsetCalculator(NamedTuple):
    """Maps a flat index to offsets. Dimensions are listed innermost first, as `tiles.compute_offsets` expects."""

    total: Any
    rank: Any
    sizes: Any
    x_strides: Any
    out_strides: Any
    """None in a variant whose destination is contiguous."""

    @classmethod
    def declare_param(cls, max_rank: int, stride: Int = I64) -> "OffsetCalculator":
        """Declare a parameter for up to `max_rank` dimensions. Unused dimensions are skipped at run time."""
        return cls(I32, I32, (FastDivmod(),) * (max_rank - 1), (stride,) * max_rank, (stride,) * max_rank)

    def bind_dims(self, dims: Sequence[Dim], x_vector_size: int = 1, out_vector_size: int = 1) -> "OffsetCalculator":
        """Return this parameter's values for `dims`, with source and destination strides measured in vectors."""
        padded = [*dims, *[Dim(1, 0, 0)] * (len(self.x_strides) - len(dims))]
        return OffsetCalculator(
            total=prod(dim.size for dim in dims),
            rank=len(dims),
            sizes=tuple(FastDivmod.from_divisor(dim.size) for dim in padded[:-1]),
            x_strides=tuple(dim.x // x_vector_size for dim in padded),
            out_strides=tuple(dim.out // out_vector_size for dim in padded),
        )


class TransposeAxis(NamedTuple):
    """One axis of a transposed matrix: one or two dimensions, with their strides in the non-contiguous operand.

    Every thread evaluates it many times, so it uses 32-bit arithmetic.
    """

    total: Any
    stride: Any
    inner_size: Any
    """The size of the inner dimension."""
    outer_gap: Any
    """The outer dimension's stride minus `inner_size * stride`."""

    @classmethod
    def declare_param(cls, vector_size: int) -> "TransposeAxis":
        return cls(Int(32, vector_size), I32, FastDivmod(), I32)

    @classmethod
    def from_dims(cls, dims: Sequence[tuple[int, int]], vector_size: int) -> "TransposeAxis":
        (size, stride), (outer_size, outer_stride) = [*dims, (1, dims[0][0] * dims[0][1])][:2]
        return cls(
            size * outer_size,
            stride // vector_size,
            FastDivmod.from_divisor(size),
            (outer_stride - size * stride) // vector_size,
        )


class AxisTiling(NamedTuple):
    """One axis of a transposed matrix, divided into tiles that may overlap."""

    total: Any = I32
    stride: Any = I32
    step: Any = I32
    """The distance between the starts of consecutive tiles, in elements."""
    tile_count: Any = FastDivmod()


class PixelArgs(NamedTuple):
    """The pixels of an image, whose lines need not be adjacent in memory."""

    total: Any = I32
    channels: Any = FastDivmod()
    pixels_per_tile: Any = FastDivmod()
    pixels_per_line: Any = FastDivmod()
    packed_line_gap: Any = I32
    """The distance from the end of one line to the start of the next in the packed operand, in elements."""
    planar_line_gap: Any = I32


class TileLayout(NamedTuple):
    """The elements of one N-dimensional tile, in source order (`load`) and in destination order (`store`)."""

    load: Any = OffsetCalculator.declare_param(FAST_RANK, I32)._replace(out_strides=None)
    store: Any = OffsetCalculator.declare_param(FAST_RANK, I32)
    """Its `x_strides` give indices into the loaded tile."""
    swizzle_shift: Any = I32
    """Selects which bits of a shared memory index are XORed into its bank number."""


class TileGrid(NamedTuple):
    """The grid of N-dimensional tiles that covers a copy. It lists only dimensions with more than one tile."""

    total: Any = I32
    rank: Any = I32
    counts: Any = (FastDivmod(),) * FAST_RANK
    extents: Any = (I32,) * FAST_RANK
    last_starts: Any = (I32,) * FAST_RANK
    """The start index of the last tile along each dimension."""
    x_strides: Any = (I32,) * FAST_RANK
    out_strides: Any = (I32,) * FAST_RANK

    @classmethod
    def from_extents(cls, extents: Mapping[Dim, int]) -> "TileGrid":
        tiled_dims = [(dim, extent) for dim, extent in extents.items() if extent < dim.size]
        padded = [*tiled_dims, *[(Dim(1, 0, 0), 1)] * (FAST_RANK - len(tiled_dims))]
        axes = [
            (FastDivmod.from_divisor(ceil_div(size, extent)), extent, size - extent, x, out)
            for (size, x, out), extent in padded
        ]
        return cls(prod(axis[0].value for axis in axes), len(tiled_dims), *zip(*axes, strict=True))
