"""The inputs, validation and dtype rules of elementwise."""

from math import isfinite, prod
from typing import Annotated, Literal, NamedTuple

import ml_dtypes
import numpy as np

from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops.elementwise.operands import (
    NumberOrTensor,
    NumberText,
    Operand,
    parse_number,
    promote_operands,
)
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.fields import CaseInsensitive
from tilewire_kernels.specs.layout import Layout, Shape
from tilewire_kernels.specs.operation import Layouts, Operation, Options, OutputSpec

_FLOAT_UNARY_OPS = ("exp", "log", "sqrt", "rsqrt", "sin", "cos", "tanh", "sigmoid", "silu", "gelu", "gelu_tanh")
FLOAT_OPS = ("div", *_FLOAT_UNARY_OPS)
"""These give float32 for integer operands."""
COMPARISON_OPS = ("eq", "ne", "lt", "le", "gt", "ge")
UNARY_OPS = ("neg", "abs", "relu", *_FLOAT_UNARY_OPS)
BINARY_OPS = ("add", "sub", "mul", "div", "pow", "minimum", "maximum", *COMPARISON_OPS)
OPS = (*BINARY_OPS, *UNARY_OPS, "where")
_ROUNDED_TYPES = {DType.FLOAT16: np.float16, DType.BFLOAT16: ml_dtypes.bfloat16, DType.FLOAT32: np.float32}


class ElementwiseOptions(Options):
    op: Annotated[Literal[OPS], CaseInsensitive]  # type: ignore[valid-type]
    """The function to apply to each element."""
    a: NumberText | None = None
    """`a`, if it is a number."""
    b: NumberText | None = None
    """`b`, if it is a number."""
    c: NumberText | None = None
    """`c`, if it is a number."""


class Problem(NamedTuple):
    """A validated call, in the form that every backend computes."""

    op: str
    operands: tuple[tuple[str, Operand], ...]
    """The name and value of each argument of `op`. The condition of `where` is last."""
    shape: Shape
    result_dtype: DType
    compute_dtype: DType
    """float32, float64 or int64."""
    rounding_dtype: DType | None
    """The dtype to which a comparison first casts its tensors, as in PyTorch. Its numbers are already rounded."""


def build_problem(inputs: Layouts, options: ElementwiseOptions) -> Problem:
    op: str = options.op
    operands = _collect_operands(inputs, options)
    condition = [("a", operands.pop("a"))] if op == "where" else []
    if condition and promote_operands([condition[0][1]]) != DType.BOOL:
        raise SpecError("a", f"got {promote_operands([condition[0][1]])}; the condition of where must be bool")
    dtype = promote_operands(operands.values())
    if op in FLOAT_OPS and not dtype.is_float:
        dtype = DType.FLOAT32
    if not dtype.is_float:
        _check_integer_operands(op, operands, dtype)
    rounding_dtype = dtype if op in COMPARISON_OPS and dtype in _ROUNDED_TYPES else None
    if rounding_dtype:
        operands = {name: _round_number(operand, rounding_dtype) for name, operand in operands.items()}
    compute_dtype = DType.FLOAT32 if dtype.is_float else DType.INT64
    if dtype.is_float and any(map(_needs_float64, operands.values())):
        compute_dtype = DType.FLOAT64
    arguments = (*operands.items(), *condition)
    if op == "pow" and operands["b"] == 2:
        op, arguments = "mul", (arguments[0], arguments[0])
    elif op == "add" and dtype == DType.BOOL:
        op = "maximum"
    result_dtype = DType.BOOL if op in COMPARISON_OPS else dtype
    return Problem(op, arguments, _broadcast_shapes(inputs), result_dtype, compute_dtype, rounding_dtype)


def _collect_operands(inputs: Layouts, options: ElementwiseOptions) -> dict[str, Operand]:
    names = "abc" if options.op == "where" else "a" if options.op in UNARY_OPS else "ab"
    operands: dict[str, Operand] = {}
    for name in "abc":
        text = getattr(options, name)
        if (name in inputs or text is not None) != (name in names):
            problem = "is required" if name in names else "was given"
            raise SpecError(name, f"{problem}; op {options.op} takes {', '.join(names)}")
        if name in names:
            operands[name] = inputs[name] if text is None else parse_number(text)
    return operands


def _broadcast_shapes(inputs: Layouts) -> Shape:
    shape: Shape = ()
    for name, layout in inputs.items():
        padded = ((1,) * (layout.rank - len(shape)) + shape, (1,) * (len(shape) - layout.rank) + layout.shape)
        merged = tuple(size if previous == 1 else previous for previous, size in zip(*padded, strict=True))
        if not layout.broadcasts_to(merged):
            raise SpecError(
                name, f"got shape {list(layout.shape)}; to broadcast with {list(shape)}, each size must match or be 1"
            )
        shape = merged
    return shape


def _check_integer_operands(op: str, operands: dict[str, Operand], dtype: DType) -> None:
    if dtype == DType.BOOL:
        if op in ("sub", "neg"):
            raise SpecError("a", f"got bool, which op {op} does not take; use op ne or eq, or an integer dtype")
        return
    limits = np.iinfo(dtype.value)
    for name, number in operands.items():
        if isinstance(number, Layout):
            continue
        if op == "pow" and name == "b" and number < 0:
            raise SpecError(name, f"got {number}; an integer has no negative integer power, so write {float(number)}")
        if op in ("where", "minimum", "maximum") and not limits.min <= number <= limits.max:
            raise SpecError(name, f"got {number}; the result is {dtype}, which holds {limits.min} to {limits.max}")


def _round_number(operand: Operand, dtype: DType) -> Operand:
    """A number beyond the range of `dtype` is unchanged, so that it does not equal infinity."""
    if isinstance(operand, Layout):
        return operand
    with np.errstate(all="ignore"):
        rounded = float(_ROUNDED_TYPES[dtype](float(operand)))
    return rounded if isfinite(rounded) else operand


def _needs_float64(operand: Operand) -> bool:
    if isinstance(operand, Layout):
        return operand.dtype == DType.FLOAT64
    return isfinite(operand) and operand != 0 and not 2.0**-126 <= abs(operand) <= float(np.finfo(np.float32).max)


def _infer_outputs(inputs: Layouts, options: ElementwiseOptions) -> dict[str, OutputSpec]:
    problem = build_problem(inputs, options)
    return {"out": OutputSpec(problem.shape, problem.result_dtype)}


class _Elementwise(Operation[ElementwiseOptions]):
    def _check_inputs(self, inputs: Layouts) -> None:
        """The required `a` may be a number, so `build_problem` checks that it was given."""
        super()._check_inputs({"a": Layout.dense(DType.BOOL, ()), **inputs})


OPERATION = _Elementwise(
    name="elementwise",
    summary="Apply arithmetic, an activation, a comparison or a selection to each element, with broadcasting.",
    inputs={
        "a": NumberOrTensor("the first operand, or the condition of `where`: a tensor or a number"),
        "b": NumberOrTensor("the second operand: a tensor or a number", required=False),
        "c": NumberOrTensor("the value of `where` for a false condition: a tensor or a number", required=False),
    },
    options=ElementwiseOptions,
    infer_outputs=_infer_outputs,
    count_flops=lambda inputs, options: prod(_broadcast_shapes(inputs)),
)
