"""Plans sampling: one launch, with one program per row."""

from collections.abc import Iterator
from typing import Any

from tilewire_kernels.ops.copy.plan import plan_dense_copy, plan_staged_output
from tilewire_kernels.ops.norm import rows
from tilewire_kernels.ops.norm.spec import ROW_DTYPES
from tilewire_kernels.ops.sample.spec import PARAMETER_DTYPES
from tilewire_kernels.planning.arguments import OutputArgs
from tilewire_kernels.planning.pdl import get_pdl_options
from tilewire_kernels.planning.planner import Destinations, Planner
from tilewire_kernels.planning.target import Target
from tilewire_kernels.planning.variant import I32, I64, Pointer, Variant
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.operation import Layouts, Options

_OUTPUT = OutputArgs.declare_param([DType.INT64])
_UNUSED_BITS = {DType.BFLOAT16: 16, DType.FLOAT16: 13}
"""The low mantissa bits that are zero in every float32 converted from each dtype."""


def plan_launches(planner: Planner, inputs: Layouts, options: Options, outputs: Destinations) -> None:
    logits, out = inputs["logits"], outputs["out"]
    row_count, row_length = logits.shape
    values: dict[str, Any] = {
        "logits": rows.plan_input_rows(planner, logits, logits.shape, logits.dtype),
        "row_length": row_length,
        "unused_bit_count": _UNUSED_BITS.get(logits.dtype, 0),
    }
    for name, dtype in PARAMETER_DTYPES.items():
        if name in inputs:
            parameter = inputs[name] if inputs[name].dtype == dtype else plan_dense_copy(planner, inputs[name], dtype)
            values[name] = parameter, parameter.broadcast([row_count]).strides[0], True
        else:
            values[name] = logits, 0, False  # The kernel does not read the pointer.
    variants = rows.list_row_variants(planner.target, "sample", _get_variant, logits.dtype)
    variant = next(variant for variant in variants if variant.accepts(values))
    staging = None if _OUTPUT.accepts_destination(out) else planner.allocate_scratch(DType.INT64, [row_count])
    with plan_staged_output(planner, out, staging) as destination:
        values |= {"out": _OUTPUT.bind_destination(destination), "out_stride": destination.layout.strides[0]}
        planner.add_launch(variant, [row_count], **values)


def list_variants(target: Target) -> Iterator[Variant]:
    for dtype in ROW_DTYPES:
        yield from rows.list_row_variants(target, "sample", _get_variant, dtype)


def _get_variant(target: Target, row_format: rows.RowFormat, entry: str) -> Variant:
    return Variant.from_arguments(
        "sample.kernels.sample:sample_tokens",
        logits=row_format.declare_input(),
        **dict.fromkeys(PARAMETER_DTYPES, (Pointer(None), I64, I32)),
        out=_OUTPUT,
        out_stride=I64,
        row_length=row_format.declare_length(),
        unused_bit_count=I32,
        **get_pdl_options(target),
        **target.get_config(f"sample.{entry}"),
    )
