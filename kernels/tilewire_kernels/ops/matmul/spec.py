"""Matmul's inputs, options, validation and cost."""

from math import prod
from typing import Annotated

import numpy as np
from pydantic import Field

from tilewire_kernels.errors import SpecError
from tilewire_kernels.specs.checks import check_dtype
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.fields import Integer
from tilewire_kernels.specs.layout import Layout, Shape
from tilewire_kernels.specs.operation import InputSpec, Layouts, Operation, Options, OutputSpec

DTYPES = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64)
MAX_DIM_SIZE = (1 << 31) - 1024
"""M, N and K are int32 in the kernels, with a margin for a partial last tile."""
MIN_TILE_ROWS = 32


class MatmulOptions(Options):
    group_size: Annotated[Integer, Field(ge=1)] | None = None
    """How many rows of int4 weights share one row of `b_scales`. The last group may be shorter.

    It defaults to K divided by the row count of `b_scales`, provided that this is a power of two or all of K.
    """

    def get_group_size(self, k: int, group_count: int) -> int:
        """Return `group_size` or its default, clamped to between 1 and `k`."""
        return max(min(self.group_size or k // max(group_count, 1), k), 1)


def _infer_outputs(inputs: Layouts, options: MatmulOptions) -> dict[str, OutputSpec]:
    a, b = inputs["a"], inputs["b"]
    for name, tensor, expected_shape in ("a", a, "[..., M, K]"), ("b", b, "[..., K, N]"):
        if tensor.rank < 2:
            raise SpecError(name, f"got shape {list(tensor.shape)}; give at least two dimensions, {expected_shape}")
        if max(tensor.shape[-2:]) > MAX_DIM_SIZE:
            raise SpecError(name, f"got shape {list(tensor.shape)}; M, N and K can be at most {MAX_DIM_SIZE}")
    check_dtype("a", a, DTYPES)
    if "b_scales" in inputs:
        _check_int4(a, b, inputs["b_scales"], options)
    elif options.group_size:
        raise SpecError("group_size", f"got {options.group_size} without b_scales; it applies only to int4 weights")
    else:
        _check_dense(a, b)
    shape = (*_broadcast_batch_shape(a, b), a.shape[-2], b.shape[-1])
    if bias := inputs.get("bias"):
        check_dtype("bias", bias, DTYPES)
        if not bias.broadcasts_to(shape):
            raise SpecError("bias", f"got shape {list(bias.shape)}; it must broadcast to the result's, {list(shape)}")
    return {"out": OutputSpec(shape, a.dtype)}


def _check_dense(a: Layout, b: Layout) -> None:
    if b.dtype != a.dtype:
        remedy = "add b_scales if it holds int4 weights" if b.dtype == DType.UINT8 else "give both in one dtype"
        raise SpecError("b", f"got {b.dtype}, and a is {a.dtype}; {remedy}")
    if b.shape[-2] != a.shape[-1]:
        raise SpecError("b", f"got shape {list(b.shape)}; a is {list(a.shape)}, so b needs {a.shape[-1]} rows")


def _check_int4(a: Layout, b: Layout, scales: Layout, options: MatmulOptions) -> None:
    k, n = a.shape[-1], b.shape[-1]
    check_dtype("b", b, [DType.UINT8])
    check_dtype("b_scales", scales, DTYPES)
    if k % 2:
        raise SpecError("a", f"got shape {list(a.shape)}; int4 weights are packed two per byte, so K must be even")
    if b.shape != (k // 2, n):
        raise SpecError("b", f"got shape {list(b.shape)}; int4 weights for K = {k} are [{k // 2}, N]")
    if scales.shape[1:] != (n,):
        raise SpecError("b_scales", f"got shape {list(scales.shape)}; give [ceil(K / group_size), {n}]")
    group_size = options.get_group_size(k, scales.shape[0])
    group_count = -(-k // group_size)
    # Two groups over K = 192 may be 96 + 96 or 128 + 64, so only a power of two is safe to infer.
    is_inferable = scales.shape[0] == group_count and (group_size == k or group_size.bit_count() == 1)
    if k and not (options.group_size or is_inferable):
        problem = f"is required, because K = {k} over {scales.shape[0]} rows of b_scales is not a power of two"
        raise SpecError("group_size", f"{problem}; give the group size that the weights were quantized with")
    if k and scales.shape[0] != group_count:
        raise SpecError(
            "b_scales", f"got shape {list(scales.shape)}; K = {k} in groups of {group_size} needs [{group_count}, {n}]"
        )


def _broadcast_batch_shape(a: Layout, b: Layout) -> Shape:
    try:
        return np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        problem = f"got shape {list(b.shape)}; its leading dimensions must broadcast with a's, {list(a.shape[:-2])}"
        raise SpecError("b", problem) from None


def _count_flops(inputs: Layouts, options: MatmulOptions) -> int:
    a, b = inputs["a"], inputs["b"]
    return 2 * prod(_broadcast_batch_shape(a, b)) * prod(a.shape[-2:]) * b.shape[-1]


def _estimate_overhead(inputs: Layouts, options: MatmulOptions) -> int:
    """A matrix takes as long as if it were padded to one 32 x 64 x 16 tile, at one FLOP per padded multiply-add."""
    a, b = inputs["a"], inputs["b"]
    batch_size, (m, k), n = prod(_broadcast_batch_shape(a, b)), a.shape[-2:], b.shape[-1]
    if b.rank == 2:  # Every backend merges the batch into M.
        batch_size, m = 1, batch_size * m
    padded_cost = batch_size * max(m, MIN_TILE_ROWS) * max(n, 64) * max(k, 16) if m and n else 0
    # One GPU program may loop over all of K for int4 weights, whereas a long dense product is split along K.
    return max(padded_cost - _count_flops(inputs, options), 0) + (k << 18 if "b_scales" in inputs else 0)


OPERATION = Operation(
    name="matmul",
    summary="Multiply matrices, whose leading dimensions broadcast. The right one may hold int4 weights.",
    inputs={
        "a": InputSpec("the left matrices, [..., M, K]"),
        "b": InputSpec(
            "the right matrices, [..., K, N]; with b_scales, uint8 [K / 2, N], the low nibble first along K"
        ),
        "bias": InputSpec("added to the product, to whose shape it broadcasts", required=False),
        "b_scales": InputSpec("[ceil(K / group_size), N]; an int4 weight is (nibble - 8) * scale", required=False),
    },
    options=MatmulOptions,
    infer_outputs=_infer_outputs,
    count_flops=_count_flops,
    estimate_overhead=_estimate_overhead,
)
