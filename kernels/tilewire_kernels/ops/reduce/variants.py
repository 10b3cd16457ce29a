"""The variants of the reduce and topk kernels.

A reduce variant has a reducer, a group of dtypes of one itemsize, an accumulator and a tiling.
Everything else is a run-time argument. Common dtypes have every tiling; the others have `deep`, which reads any layout.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

from tilewire_kernels.ops.reduce.arguments import (
    ElementTransform,
    IndexList,
    Lanes,
    OffsetCalculator,
    OutputStrides,
    ReducedDims,
    Segments,
    TopkInput,
)
from tilewire_kernels.planning.arguments import OutputArgs
from tilewire_kernels.planning.pdl import get_pdl_options
from tilewire_kernels.planning.target import Target
from tilewire_kernels.planning.variant import F32, I32, I64, Pointer, Variant, get_vector_length
from tilewire_kernels.specs.dtypes import FLOAT8_DTYPES, INTEGER_BY_ITEMSIZE, DType
from tilewire_kernels.specs.layout import ALIGNMENT

FLOAT32, FLOAT64, INT64 = DType.FLOAT32, DType.FLOAT64, DType.INT64
_BYTE_DTYPES = (DType.UINT8, DType.INT8, DType.BOOL)
_HALF_DTYPES = (DType.BFLOAT16, DType.FLOAT16)

_EXACT_REDUCERS = ("sum", "max", "argmax")
_COMMON_REDUCERS = (*_EXACT_REDUCERS, "moments", "logsumexp")
_VECTOR_TILINGS = ("along", "across")
_ALL_TILINGS = (*_VECTOR_TILINGS, "narrow", "short", "shallow")
TOPK_CANDIDATE_COUNTS = (128, 512, 2048, 8192)
"""The maximum candidate count per row in each variant of `select_topk`."""
FEW_WAYS, MANY_WAYS = 8, 64
_TRANSFORM_PARAMS = {
    "sum": ElementTransform(absolute=I32, square=I32),
    "max": ElementTransform(absolute=I32, nonzero=I32, negate=I32),
    "argmax": ElementTransform(negate=I32),
}


class VariantGroup(NamedTuple):
    dtypes: tuple[DType, ...]
    """Empty for the partial states of an earlier launch."""
    accumulator: DType
    reducers: tuple[str, ...]
    tilings: Mapping[str, tuple[str, ...]] = {}
    """For each tiling other than `deep`, the reducers that have it."""


_FLOAT_REDUCERS, _INTEGER_REDUCERS = (*_COMMON_REDUCERS, "product"), (*_EXACT_REDUCERS, "product")
_INTEGER_TILINGS = dict.fromkeys((*_VECTOR_TILINGS, "shallow"), _EXACT_REDUCERS)
_WIDENING_REDUCERS = ("sum", "moments", "logsumexp", "product")
_VARIANT_GROUPS = (
    VariantGroup(_HALF_DTYPES, FLOAT32, _FLOAT_REDUCERS, dict.fromkeys(_ALL_TILINGS, _COMMON_REDUCERS)),
    VariantGroup(
        (FLOAT32,), FLOAT32, _FLOAT_REDUCERS, dict.fromkeys((*_VECTOR_TILINGS, "short", "shallow"), _COMMON_REDUCERS)
    ),
    VariantGroup(FLOAT8_DTYPES, FLOAT32, _FLOAT_REDUCERS, {"along": ("sum", "max")}),
    VariantGroup(_BYTE_DTYPES, INT64, _INTEGER_REDUCERS, _INTEGER_TILINGS | {"short": ("sum",)}),
    VariantGroup((DType.INT16,), INT64, _INTEGER_REDUCERS, _INTEGER_TILINGS),
    VariantGroup((DType.INT32,), INT64, _INTEGER_REDUCERS, _INTEGER_TILINGS),
    VariantGroup((INT64,), INT64, _INTEGER_REDUCERS, {"shallow": _EXACT_REDUCERS}),
    VariantGroup((*_BYTE_DTYPES, *FLOAT8_DTYPES), FLOAT64, _WIDENING_REDUCERS),
    VariantGroup((*_HALF_DTYPES, DType.INT16), FLOAT64, _WIDENING_REDUCERS),
    VariantGroup((FLOAT32, DType.INT32), FLOAT64, _WIDENING_REDUCERS),
    VariantGroup((FLOAT64, INT64), FLOAT64, _FLOAT_REDUCERS, {"short": ("sum",)}),
    VariantGroup((), FLOAT32, _FLOAT_REDUCERS),
    VariantGroup((), FLOAT64, _FLOAT_REDUCERS),
    VariantGroup((), INT64, _INTEGER_REDUCERS),
)


def list_variants(target: Target) -> Iterator[Variant]:
    for group in _VARIANT_GROUPS:
        for reducer in group.reducers:
            yield from get_variants_by_tiling(target, reducer, (*group.dtypes, None)[0], group.accumulator).values()
    for itemsize in (4, 8):
        yield from (get_topk_select_variant(target, itemsize, candidates) for candidates in TOPK_CANDIDATE_COUNTS)
        yield from (get_topk_merge_variant(target, itemsize, ways) for ways in (FEW_WAYS, MANY_WAYS))


@cache
def get_variants_by_tiling(target: Target, reducer: str, dtype: DType | None, accumulator: DType) -> dict[str, Variant]:
    """Return the variants, by tiling, that reduce elements of `dtype`, or partial states if `dtype` is None."""
    group = next(
        group for group in _VARIANT_GROUPS if group.accumulator == accumulator and dtype in (group.dtypes or (None,))
    )
    names = [name for name, reducers in group.tilings.items() if reducer in reducers]
    return {name: _make_variant(target, reducer, group, name) for name in (*names, "deep" if dtype else "merge")}


def get_state_dtypes(reducer: str, accumulator: DType) -> tuple[DType, ...]:
    """Return the dtypes of the fields of a reducer's partial state, twice if a retry can store a second state."""
    fields = {
        "argmax": (accumulator, INT64),
        "moments": (accumulator,) * 3,
        "logsumexp": (accumulator,) * 2,
        "product": (FLOAT64 if accumulator.is_float else INT64, INT64),
    }
    return fields.get(reducer, (accumulator,)) * (2 if needs_range_check(reducer, accumulator, accumulator) else 1)


def needs_range_check(reducer: str, dtype: DType, accumulator: DType) -> bool:
    """Whether sums of elements of `dtype`, or of their squares, can leave the range of `accumulator`."""
    has_full_range = dtype == accumulator or (dtype, accumulator) == (DType.BFLOAT16, FLOAT32)
    return has_full_range and accumulator.is_float and reducer in ("sum", "moments")


def _make_variant(target: Target, reducer: str, group: VariantGroup, tiling: str) -> Variant:
    dtypes, accumulator = group.dtypes, group.accumulator
    config = target.get_config(f"reduce.{tiling}")
    vector_length = get_vector_length(dtypes[0]) if dtypes else 1
    reduced_vec, output_vec = (
        (vector_length if tiling in ("along", "narrow") else 1),
        (vector_length if tiling == "across" else 1),
    )
    out_align = ALIGNMENT if output_vec > 1 else 1
    states = tuple(Pointer(dtype, out_align) for dtype in get_state_dtypes(reducer, accumulator))
    output_params = [
        OutputArgs.declare_param(choices, align=out_align) for choices in _list_result_dtypes(reducer, group)
    ]
    can_retry = any(needs_range_check(reducer, dtype, accumulator) for dtype in dtypes or [accumulator])
    return Variant.from_arguments(
        "reduce.kernels.reduce:reduce",
        source=(Pointer(INTEGER_BY_ITEMSIZE[dtypes[0].itemsize], ALIGNMENT),) if dtypes else states,
        origin=I64,
        dtype=I32 if len(dtypes) > 1 else 0,
        kept=OffsetCalculator(),
        output_strides=OutputStrides() if config["OUTPUTS_PER_THREAD"] > 1 else OutputStrides(0, 0),
        reduced=ReducedDims(step=1, row_count=1, rank=0) if tiling in ("short", "narrow") else ReducedDims(),
        segments=Segments() if reducer in ("sum", "max") and config["OUTPUTS_PER_THREAD"] == 1 else None,
        lanes=Lanes(0, 0) if tiling in ("short", "shallow") else Lanes(),
        transform=_TRANSFORM_PARAMS.get(reducer, ElementTransform()),
        identity=I64 if accumulator == INT64 else F32,
        count=I64,
        divisor=I64,
        check_range=I32 if can_retry else 0,
        output_mask=I32,
        **dict(zip(("out0", "out1", "out2"), (*output_params, None, None), strict=False)),
        partials=states if dtypes else (),
        split_stride=I64,
        REDUCER=reducer,
        DTYPES=" ".join(dtypes),
        COMPUTE_DTYPE=DType.INT32 if _fits_32_bits(reducer, group, tiling) else accumulator,
        REDUCED_VEC=reduced_vec,
        OUTPUT_VEC=output_vec,
        CAN_RETRY=can_retry,
        THREADS=config["num_warps"] * target.hardware.warp_size,
        **config,
        **get_pdl_options(target),
    )


def _fits_32_bits(reducer: str, group: VariantGroup, tiling: str) -> bool:
    """Whether a tile of these integers cannot overflow int32. 32-bit arithmetic keeps the kernel memory-bound."""
    if group.dtypes == (DType.INT16,) and reducer == "sum":
        return tiling != "deep"  # `deep` handles sumsq, which needs 64 bits.
    # The absolute value of the minimum int32 overflows.
    max_itemsize = {"sum": 1, "max": 2, "argmax": 4}.get(reducer, 0)
    return group.accumulator == INT64 and any(dtype.itemsize <= max_itemsize for dtype in group.dtypes)


def _list_result_dtypes(reducer: str, group: VariantGroup) -> list[tuple[DType, ...]]:
    """Return the dtypes that each result slot can store. Other dtypes are cast by the copy kernel."""
    float_dtypes = (FLOAT32, *_HALF_DTYPES) if group.accumulator == FLOAT32 else (FLOAT64,)
    integer_dtypes = (INT64, *(group.dtypes or (DType.INT32, DType.INT16, *_BYTE_DTYPES)))
    sum_dtypes, element_dtypes = ((INT64,), integer_dtypes) if group.accumulator == INT64 else (float_dtypes,) * 2
    dtypes_by_reducer: dict[str, list[tuple[DType, ...]]] = {
        "sum": [sum_dtypes, float_dtypes, float_dtypes] if group.accumulator.is_float else [sum_dtypes, float_dtypes],
        "max": [tuple(dict.fromkeys((*element_dtypes, DType.BOOL)))],
        "argmax": [tuple(dict.fromkeys(element_dtypes)), (INT64,)],
        "moments": [float_dtypes] * 3,
    }
    return dtypes_by_reducer.get(reducer, [sum_dtypes])


def _get_topk_config(target: Target, itemsize: int, entry: str) -> dict[str, Any]:
    return {"KEY_BITS": 64 if itemsize == 8 else 32, **target.get_config(f"reduce.{entry}"), **get_pdl_options(target)}


def get_topk_select_variant(target: Target, itemsize: int, candidates: int) -> Variant:
    common = _get_topk_config(target, itemsize, f"select_{candidates}")
    return Variant.from_arguments(
        "reduce.kernels.topk:select_topk",
        x=TopkInput(),
        rows=OffsetCalculator(),
        groups=IndexList(),
        group_bits=I32,
        selected=IndexList(),
        CANDIDATES=candidates,
        THREADS=common["num_warps"] * target.hardware.warp_size,
        **common,
    )


def get_topk_merge_variant(target: Target, itemsize: int, ways: int) -> Variant:
    return Variant.from_arguments(
        "reduce.kernels.topk:merge_sorted_runs",
        x=TopkInput(),
        rows=OffsetCalculator(),
        index_list=IndexList(),
        length=I64,
        run_length=I64,
        ways=I32,
        k=I64,
        merged=Pointer(DType.INT64),
        out_step=I64,
        is_final=I32,
        out=OutputArgs.declare_param([INTEGER_BY_ITEMSIZE[width] for width in ((8,) if itemsize == 8 else (1, 2, 4))]),
        **_get_topk_config(target, itemsize, "order_few" if ways == FEW_WAYS else "order_many"),
    )
