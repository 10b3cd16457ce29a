"""A matmul fused with a maximum over each segment of rows, for late-interaction search.

`a [M, K]`, `b [K, N]` and S + 1 offsets `segments` give `[S, N]`, and the M × N product is never written to memory.
This operation is internal: pipeline fusion substitutes it for the two steps.
"""

from dataclasses import replace

from tilewire_kernels.ops.matmul import spec
from tilewire_kernels.specs.dtypes import HALF_DTYPES, DType
from tilewire_kernels.specs.layout import Layout

OPERATION = replace(spec.OPERATION, name="matmul.segment_max")
MAX_K = 128
"""The kernel loads all of K as one tile."""
_MAX_N = 128
"""With a larger N the matmul is compute-bound, and cuBLAS or hipBLASLt is faster."""
_MIN_SEGMENT_COUNT = 1024
_MEAN_SEGMENT_LENGTHS = range(16, 512)
"""A program processes whole segments, so it takes many segments to occupy the GPU and long ones to fill its tiles."""


def should_fuse(a: Layout, b: Layout, segments: Layout, product_dtype: DType) -> bool:
    """Whether the fused kernel applies and is faster than two steps whose product has `product_dtype`."""
    if not (a.rank == b.rank == 2 and a.dtype in HALF_DTYPES and product_dtype in (a.dtype, DType.FLOAT32)):
        return False
    (m, k), segment_count = a.shape, segments.numel - 1
    is_vectorizable = a.rows_aligned and 0 < k <= MAX_K and k % 8 == 0
    return (
        is_vectorizable
        and 0 < b.shape[1] <= _MAX_N
        and segment_count >= _MIN_SEGMENT_COUNT
        and m // segment_count in _MEAN_SEGMENT_LENGTHS
    )
