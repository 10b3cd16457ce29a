"""Plans gather. The kernel copies bits, so a cast or `mode="add"` takes a copy afterwards."""

from collections.abc import Iterator
from functools import cache

from tilewire_kernels.ops.copy.plan import plan_staged_output
from tilewire_kernels.ops.elementwise import indexing
from tilewire_kernels.ops.gather.spec import GatherOptions
from tilewire_kernels.planning.arguments import OutputArgs
from tilewire_kernels.planning.planner import Destinations, Planner, ceil_div
from tilewire_kernels.planning.target import Target
from tilewire_kernels.planning.variant import I32, I64, Pointer, Variant, get_vector_length
from tilewire_kernels.specs.dtypes import INTEGER_BY_ITEMSIZE, DType
from tilewire_kernels.specs.layout import ALIGNMENT, Layout
from tilewire_kernels.specs.operation import Layouts


def list_variants(target: Target) -> Iterator[Variant]:
    return (_get_variant(target, access_bytes) for access_bytes in (*INTEGER_BY_ITEMSIZE, ALIGNMENT))


@cache
def _get_variant(target: Target, access_bytes: int) -> Variant:
    dtype = INTEGER_BY_ITEMSIZE.get(access_bytes, DType.INT32)
    vector_size = access_bytes // dtype.itemsize
    strides = (I64,) * indexing.get_max_rank(vector_size)
    return Variant.from_arguments(
        "gather.kernels.take:gather_vectors",
        x=Pointer(None, access_bytes),
        x_strides=strides,
        dim_size=I64,
        dim_stride=I64,
        indices=Pointer(None),
        index_strides=strides,
        has_int64_indices=I32,
        out=OutputArgs(Pointer(None, access_bytes), False, 0, dtype.value),
        out_strides=strides,
        space=indexing.declare_index_space(vector_size),
        VECTOR_SIZE=vector_size,
        **target.get_config("gather.vectors"),
    )


def plan_launches(planner: Planner, inputs: Layouts, options: GatherOptions, outputs: Destinations) -> None:
    x, indices, out = inputs["x"], inputs["indices"], outputs["out"]
    if indices.dtype != DType.INT64:
        indices = indexing.plan_cast(planner, indices, DType.INT32)
    # Give both inputs the output's shape. The kernel adds each index times `dim_stride` to the offset in `x`.
    dim = options.dim % x.rank
    outer, (dim_size, dim_stride), inner = x.get_dims()[:dim], x.get_dims()[dim], x.get_dims()[dim + 1 :]
    x = x.with_dims([*outer, *[(size, 0) for size in indices.shape], *inner])
    indices = indices.with_dims([*indices.get_dims(), *[(1, 0)] * len(inner)]).broadcast(x.shape)
    staging = planner.allocate_scratch(x.dtype, x.shape) if out.add or out.layout.dtype != x.dtype else None
    with plan_staged_output(planner, out, staging) as destination:
        for x_part, index_part, out_part in indexing.split_launches([x, indices, destination.layout]):
            _add_launch(planner, x_part, index_part, out_part, dim_size, dim_stride)


def _add_launch(planner: Planner, x: Layout, indices: Layout, out: Layout, dim_size: int, dim_stride: int) -> None:
    vector_size = get_vector_length(x.dtype)
    is_vectorized = all(indexing.is_vectorizable(layout, vector_size) for layout in (x, out))
    if indices.strides[-1] or dim_stride % vector_size or not is_vectorized:
        vector_size = 1
    variant = _get_variant(planner.target, vector_size * x.dtype.itemsize)
    space = indexing.bind_index_space(out, vector_size)
    planner.add_launch(
        variant,
        [ceil_div(space.total, variant["BLOCK_SIZE"])],
        x=x,
        x_strides=indexing.bind_strides(x, vector_size),
        dim_size=dim_size,
        dim_stride=dim_stride // vector_size,
        indices=indices,
        index_strides=indexing.bind_strides(indices, vector_size),
        has_int64_indices=indices.dtype == DType.INT64,
        out=OutputArgs(out, None, None, None, None),
        out_strides=indexing.bind_strides(out, vector_size),
        space=space,
    )
