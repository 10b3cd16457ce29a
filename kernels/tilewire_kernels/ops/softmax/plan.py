"""Plans a softmax: one launch, plus transposes if `dim` is not contiguous."""

from collections.abc import Iterator

from tilewire_kernels.ops.norm import rows
from tilewire_kernels.ops.norm.spec import ROW_DTYPES
from tilewire_kernels.ops.softmax.spec import SoftmaxOptions
from tilewire_kernels.planning.pdl import get_pdl_options
from tilewire_kernels.planning.planner import Destinations, Planner
from tilewire_kernels.planning.target import Target
from tilewire_kernels.planning.variant import I32, I64, Variant
from tilewire_kernels.specs.operation import Layouts


def plan_launches(planner: Planner, inputs: Layouts, options: SoftmaxOptions, outputs: Destinations) -> None:
    order = list(range(inputs["x"].rank))
    order.append(order.pop(options.dim))
    x, outputs = (
        inputs["x"].permute(order),
        {"out": outputs["out"]._replace(layout=outputs["out"].layout.permute(order))},
    )
    dtype = rows.choose_kernel_dtype(inputs, outputs)
    values = {"x": rows.plan_input_rows(planner, x, x.shape, dtype), "is_log": options.log}
    with rows.plan_output_rows(planner, outputs, dtype) as destinations:
        variants = rows.list_row_variants(planner.target, "softmax", _get_variant, dtype)
        rows.launch_rows(planner, variants, x, values | destinations)


def list_variants(target: Target) -> Iterator[Variant]:
    for dtype in ROW_DTYPES:
        yield from rows.list_row_variants(target, "softmax", _get_variant, dtype)


def _get_variant(target: Target, row_format: rows.RowFormat, entry: str) -> Variant:
    return Variant.from_arguments(
        "softmax.kernels.softmax:compute_softmax",
        x=row_format.declare_input(),
        out=row_format.declare_output(),
        out_stride=row_format.declare_length(),
        row_count=I64,
        row_length=row_format.declare_length(),
        is_log=I32,
        **get_pdl_options(target),
        **target.get_config(f"softmax.{entry}"),
    )
