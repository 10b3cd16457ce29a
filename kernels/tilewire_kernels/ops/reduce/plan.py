"""Plans the kernel launches of a reduction."""

from math import prod

from tilewire_kernels.ops.copy.plan import plan_dense_copy
from tilewire_kernels.ops.reduce import plan_topk
from tilewire_kernels.ops.reduce.passes import group_into_passes
from tilewire_kernels.ops.reduce.plan_pass import plan_pass
from tilewire_kernels.ops.reduce.spec import Op, ReduceOptions, get_reduced_dims
from tilewire_kernels.ops.reduce.variants import list_variants
from tilewire_kernels.planning.planner import Destination, Destinations, Planner
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Shape
from tilewire_kernels.specs.operation import Layouts

__all__ = ["list_variants", "plan_launches"]


def plan_launches(planner: Planner, inputs: Layouts, options: ReduceOptions, outputs: Destinations) -> None:
    x, offsets = inputs["x"], inputs.get("segments")
    dims = get_reduced_dims(options, x.rank)
    if options.op == Op.TOPK:
        plan_topk.plan_launches(planner, x, dims[0], outputs["out"], outputs["indices"])
        return
    if offsets and offsets.dtype.itemsize < 4:
        offsets = plan_dense_copy(planner, offsets, DType.INT32)
    if not (offsets or options.keepdim):
        outputs = {name: _unsqueeze_dims(out, dims) for name, out in outputs.items()}
    for reduce_pass in group_into_passes(x.dtype, prod(x.shape[dim] for dim in dims), options, outputs):
        # Casting the maximum byte to bool avoids comparing every byte with 0.
        reads_bytes = reduce_pass.reducer == "max" and x.dtype == reduce_pass.outputs[0].layout.dtype == DType.BOOL
        plan_pass(planner, x._replace(dtype=DType.UINT8) if reads_bytes else x, dims, reduce_pass, offsets)


def _unsqueeze_dims(out: Destination, dims: Shape) -> Destination:
    layout = out.layout
    for dim in dims:
        layout = layout.unsqueeze(dim)
    return out._replace(layout=layout)
