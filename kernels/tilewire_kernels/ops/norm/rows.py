"""Planning shared by the kernels that read whole rows: their tilings, and the staging of other dtypes and layouts."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce
from typing import Any, NamedTuple

from tilewire_kernels.ops.copy.plan import plan_dense_copy, plan_staged_output
from tilewire_kernels.ops.elementwise.operands import promote_dtypes
from tilewire_kernels.ops.norm.arguments import RowArgs
from tilewire_kernels.planning.arguments import OutputArgs
from tilewire_kernels.planning.planner import Destination, Destinations, Planner, ceil_div
from tilewire_kernels.planning.target import Target, load_tuning_table
from tilewire_kernels.planning.variant import I32, Int, Variant, get_vector_length
from tilewire_kernels.specs.dtypes import HALF_DTYPES, DType, get_accumulator_dtype
from tilewire_kernels.specs.layout import ALIGNMENT, Layout
from tilewire_kernels.specs.operation import Layouts


class RowFormat(NamedTuple):
    """What a variant assumes about each of its matrices."""

    dtype: DType
    is_aligned: bool
    """Whether every row starts and ends on a 16-byte boundary."""

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return HALF_DTYPES if self.dtype in HALF_DTYPES else (self.dtype,)

    def declare_length(self) -> Int:
        return Int(64, get_vector_length(self.dtype) if self.is_aligned else 1)

    def declare_input(self) -> RowArgs:
        return RowArgs(self.declare_output().base, self.declare_length(), I32)

    def declare_output(self) -> OutputArgs:
        return OutputArgs.declare_param(self.dtypes, align=ALIGNMENT if self.is_aligned else self.dtype.itemsize)


VariantFactory = Callable[[Target, RowFormat, str], Variant]
"""Returns the variant for a row format and an entry of the operation's tuning table."""


def list_row_variants(target: Target, operation: str, get_variant: VariantFactory, dtype: DType) -> Iterator[Variant]:
    """Yield the variants for `dtype` in order of preference. The last accepts every matrix."""
    for entry in load_tuning_table(operation):
        if (dtype == DType.FLOAT64) == (entry == "float64"):
            yield get_variant(target, RowFormat(dtype, entry.startswith("aligned")), entry)


def launch_rows(planner: Planner, variants: Iterator[Variant], x: Layout, values: dict[str, Any]) -> None:
    """Launch the first of `variants` that accepts `values`, over the rows of `x`."""
    values = {**values, "row_count": x.numel // x.shape[-1], "row_length": x.shape[-1]}
    variant = next(v for v in variants if (v["MULTI_TILE"] or x.shape[-1] <= v["BLOCK_N"]) and v.accepts(values))
    planner.add_launch(variant, [ceil_div(values["row_count"], variant["BLOCK_M"])], **values)


def choose_kernel_dtype(inputs: Layouts, outputs: Destinations) -> DType:
    """Return the dtype of all of a kernel's matrices. A staged output needs the accumulator's, to be rounded once."""
    dtype = reduce(promote_dtypes, (layout.dtype for layout in inputs.values()))
    return dtype if all(_is_direct(out, dtype) for out in outputs.values()) else get_accumulator_dtype(dtype)


def plan_input_rows(planner: Planner, tensor: Layout, shape: tuple[int, ...], dtype: DType) -> RowArgs:
    """Return `tensor`, broadcast to `shape`, as a matrix of `dtype`. It is copied only if necessary."""
    if tensor.dtype != dtype or _get_row_stride(tensor.broadcast(shape)) is None:
        tensor = plan_dense_copy(planner, tensor.broadcast((*tensor.shape[:-1], shape[-1])), dtype)
    tensor = tensor.broadcast(shape)
    if _get_row_stride(tensor) is None:
        tensor = plan_dense_copy(planner, tensor)
    return RowArgs(tensor, _get_row_stride(tensor), dtype == DType.BFLOAT16)


@contextmanager
def plan_output_rows(planner: Planner, outputs: Destinations, dtype: DType) -> Iterator[dict[str, Any]]:
    """Yield the launch values `NAME` and `NAME_stride` of each output, and then copy the staged outputs."""
    values: dict[str, Any] = {}
    with ExitStack() as stack:
        for name, out in outputs.items():
            staging = None if _is_direct(out, dtype) else planner.allocate_scratch(dtype, out.layout.shape)
            destination = stack.enter_context(plan_staged_output(planner, out, staging))
            values[name] = RowFormat(dtype, False).declare_output().bind_destination(destination)
            values[f"{name}_stride"] = _get_row_stride(destination.layout)
        yield values


def _is_direct(out: Destination, dtype: DType) -> bool:
    return out.layout.dtype == dtype and not out.add and _get_row_stride(out.layout) is not None


def _get_row_stride(tensor: Layout) -> int | None:
    """Return None unless the rows are contiguous and evenly spaced."""
    row_length = tensor.shape[-1]
    matrix = tensor.reshape((tensor.numel // row_length, row_length))
    if matrix is None or (row_length > 1 and matrix.strides[1] != 1):
        return None
    return matrix.strides[0] if matrix.shape[0] > 1 else 0
