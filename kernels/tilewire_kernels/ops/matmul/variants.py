"""The variants of the matmul kernels."""

from collections.abc import Iterator
from functools import cache
from itertools import product
from typing import Any

from tilewire_kernels.ops.matmul.arguments import MatrixArgs
from tilewire_kernels.ops.matmul.segment_max import MAX_K
from tilewire_kernels.ops.matmul.spec import DTYPES
from tilewire_kernels.planning.arguments import FastDivmod, OutputArgs
from tilewire_kernels.planning.pdl import get_pdl_options
from tilewire_kernels.planning.target import Config, Target
from tilewire_kernels.planning.variant import I32, Int, Pointer, Variant, get_vector_length
from tilewire_kernels.specs.dtypes import HALF_DTYPES, DType, get_accumulator_dtype
from tilewire_kernels.specs.layout import ALIGNMENT

INT4_TUNING_ENTRIES = ("int4_fewest_rows", "int4_few_rows", "int4_more_rows", "int4_small_groups")
ALIGNED_TUNING_ENTRIES = ("large", "medium", "small")
_STRIDED_BIAS = MatrixArgs.declare_strided(Pointer(None))


def list_variants(target: Target) -> Iterator[Variant]:
    yield from (get_segment_max_variant(target, dtype) for dtype in HALF_DTYPES)
    yield from (variant for dtype in DTYPES for variant in get_dequantize_variants(target, dtype))
    yield from (get_strided_variant(target, dtype) for dtype in DTYPES)
    yield from (get_int4_fallback_variant(target, scales) for scales in (DType.FLOAT16, DType.FLOAT32))
    for dtype, column_major in product((*HALF_DTYPES, DType.FLOAT32), (False, True)):
        yield get_full_epilogue_variant(target, dtype, column_major)
    for dtype in HALF_DTYPES:
        yield from (
            get_aligned_variant(target, dtype, column_major, entry)
            for column_major in (False, True)
            for entry in ALIGNED_TUNING_ENTRIES
        )
        yield from (
            get_int4_variant(target, dtype, scales, entry)
            for scales in (dtype, DType.FLOAT32)
            for entry in INT4_TUNING_ENTRIES
        )
        yield get_reduce_splits_variant(target, dtype)


def declare_output(dtype: DType, *, can_add: bool = True) -> OutputArgs:
    return OutputArgs.declare_param(
        list(dict.fromkeys([dtype, get_accumulator_dtype(dtype)])), can_add=can_add, align=ALIGNMENT
    )


@cache
def get_aligned_variant(target: Target, dtype: DType, column_major: bool, entry: str) -> Variant:
    """Aligned inputs and output. The epilogue supports only a bias that is the same for every row."""
    return _make_dense_variant(
        target.get_config(f"matmul.{entry}"),
        dtype,
        **_declare_aligned_inputs(dtype, column_major),
        bias=_STRIDED_BIAS._replace(row_stride=0),
        output=declare_output(dtype, can_add=False),
        out=MatrixArgs.declare_aligned(dtype)._replace(base=None),
        n=Int(32, get_vector_length(dtype)),
        ROW_BIAS=True,
    )


@cache
def get_full_epilogue_variant(target: Target, dtype: DType, column_major: bool) -> Variant:
    """Aligned inputs, with any bias, output strides and add mode."""
    config = target.get_config("matmul.featured" if dtype in HALF_DTYPES else "matmul.float32")
    n = I32 if column_major else Int(32, get_vector_length(dtype))
    return _make_dense_variant(config, dtype, **_declare_aligned_inputs(dtype, column_major), n=n)


@cache
def get_strided_variant(target: Target, dtype: DType) -> Variant:
    """The fallback for every layout."""
    return _make_dense_variant(
        target.get_config("matmul.strided" if dtype in HALF_DTYPES else "matmul.strided_wide"), dtype
    )


@cache
def get_int4_fallback_variant(target: Target, scales: DType) -> Variant:
    """Recomputes the tiles of a float16 product whose int4 weights are outside the range of float16."""
    return _make_dense_variant(
        target.get_config("matmul.float32"),
        DType.FLOAT16,
        b=MatrixArgs.declare_strided(Pointer(DType.UINT8)),
        scales=MatrixArgs.declare_strided(Pointer(scales)),
        group_size=I32,
    )


def _declare_aligned_inputs(dtype: DType, column_major: bool) -> dict[str, Any]:
    b = MatrixArgs.declare_aligned(dtype, column_major=column_major)
    return {"a": MatrixArgs.declare_aligned(dtype), "b": b, "k": Int(32, get_vector_length(dtype))}


def _make_dense_variant(config: Config, dtype: DType, **overrides: Any) -> Variant:
    defaults = {
        "a": MatrixArgs.declare_strided(Pointer(dtype)),
        "b": MatrixArgs.declare_strided(Pointer(dtype)),
        **_declare_full_epilogue(dtype),
        **dict.fromkeys(("inner_batch_size", "m", "n", "k"), I32),
        "scales": None,
        "group_size": None,
        "DTYPE": dtype,
        "ROW_BIAS": False,
    }
    return Variant.from_arguments("matmul.kernels.dense:matmul_dense", **(defaults | overrides), **config)


def _declare_full_epilogue(dtype: DType) -> dict[str, Any]:
    return {
        "bias": _STRIDED_BIAS,
        "bias_kind": I32,
        "output": declare_output(dtype),
        "out": MatrixArgs.declare_strided(None),
    }


@cache
def get_int4_variant(target: Target, dtype: DType, scales: DType, entry: str) -> Variant:
    return Variant.from_arguments(
        "matmul.kernels.int4:matmul_int4",
        a=MatrixArgs.declare_aligned(dtype).without_batch(),
        b=MatrixArgs.declare_aligned(DType.UINT8).without_batch(),
        scales=MatrixArgs.declare_aligned(scales).without_batch(),
        partials=Pointer(DType.FLOAT32, ALIGNMENT),
        m=I32,
        n=Int(32, ALIGNMENT),
        step_count=I32,
        steps_per_split=I32,
        steps_per_group=FastDivmod(),
        DTYPE=dtype,
        USE_PTX=target.hardware.vendor == "cuda",
        **get_pdl_options(target),
        **{key: value for key, value in target.get_config(f"matmul.{entry}").items() if key != "programs_per_sm"},
    )


@cache
def get_reduce_splits_variant(target: Target, dtype: DType) -> Variant:
    return Variant.from_arguments(
        "matmul.kernels.int4:matmul_reduce_splits",
        partials=Pointer(DType.FLOAT32, ALIGNMENT),
        **_declare_full_epilogue(dtype),
        split_count=I32,
        m=I32,
        n=Int(32, ALIGNMENT),
        DTYPE=dtype,
        **get_pdl_options(target),
        **target.get_config("matmul.finish"),
    )


@cache
def get_dequantize_variants(target: Target, dtype: DType) -> list[Variant]:
    """Return the variants, fastest first. The last one accepts any layout."""
    accumulator = get_accumulator_dtype(dtype)
    aligned = MatrixArgs.declare_aligned(DType.UINT8), MatrixArgs.declare_aligned(accumulator), ALIGNMENT
    strided = MatrixArgs.declare_strided(Pointer(DType.UINT8)), MatrixArgs.declare_strided(Pointer(accumulator)), 1
    return [
        Variant.from_arguments(
            "matmul.kernels.dequantize:dequantize_int4",
            b=b.without_batch(),
            scales=scales.without_batch(),
            weights=Pointer(dtype, align),
            n=Int(32, align),
            packed_k=I32,
            group_size=FastDivmod(),
            **target.get_config("matmul.dequantise"),
        )
        for b, scales, align in ([aligned, strided] if dtype in HALF_DTYPES else [strided])
    ]


@cache
def get_segment_max_variant(target: Target, dtype: DType) -> Variant:
    matrix, vector_multiple = MatrixArgs.declare_aligned(dtype).without_batch(), Int(32, get_vector_length(dtype))
    return Variant.from_arguments(
        "matmul.kernels.segment_max:matmul_segment_max",
        a=matrix,
        b=matrix,
        segments=Pointer(DType.INT64),
        output=OutputArgs.declare_param([dtype, DType.FLOAT32]),
        segment_count=I32,
        m=I32,
        n=I32,
        padded_n=vector_multiple,
        k=vector_multiple,
        BLOCK_K=MAX_K,
        **target.get_config("matmul.maxima"),
    )
