"""Plans elementwise. Operands of other dtypes than a variant's, and large transposed ones, are copied first."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from tilewire_kernels.ops.copy.plan import plan_staged_output
from tilewire_kernels.ops.elementwise import indexing
from tilewire_kernels.ops.elementwise.arguments import BROADCAST, NUMBER, VECTOR, OperandArgs
from tilewire_kernels.ops.elementwise.operands import Operand
from tilewire_kernels.ops.elementwise.spec import (
    BINARY_OPS,
    FLOAT_OPS,
    OPS,
    UNARY_OPS,
    ElementwiseOptions,
    Problem,
    build_problem,
)
from tilewire_kernels.planning.arguments import OutputArgs
from tilewire_kernels.planning.planner import Destination, Destinations, Planner, ceil_div
from tilewire_kernels.planning.target import Target
from tilewire_kernels.planning.variant import I32, I64, Pointer, Variant, get_vector_length
from tilewire_kernels.specs.dtypes import HALF_DTYPES, INTEGER_BY_ITEMSIZE, DType, get_accumulator_dtype
from tilewire_kernels.specs.layout import ALIGNMENT, Layout
from tilewire_kernels.specs.operation import Layouts

_VECTOR_DTYPES = (*HALF_DTYPES, DType.FLOAT32)
_OUT_DTYPES = {
    DType.FLOAT16: (DType.FLOAT16, DType.FLOAT32, DType.BOOL),
    DType.BFLOAT16: (DType.BFLOAT16, DType.FLOAT32, DType.BOOL),
    DType.FLOAT32: (*_VECTOR_DTYPES, DType.BOOL),
    DType.FLOAT64: (DType.FLOAT64, DType.BOOL),
    DType.INT64: (DType.INT64, DType.INT32, DType.BOOL),
}
"""The dtypes that a variant stores, by the dtype that it loads."""
_OPS_BY_ARITY = {1: UNARY_OPS, 2: tuple(op for op in BINARY_OPS if op != "pow"), 3: ("where",)}
"""The vectorized ops. Arithmetic limits the speed of pow, and its registers would slow the other ops."""
_MIN_LARGE_ELEMENTS = 1 << 16
"""From this size, vector accesses are worth another launch."""


def list_variants(target: Target) -> Iterator[Variant]:
    yield from (_get_variant(target, dtype, None) for dtype in _OUT_DTYPES)
    yield from (_get_variant(target, dtype, arity) for dtype in _VECTOR_DTYPES for arity in _OPS_BY_ARITY)


@cache
def _get_variant(target: Target, dtype: DType, arity: int | None) -> Variant:
    """With `arity`, the vectorized variant for ops of that many operands. Otherwise, that for every op and layout."""
    vector_size, align = (get_vector_length(dtype), ALIGNMENT) if arity else (1, 1)
    strides = (I64,) * indexing.get_max_rank(vector_size)
    ops = _OPS_BY_ARITY[arity] if arity else [op for op in OPS if dtype.is_float or op not in FLOAT_OPS]
    return Variant.from_arguments(
        "elementwise.kernels.apply:apply_elementwise",
        operands=tuple(
            OperandArgs(Pointer(None, align), strides, I32, I64, operand_dtype.value)
            for operand_dtype in (dtype, dtype, DType.BOOL)[:arity]
        ),
        out=OutputArgs.declare_param(_OUT_DTYPES[dtype], can_add=True, align=align),
        out_strides=strides,
        space=indexing.declare_index_space(vector_size),
        op_index=I32,
        OPS=" ".join(ops),
        COMPUTE_DTYPE=get_accumulator_dtype(dtype).value,
        VECTOR_SIZE=vector_size,
        **target.get_config(f"elementwise.{'vectors' if arity else 'elements'}"),
    )


def plan_launches(planner: Planner, inputs: Layouts, options: ElementwiseOptions, outputs: Destinations) -> None:
    problem, out = build_problem(inputs, options), outputs["out"]
    dtype = _select_load_dtype(problem)
    operands = [
        _plan_operand(planner, problem, operand, operand_dtype)
        for (_, operand), operand_dtype in zip(problem.operands, (dtype, dtype, DType.BOOL), strict=False)
    ]
    is_direct = out.layout.dtype in _OUT_DTYPES[dtype]
    staging = None if is_direct else planner.allocate_scratch(problem.compute_dtype, problem.shape)
    with plan_staged_output(planner, out, staging) as destination:
        tensors = [operand for operand in operands if isinstance(operand, Layout)]
        for part in indexing.split_launches([destination.layout, *tensors]):
            for out_layout, *layouts in _split_tail(part):
                sliced = [layouts.pop(0) if isinstance(operand, Layout) else operand for operand in operands]
                _add_launch(planner, problem, dtype, sliced, Destination(out_layout, destination.add))


def _select_load_dtype(problem: Problem) -> DType:
    dtypes = {operand.dtype for _, operand in problem.operands[:2] if isinstance(operand, Layout)}
    is_half = problem.compute_dtype == DType.FLOAT32 and len(dtypes) == 1 and dtypes <= set(HALF_DTYPES)
    return dtypes.pop() if is_half else problem.compute_dtype


def _plan_operand(planner: Planner, problem: Problem, operand: Operand, dtype: DType) -> Operand:
    if not isinstance(operand, Layout):
        return operand
    operand = indexing.plan_cast(planner, operand, problem.rounding_dtype or operand.dtype)
    strides = [abs(stride) for size, stride in operand.get_dims() if size > 1]
    is_transposed = operand.numel >= _MIN_LARGE_ELEMENTS and strides[-1] > 1 and 1 in strides
    if is_transposed or operand.dtype != dtype:
        operand = indexing.plan_compact_copy(planner, operand, dtype)
    return operand.broadcast(problem.shape)


def _split_tail(layouts: list[Layout]) -> list[list[Layout]]:
    """Separate the last elements of a large one-dimensional problem, if they would prevent vector accesses."""
    size = layouts[0].numel
    if layouts[0].rank > 1 or size < _MIN_LARGE_ELEMENTS or size % 8 == 0:
        return [layouts]
    return [[layout.slice(0, *bounds) for layout in layouts] for bounds in ((0, size // 8 * 8), (size // 8 * 8, size))]


def _add_launch(
    planner: Planner, problem: Problem, dtype: DType, operands: Sequence[Operand], out: Destination
) -> None:
    vector_size = get_vector_length(dtype)
    is_vectorized = (
        dtype in _VECTOR_DTYPES
        and problem.op in _OPS_BY_ARITY[len(operands)]
        and indexing.is_vectorizable(out.layout, vector_size)
        and all(indexing.is_vectorizable(x, vector_size, may_broadcast=True) for x in operands if isinstance(x, Layout))
    )
    variant = _get_variant(planner.target, dtype, len(operands) if is_vectorized else None)
    vector_size = variant["VECTOR_SIZE"]
    space = indexing.bind_index_space(out.layout, vector_size)
    padded = [*operands, 0, 0][: len(variant["operands"])]
    planner.add_launch(
        variant,
        [ceil_div(space.total, variant["BLOCK_SIZE"])],
        operands=tuple(_bind_operand(operand, problem.compute_dtype, vector_size, out.layout) for operand in padded),
        out=variant["out"].bind_destination(out),
        out_strides=indexing.bind_strides(out.layout, vector_size),
        space=space,
        op_index=variant["OPS"].split().index(problem.op),
    )


def _bind_operand(operand: Operand, compute_dtype: DType, vector_size: int, out: Layout) -> OperandArgs:
    if isinstance(operand, Layout):
        kind = VECTOR if operand.strides[-1] or vector_size == 1 else BROADCAST
        return OperandArgs(operand, indexing.bind_strides(operand, vector_size), kind, 0, None)
    bits = np.array(operand, compute_dtype.value).view(INTEGER_BY_ITEMSIZE[compute_dtype.itemsize].value)
    # The kernel never dereferences a number's pointer, so any valid layout serves.
    return OperandArgs(out, indexing.bind_strides(out, vector_size), NUMBER, int(bits), None)
