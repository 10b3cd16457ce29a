"""Plans the fused segment maximum, for a call that `should_fuse` accepts."""

from tilewire_kernels.ops.copy.plan import plan_as_dense, plan_copy, plan_dense_copy
from tilewire_kernels.ops.matmul.arguments import MatrixArgs
from tilewire_kernels.ops.matmul.variants import get_segment_max_variant
from tilewire_kernels.planning.planner import Destination, Destinations, Planner, ceil_div
from tilewire_kernels.planning.variant import get_vector_length
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.operation import Layouts, Options


def plan_launches(planner: Planner, inputs: Layouts, options: Options, outputs: Destinations) -> None:
    a, b, segments, out = inputs["a"], inputs["b"], inputs["segments"], outputs["out"]
    (m, k), (segment_count, n), variant = a.shape, out.layout.shape, get_segment_max_variant(planner.target, a.dtype)
    padded_n = ceil_div(n, get_vector_length(a.dtype)) * get_vector_length(a.dtype)
    if not a.rows_aligned:  # `should_fuse` checked the offset, but the address can still be unaligned.
        a = plan_dense_copy(planner, a)
    if padded_n > n or not b.rows_aligned:
        # The padding is uninitialized, and affects only columns that are not stored.
        unpadded_b, b = b, planner.allocate_scratch(b.dtype, (k, padded_n))
        plan_copy(planner, unpadded_b, Destination(b.slice(1, 0, n)))
    planner.add_launch(
        variant,
        [ceil_div(segment_count, variant["SEGMENTS_PER_PROGRAM"]) * ceil_div(padded_n, variant["BLOCK_N"])],
        a=MatrixArgs.from_layout(a)._replace(col_stride=1),
        b=MatrixArgs.from_layout(b)._replace(col_stride=1),
        segments=plan_as_dense(planner, segments, DType.INT64),
        output=variant["output"].bind_destination(out),
        segment_count=segment_count,
        m=m,
        n=n,
        padded_n=padded_n,
        k=k,
    )
