"""The inputs, options, validation and cost model of reduce."""

from enum import StrEnum
from math import inf, prod
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field

from tilewire_kernels.errors import SpecError
from tilewire_kernels.specs.checks import check_axes
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.fields import Flag, Integer, Integers, Real
from tilewire_kernels.specs.layout import Layout, Shape
from tilewire_kernels.specs.operation import IndexValues, InputSpec, Layouts, Operation, Options, OutputSpec

_MAX_ELEMENTS = 1 << 40
"""Only a broadcast view can exceed this, and reducing it would occupy a device for hours."""


class Op(StrEnum):
    SUM = "sum"
    MEAN = "mean"
    PROD = "prod"
    MAX = "max"
    MIN = "min"
    ABSMAX = "absmax"
    ARGMAX = "argmax"
    ARGMIN = "argmin"
    VAR = "var"
    STD = "std"
    L1 = "l1"
    L2 = "l2"
    SUMSQ = "sumsq"
    LOGSUMEXP = "logsumexp"
    ANY = "any"
    ALL = "all"
    TOPK = "topk"


INDEX_OPS = (Op.ARGMAX, Op.ARGMIN)
BOOLEAN_OPS = (Op.ANY, Op.ALL)
SELECTION_OPS = (Op.MAX, Op.MIN, Op.TOPK)
"""Ops whose results are elements of the input."""
FLOAT_RESULT_OPS = (Op.MEAN, Op.VAR, Op.STD, Op.L2, Op.LOGSUMEXP)
"""Ops whose results are floats even for integer input."""
SEGMENT_OPS = (Op.SUM, Op.MEAN, Op.MAX, Op.MIN)


def _parse_op(name: Any) -> Op:
    try:
        return Op(str(name).strip(" '\"").lower())
    except ValueError:
        raise ValueError(f"got {name!r:.80}; the ops are {', '.join(Op)}") from None


def _parse_ops(value: Any) -> Op | tuple[Op, ...]:
    """Parse a single name as one op, and a list or a string such as `mean,var` or `[mean]` as a tuple of ops."""
    if isinstance(value, str) and ("," in value or "[" in value):
        value = value.strip().strip("[]()").replace(",", " ").split()
    if not isinstance(value, list | tuple):
        return _parse_op(value)
    ops = tuple(map(_parse_op, value))
    if not ops or len(set(ops)) < len(ops):
        raise ValueError(f"got {value!r:.80}; list at least one op, and each only once")
    if Op.TOPK in ops:
        raise ValueError("got topk in a list; it has two outputs, so it must be the only op")
    return ops


class ReduceOptions(Options):
    op: Annotated[Op | tuple[Op, ...], BeforeValidator(_parse_ops)] = Op.SUM
    """One op, whose output is `out`, or a list of ops, whose outputs are named after them."""
    dims: Integers | None = None
    """The dimensions to reduce; all of them when left out."""
    keepdim: Flag = False
    """Keep each reduced dimension, with size 1."""
    correction: Annotated[Real, Field(ge=0)] = 1
    """`var` and `std` divide by the element count minus `correction`."""
    k: Annotated[Integer, Field(ge=0)] | None = None
    """The number of largest elements that `topk` returns."""

    @property
    def named_ops(self) -> dict[str, Op]:
        """A mapping from output name to op."""
        return {op.value: op for op in self.op} if isinstance(self.op, tuple) else {"out": self.op}


def get_reduced_dims(options: ReduceOptions, rank: int) -> Shape:
    """Return the dimensions to reduce, in ascending order."""
    return tuple(range(rank) if options.dims is None else sorted(check_axes("dims", options.dims, rank)))


def choose_accumulator(op: Op, x: DType, out: DType, count: int) -> DType:
    """Return the dtype in which `op` accumulates up to `count` elements of dtype `x`, for an output of dtype `out`."""
    if x.is_float:
        is_comparison = op in (*SELECTION_OPS, *INDEX_OPS, *BOOLEAN_OPS, Op.ABSMAX)
        return DType.FLOAT64 if x == DType.FLOAT64 or (out == DType.FLOAT64 and not is_comparison) else DType.FLOAT32
    bits = 8 * x.itemsize
    result_bits = dict.fromkeys((Op.SUM, Op.MEAN, Op.L1), bits + count.bit_length())
    result_bits |= {Op.SUMSQ: 2 * bits + count.bit_length(), Op.PROD: bits * count, Op.ABSMAX: bits}
    # int64 is exact, but wraps around where a float result would still fit.
    can_wrap = result_bits.get(op, 64 if op in FLOAT_RESULT_OPS else 0) > 63
    return DType.FLOAT64 if can_wrap and (out.is_float or op in FLOAT_RESULT_OPS) else DType.INT64


def get_dtype_limits(dtype: DType) -> tuple[float, float]:
    """Return the minimum and maximum of `dtype`, which are the identities of max and min."""
    if dtype.is_integer:
        return np.iinfo(dtype.value).min, np.iinfo(dtype.value).max
    return (-inf, inf) if dtype.is_float else (0, 1)


def _make_output_spec(op: Op, x: DType, shape: Shape) -> OutputSpec:
    if op in INDEX_OPS:
        return OutputSpec(shape, DType.INT64, follows_out_dtype=False)
    if op in BOOLEAN_OPS:
        return OutputSpec(shape, DType.BOOL)
    return OutputSpec(
        shape, x if x.is_float or op in SELECTION_OPS else DType.FLOAT64 if op in FLOAT_RESULT_OPS else DType.INT64
    )


def _infer_outputs(inputs: Layouts, options: ReduceOptions) -> dict[str, OutputSpec]:
    x = inputs["x"]
    if x.numel > _MAX_ELEMENTS:
        raise SpecError("x", f"got shape {list(x.shape)}; one call can reduce at most 2^40 elements")
    if options.k is not None and options.op != Op.TOPK:
        raise SpecError("k", f"got {options.k}, which only topk takes; leave it out, or give op topk")
    if "segments" in inputs:
        shape = _infer_segments_shape(x, inputs["segments"], options)
    elif options.op == Op.TOPK:
        shape = _infer_topk_shape(x, options)
        return {"out": OutputSpec(shape, x.dtype), "indices": OutputSpec(shape, DType.INT64, follows_out_dtype=False)}
    else:
        shape = _infer_reduced_shape(x, options)
    results = {name: _make_output_spec(op, x.dtype, shape) for name, op in options.named_ops.items()}
    if not any(result.follows_out_dtype for result in results.values()):
        # If every output is an index, `out_dtype` applies to the indices.
        return {name: result._replace(follows_out_dtype=True) for name, result in results.items()}
    return results


def _infer_reduced_shape(x: Layout, options: ReduceOptions) -> Shape:
    dims = get_reduced_dims(options, x.rank)
    for op in options.named_ops.values():
        if op in INDEX_OPS and not prod(x.shape[dim] for dim in dims):
            raise SpecError("dims", f"got {list(dims)} of shape {list(x.shape)}; {op} needs at least one element")
    return tuple(1 if dim in dims else size for dim, size in enumerate(x.shape) if options.keepdim or dim not in dims)


def _infer_topk_shape(x: Layout, options: ReduceOptions) -> Shape:
    dim = _get_single_dim(x, options, "topk")
    if options.k is None:
        raise SpecError("k", "is required with op topk: the number of largest elements to return")
    if options.k > x.shape[dim]:
        raise SpecError("k", f"got {options.k}; dimension {dim} has {x.shape[dim]} elements, so k must not exceed that")
    return (*x.shape[:dim], options.k, *x.shape[dim + 1 :])


def _infer_segments_shape(x: Layout, segments: Layout, options: ReduceOptions) -> Shape:
    for op in options.named_ops.values():
        if op not in SEGMENT_OPS:
            raise SpecError("op", f"got {op}; with segments, use {', '.join(SEGMENT_OPS)}")
    if segments.rank != 1 or not segments.numel:
        raise SpecError(
            "segments", f"got shape {list(segments.shape)}; give S + 1 offsets for S segments, as in [0, 3, 8]"
        )
    dim = _get_single_dim(x, options, "segments")
    return (*x.shape[:dim], segments.numel - 1, *x.shape[dim + 1 :])


def _get_single_dim(x: Layout, options: ReduceOptions, feature: str) -> int:
    if not x.rank:
        raise SpecError("x", f"got rank 0; with {feature}, give a tensor of rank 1 or more")
    dims = get_reduced_dims(options, x.rank)
    if len(dims) != 1:
        received = f"none, which means all {x.rank}" if options.dims is None else list(options.dims)
        raise SpecError("dims", f"got {received}; with {feature}, name one dimension, such as -1 for the last")
    return dims[0]


def _check_offsets(inputs: Layouts, options: ReduceOptions, values: IndexValues) -> None:
    if "segments" not in values:
        return
    x, offsets = inputs["x"], values["segments"]
    size = x.shape[_get_single_dim(x, options, "segments")]
    is_invalid = (offsets < np.append(0, offsets[:-1])) | (offsets > size)
    if is_invalid.any():
        index = int(is_invalid.argmax())
        raise SpecError(
            "segments",
            f"got {offsets[index]} at position {index}; give offsets (not lengths) from 0 to {size}, non-decreasing",
        )


def _estimate_overhead(inputs: Layouts, options: ReduceOptions) -> int:
    """Bound the time for the slowest layouts and values: short rows, NaN and subnormals, and skewed segments.

    At the default limits, 1024 FLOPs stand for about 100 ns on a CPU core and 0.2 ns on a GPU.
    """
    x, ops = inputs["x"], options.named_ops.values()
    output_count = prod(next(iter(_infer_outputs(inputs, options).values())).shape)
    if options.k and output_count:
        row_count, row_length = output_count // options.k, x.numel * options.k // output_count
        # The CPU sorts up to 64 candidates per result. The GPU merges the results or, for a large k, the whole row.
        sort_cost = 128 * row_length.bit_length() * min(row_length, 64 * options.k)
        merge_length = options.k if options.k < 4096 else row_length
        return 256 * x.numel + row_count * (2048 + sort_cost + 24 * merge_length.bit_length() ** 2 * merge_length)
    weight = sum(3 if op in (Op.VAR, Op.STD, Op.PROD) else 1 for op in ops)
    # On a GPU, one block reduces a segment even if that holds nearly all elements.
    return weight * ((2048 if "segments" in inputs else 256) * x.numel + 1024 * output_count)


def _estimate_index_overhead(inputs: Layouts, options: ReduceOptions, values: IndexValues) -> int:
    """On a GPU, few threads read a segment that is far longer than the rest, and unvalidated segments can overlap."""
    x, segment_count = inputs["x"], inputs["segments"].numel - 1
    is_known = "segments" in values
    max_length = int(np.diff(values["segments"]).max(initial=0)) if is_known else x.numel
    serial_length = min(max_length, 128 * segment_count, 1 << 26)
    return len(options.named_ops) * ((serial_length << 18) + (0 if is_known else 8 * segment_count * x.numel))


OPERATION = Operation(
    name="reduce",
    summary="Reduce any set of dimensions by one op or several, reduce segments, or take the k largest elements.",
    inputs={
        "x": InputSpec("the tensor to reduce"),
        "segments": InputSpec("S + 1 offsets that split one dimension into S segments", required=False, is_index=True),
    },
    options=ReduceOptions,
    infer_outputs=_infer_outputs,
    count_flops=lambda inputs, options: inputs["x"].numel * len(options.named_ops),
    check_indices=_check_offsets,
    estimate_overhead=_estimate_overhead,
    estimate_index_overhead=_estimate_index_overhead,
)
