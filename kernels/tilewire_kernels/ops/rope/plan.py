"""Plans rope. Inputs of other dtypes than a variant's are cast first, and the copy kernel moves unrotated columns."""

from collections.abc import Iterator, Sequence
from functools import cache

from tilewire_kernels.ops.copy.plan import plan_copy, plan_staged_output
from tilewire_kernels.ops.elementwise import indexing
from tilewire_kernels.ops.rope.arguments import HalvesArgs
from tilewire_kernels.ops.rope.spec import RopeOptions, get_rotary_dim
from tilewire_kernels.planning.arguments import OutputArgs
from tilewire_kernels.planning.planner import Destination, Destinations, Planner, ceil_div
from tilewire_kernels.planning.target import Target
from tilewire_kernels.planning.variant import I32, I64, Pointer, Variant, get_vector_length
from tilewire_kernels.specs.dtypes import HALF_DTYPES, DType, get_accumulator_dtype
from tilewire_kernels.specs.layout import ALIGNMENT, Layout, merge_dims
from tilewire_kernels.specs.operation import Layouts

_COMMON_DTYPES = (*HALF_DTYPES, DType.FLOAT32)
_VECTOR_DTYPES = (*((dtype, dtype) for dtype in _COMMON_DTYPES), *((dtype, DType.FLOAT32) for dtype in HALF_DTYPES))
"""The dtypes of `x` and of the tables, for each vectorized variant."""


def list_variants(target: Target) -> Iterator[Variant]:
    yield from (_get_variant(target, *dtypes, True) for dtypes in _VECTOR_DTYPES)
    yield from (_get_variant(target, dtype, dtype, False) for dtype in (DType.FLOAT32, DType.FLOAT64))


@cache
def _get_variant(target: Target, dtype: DType, table_dtype: DType, is_vectorized: bool) -> Variant:
    vector_size, align = (get_vector_length(dtype), ALIGNMENT) if is_vectorized else (1, 1)
    strides = (I64,) * indexing.get_max_rank(vector_size)
    table = HalvesArgs(Pointer(table_dtype, align), strides, I64)
    out_dtypes = _COMMON_DTYPES if dtype == DType.FLOAT32 and not is_vectorized else [dtype]
    return Variant.from_arguments(
        "rope.kernels.rotate:rotate_pairs",
        x=HalvesArgs(Pointer(dtype, align), strides, I64),
        cos=table,
        sin=table,
        out=OutputArgs.declare_param(out_dtypes, can_add=True, align=align),
        out_strides=strides,
        out_second_offset=I64,
        space=indexing.declare_index_space(vector_size),
        has_adjacent_pairs=I32,
        DTYPE=dtype.value,
        TABLE_DTYPE=table_dtype.value,
        VECTOR_SIZE=vector_size,
        **target.get_config("rope.pairs"),
    )


def plan_launches(planner: Planner, inputs: Layouts, options: RopeOptions, outputs: Destinations) -> None:
    x, cos, sin, (out, add) = inputs["x"], inputs["cos"], inputs["sin"], outputs["out"]
    rotary_dim = get_rotary_dim(x.shape, cos.shape, sin.shape)
    plan_copy(planner, x.slice(-1, rotary_dim, None), Destination(out.slice(-1, rotary_dim, None), add))
    if not rotary_dim:
        return
    x, out = x.slice(-1, 0, rotary_dim), out.slice(-1, 0, rotary_dim)
    cos, sin = cos.broadcast(x.shape), sin.broadcast(x.shape)
    tensors = [x, cos, sin]
    if _can_vectorize(x, cos, sin, out):
        variant = _get_variant(planner.target, x.dtype, cos.dtype, True)
        _add_launches(planner, variant, [*tensors, out], add, options.interleaved)
        return
    dtype = get_accumulator_dtype(*(tensor.dtype for tensor in tensors))
    variant = _get_variant(planner.target, dtype, dtype, False)
    tensors = [indexing.plan_cast(planner, tensor, dtype) for tensor in tensors]
    staging = None if out.dtype in variant["out"].dtypes.split() else planner.allocate_scratch(dtype, out.shape)
    with plan_staged_output(planner, Destination(out, add), staging) as destination:
        _add_launches(planner, variant, [*tensors, destination.layout], destination.add, options.interleaved)


def _can_vectorize(x: Layout, cos: Layout, sin: Layout, out: Layout) -> bool:
    vector_size, half = get_vector_length(x.dtype), x.shape[-1] // 2
    if (x.dtype, cos.dtype) not in _VECTOR_DTYPES or (out.dtype, sin.dtype) != (x.dtype, cos.dtype):
        return False
    halves = merge_dims(*(tensor.slice(-1, 0, half) for tensor in (x, cos, sin, out)))
    return half % vector_size == 0 and all(indexing.is_vectorizable(layout, vector_size) for layout in halves)


def _add_launches(planner: Planner, variant: Variant, tensors: Sequence[Layout], add: bool, interleaved: bool) -> None:
    """`tensors` are x, cos, sin and out. Without vectors, interleaved halves are the even and the odd columns."""
    vector_size, half = variant["VECTOR_SIZE"], tensors[0].shape[-1] // 2
    step, second_column = (2, 1) if interleaved and vector_size == 1 else (1, half)
    second_offsets = [second_column * tensor.strides[-1] // vector_size for tensor in tensors]
    for *inputs, out in indexing.split_launches([tensor.slice(-1, 0, half * step, step) for tensor in tensors]):
        space = indexing.bind_index_space(out, vector_size)
        planner.add_launch(
            variant,
            [ceil_div(space.total, variant["BLOCK_SIZE"])],
            **{
                name: HalvesArgs(layout, indexing.bind_strides(layout, vector_size), second_offset)
                for name, layout, second_offset in zip(("x", "cos", "sin"), inputs, second_offsets, strict=False)
            },
            out=variant["out"].bind_destination(Destination(out, add)),
            out_strides=indexing.bind_strides(out, vector_size),
            out_second_offset=second_offsets[-1],
            space=space,
            has_adjacent_pairs=interleaved,
        )
