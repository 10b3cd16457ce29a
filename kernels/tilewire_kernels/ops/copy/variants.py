"""The variants of the copy kernels.

Most handle every dtype of one element size, either bitwise or with a cast to COMMON_FLOAT_DTYPES.
"""

from collections.abc import Iterator
from functools import cache

from tilewire_kernels.ops.copy.arguments import (
    FAST_RANK,
    AxisTiling,
    OffsetCalculator,
    PixelArgs,
    SourceArgs,
    TileGrid,
    TileLayout,
    TransposeAxis,
)
from tilewire_kernels.planning.arguments import ALL_DTYPES, FastDivmod, OutputArgs
from tilewire_kernels.planning.target import Config, Target
from tilewire_kernels.planning.variant import I32, I64, Pointer, Variant, get_vector_length
from tilewire_kernels.specs.dtypes import FLOAT8_DTYPES, INTEGER_BY_ITEMSIZE, DType
from tilewire_kernels.specs.layout import ALIGNMENT, MAX_RANK

_MAX_VECTOR_RANK = 6
"""Enough to split images into patches."""
WIDEST_DTYPE = DType.INT64
_CAST_VECTOR_SIZE = 4
COMMON_FLOAT_DTYPES = (DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16)
VECTORIZED_ITEMSIZES = (1, 2, 4)
"""The element sizes for which a vectorized transpose is faster."""
IMAGE_DTYPES = (DType.UINT8, DType.FLOAT32)
"""Source dtypes with a variant that casts aligned packed pixels to float planes."""


def list_variants(target: Target) -> Iterator[Variant]:
    yield get_vector_variant(target)
    yield get_unaligned_rows_variant(target)
    yield from (get_rare_cast_variant(target, dtype) for dtype in DType)
    yield from (get_float8_cast_variant(target, dtype) for dtype in COMMON_FLOAT_DTYPES)
    for itemsize in INTEGER_BY_ITEMSIZE:
        yield get_common_cast_variant(target, itemsize)
        yield get_element_variant(target, itemsize)
        yield get_element_int32_variant(target, itemsize)
        yield get_tiled_nd_variant(target, itemsize)
        yield get_transpose_variant(target, itemsize)
    for itemsize in VECTORIZED_ITEMSIZES:
        yield get_unaligned_transpose_variant(target, INTEGER_BY_ITEMSIZE[itemsize])
        yield from (get_aligned_transpose_variant(target, itemsize, converts=converts) for converts in (False, True))
        yield from (
            get_channels_variant(target, INTEGER_BY_ITEMSIZE[itemsize], to_planes) for to_planes in (False, True)
        )
    yield from (get_channels_variant(target, dtype, True, converts=True) for dtype in IMAGE_DTYPES)


@cache
def get_vector_variant(target: Target) -> Variant:
    """Bitwise copy with aligned 16-byte accesses."""
    return _make_direct_variant(
        target,
        "vectors",
        *_declare_aligned_operands(WIDEST_DTYPE.itemsize, converts=False),
        OffsetCalculator.declare_param(_MAX_VECTOR_RANK),
    )


@cache
def get_common_cast_variant(target: Target, itemsize: int) -> Variant:
    return _make_direct_variant(target, f"common_casts_{itemsize}", *_declare_aligned_operands(itemsize, converts=True))


@cache
def get_rare_cast_variant(target: Target, dtype: DType) -> Variant:
    """Vectorized cast to any dtype. Supporting every dtype leaves registers for a small tile only."""
    out = OutputArgs.declare_param(ALL_DTYPES, can_add=True, align=ALIGNMENT)
    return _make_direct_variant(target, "rare_casts", SourceArgs.declare_dtype(dtype, ALIGNMENT), out)


@cache
def get_float8_cast_variant(target: Target, dtype: DType) -> Variant:
    """Vectorized cast to float8. Software rounding takes ten instructions, so indexing must be cheap."""
    out = OutputArgs.declare_param(FLOAT8_DTYPES, align=ALIGNMENT)._replace(native_e4m3=target.arch == "sm_90")
    return _make_direct_variant(target, "quantising", SourceArgs.declare_dtype(dtype, ALIGNMENT), out)


@cache
def get_element_int32_variant(target: Target, itemsize: int) -> Variant:
    """Elementwise copy to a contiguous destination. Its int32 offsets take a third of the work of int64 ones."""
    return _make_direct_variant(
        target,
        "near_elements",
        SourceArgs.declare_itemsize(itemsize),
        OutputArgs.declare_param(COMMON_FLOAT_DTYPES),
        OffsetCalculator.declare_param(FAST_RANK, I32)._replace(out_strides=None),
    )


@cache
def get_element_variant(target: Target, itemsize: int) -> Variant:
    """Elementwise copy, the fallback for every layout and dtype."""
    return _make_direct_variant(
        target,
        "elements",
        SourceArgs.declare_itemsize(itemsize),
        OutputArgs.declare_param(ALL_DTYPES, can_add=True),
        OffsetCalculator.declare_param(MAX_RANK),
    )


def _make_direct_variant(
    target: Target, entry: str, x: SourceArgs, out: OutputArgs, vectors: OffsetCalculator | None = None
) -> Variant:
    return Variant.from_arguments(
        "copy.kernels.direct:copy_direct",
        x=x,
        out=out,
        vectors=vectors or OffsetCalculator.declare_param(FAST_RANK),
        **target.get_config(f"copy.{entry}"),
    )


@cache
def get_unaligned_rows_variant(target: Target) -> Variant:
    """Bitwise copy of unaligned contiguous rows of any dtype."""
    return Variant.from_arguments(
        "copy.kernels.unaligned_rows:copy_unaligned_rows",
        x=Pointer(DType.UINT8, ALIGNMENT),
        out=OutputArgs.declare_param([DType.UINT8], align=ALIGNMENT),
        x_origin=I64,
        out_origin=I64,
        rows=OffsetCalculator.declare_param(FAST_RANK),
        row_bytes=I32,
        chunks_per_row=FastDivmod(),
        **target.get_config("copy.shifted"),
    )


@cache
def get_tiled_nd_variant(target: Target, itemsize: int) -> Variant:
    return Variant.from_arguments(
        "copy.kernels.tiled_nd:copy_tiled_nd",
        x=SourceArgs.declare_itemsize(itemsize),
        out=OutputArgs.declare_param(COMMON_FLOAT_DTYPES),
        tile_layout=TileLayout(),
        tile_grid=TileGrid(),
        **target.get_config(f"copy.boxes_{itemsize}"),
    )


@cache
def get_transpose_variant(target: Target, itemsize: int) -> Variant:
    """Transpose with one element per access, at any alignment."""
    return _make_transpose_variant(
        SourceArgs.declare_itemsize(itemsize),
        OutputArgs.declare_param(COMMON_FLOAT_DTYPES),
        1,
        target.get_config("copy.transpose_unaligned"),
    )


@cache
def get_aligned_transpose_variant(target: Target, itemsize: int, *, converts: bool) -> Variant:
    config = target.get_config(f"copy.transpose_aligned_{'cast' if converts else itemsize}")
    vector_size = _CAST_VECTOR_SIZE if converts else ALIGNMENT // itemsize
    return _make_transpose_variant(*_declare_aligned_operands(itemsize, converts=converts), vector_size, config)


def _make_transpose_variant(x: SourceArgs, out: OutputArgs, vector_size: int, config: Config) -> Variant:
    return Variant.from_arguments(
        "copy.kernels.transpose:copy_transpose",
        x=x,
        out=out,
        batch=OffsetCalculator.declare_param(MAX_RANK - 2),
        rows=TransposeAxis.declare_param(vector_size),
        cols=TransposeAxis.declare_param(vector_size),
        tiles_per_matrix=FastDivmod(),
        VECTOR_SIZE=vector_size,
        **config,
    )


@cache
def get_unaligned_transpose_variant(target: Target, dtype: DType) -> Variant:
    """Bitwise transpose of large matrices, where either operand is unaligned."""
    return Variant.from_arguments(
        "copy.kernels.unaligned_transpose:copy_unaligned_transpose",
        x=Pointer(dtype, ALIGNMENT),
        out=OutputArgs.declare_param([dtype], align=ALIGNMENT),
        x_origin=I64,
        out_origin=I64,
        batch=OffsetCalculator.declare_param(MAX_RANK - 2),
        rows=AxisTiling(),
        cols=AxisTiling(),
        PACK_FACTOR=4 // dtype.itemsize,
        **target.get_config(f"copy.skewed_{dtype.itemsize}"),
    )


@cache
def get_channels_variant(target: Target, dtype: DType, to_planes: bool, *, converts: bool = False) -> Variant:
    return Variant.from_arguments(
        "copy.kernels.channels:copy_channels",
        x=SourceArgs.declare_dtype(dtype, ALIGNMENT),
        out=OutputArgs.declare_param(COMMON_FLOAT_DTYPES if converts else [dtype], align=ALIGNMENT),
        batch=OffsetCalculator.declare_param(FAST_RANK),
        pixels=PixelArgs(),
        plane_stride=I32,
        programs_per_image=FastDivmod(),
        TO_PLANES=to_planes,
        X_VECTOR_SIZE=get_vector_length(dtype),
        **target.get_config(f"copy.to_{'planes' if to_planes else 'packed'}_{dtype.itemsize}"),
    )


def _declare_aligned_operands(itemsize: int, *, converts: bool) -> tuple[SourceArgs, OutputArgs]:
    """Vectorized tiles have no spare registers, so bitwise and converting copies are separate variants."""
    if converts:
        return SourceArgs.declare_itemsize(itemsize, ALIGNMENT), OutputArgs.declare_param(
            COMMON_FLOAT_DTYPES, can_add=True, align=ALIGNMENT
        )
    return SourceArgs.declare_dtype(INTEGER_BY_ITEMSIZE[itemsize], ALIGNMENT), OutputArgs.declare_param(
        [INTEGER_BY_ITEMSIZE[itemsize]], align=ALIGNMENT
    )
