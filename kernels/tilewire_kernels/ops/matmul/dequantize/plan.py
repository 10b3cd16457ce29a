"""Plans the dequantization of int4 weights."""

from tilewire_kernels.ops.copy.plan import plan_dense_copy
from tilewire_kernels.ops.matmul.arguments import MatrixArgs
from tilewire_kernels.ops.matmul.spec import MatmulOptions
from tilewire_kernels.ops.matmul.variants import get_dequantize_variants
from tilewire_kernels.planning.arguments import FastDivmod
from tilewire_kernels.planning.planner import Destinations, Planner, ceil_div
from tilewire_kernels.specs.dtypes import get_accumulator_dtype
from tilewire_kernels.specs.operation import Layouts


def plan_launches(planner: Planner, inputs: Layouts, options: MatmulOptions, outputs: Destinations) -> None:
    """The output must be contiguous."""
    b, scales, weights = inputs["b"], inputs["b_scales"], outputs["out"].layout
    (packed_k, n), dtype = b.shape, weights.dtype
    if scales.dtype != get_accumulator_dtype(dtype):
        scales = plan_dense_copy(planner, scales, get_accumulator_dtype(dtype))
    values = {"b": MatrixArgs.from_layout(b), "scales": MatrixArgs.from_layout(scales), "weights": weights, "n": n}
    variant = next(variant for variant in get_dequantize_variants(planner.target, dtype) if variant.accepts(values))
    grid = [ceil_div(packed_k, variant["BLOCK_K_PACKED"]) * ceil_div(n, variant["BLOCK_N"])]
    group_size = FastDivmod.from_divisor(options.get_group_size(2 * packed_k, scales.shape[0]))
    planner.add_launch(variant, grid, **values, packed_k=packed_k, group_size=group_size)
