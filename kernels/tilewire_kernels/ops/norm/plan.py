"""Plans a norm: one launch, plus copies for mixed dtypes and strided rows."""

import struct
from collections.abc import Iterator

from tilewire_kernels.ops.norm import rows
from tilewire_kernels.ops.norm.spec import ROW_DTYPES, NormOptions
from tilewire_kernels.planning.pdl import get_pdl_options
from tilewire_kernels.planning.planner import Destinations, Planner
from tilewire_kernels.planning.target import Target
from tilewire_kernels.planning.variant import I32, I64, Variant
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.operation import Layouts

_OPTIONAL_INPUTS = ("residual", "weight", "bias")


def plan_launches(planner: Planner, inputs: Layouts, options: NormOptions, outputs: Destinations) -> None:
    x, dtype = inputs["x"], rows.choose_kernel_dtype(inputs, outputs)
    matrices = {name: rows.plan_input_rows(planner, layout, x.shape, dtype) for name, layout in inputs.items()}
    min_denominator = options.get_min_denominator(dtype == DType.FLOAT64)
    with rows.plan_output_rows(planner, outputs, dtype) as destinations:
        values = {
            # The kernel does not access an omitted tensor, but its parameter needs a value.
            **dict.fromkeys(_OPTIONAL_INPUTS, matrices["x"]),
            **matrices,
            **{f"has_{name}": name in inputs for name in _OPTIONAL_INPUTS},
            "sum": destinations["out"],
            "sum_stride": 0,
            **destinations,
            "is_layer": options.op == "layer",
            "is_l2": options.op == "l2",
            "min_denominator_bits": struct.unpack("q", struct.pack("d", min_denominator))[0],
        }
        rows.launch_rows(planner, rows.list_row_variants(planner.target, "norm", _get_variant, dtype), x, values)


def list_variants(target: Target) -> Iterator[Variant]:
    for dtype in ROW_DTYPES:
        yield from rows.list_row_variants(target, "norm", _get_variant, dtype)


def _get_variant(target: Target, row_format: rows.RowFormat, entry: str) -> Variant:
    matrix, output, length = row_format.declare_input(), row_format.declare_output(), row_format.declare_length()
    return Variant.from_arguments(
        "norm.kernels.normalize:normalize_rows",
        x=matrix,
        residual=matrix,
        weight=matrix,
        bias=matrix,
        out=output,
        out_stride=length,
        sum=output,
        sum_stride=length,
        row_count=I64,
        row_length=length,
        min_denominator_bits=I64,
        has_residual=I32,
        has_weight=I32,
        has_bias=I32,
        is_layer=I32,
        is_l2=I32,
        **get_pdl_options(target),
        **target.get_config(f"norm.{entry}"),
    )
