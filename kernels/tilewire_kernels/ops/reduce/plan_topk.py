"""Plans topk: select each row's k largest elements, then sort them.

A row's k largest elements lie in the k groups with the largest maxima. So one memory-bound `max` pass leaves two much
smaller topk problems: one over the group maxima, and one over the elements of the selected groups.
"""

from math import isqrt

from tilewire_kernels.ops.copy.plan import plan_copy, plan_dense_copy
from tilewire_kernels.ops.reduce.arguments import MAX_RANK, ElementTransform, IndexList, OffsetCalculator, TopkInput
from tilewire_kernels.ops.reduce.passes import ReducePass
from tilewire_kernels.ops.reduce.plan_pass import plan_pass
from tilewire_kernels.ops.reduce.problem import slice_chunk, sort_by_stride, split_into_chunks
from tilewire_kernels.ops.reduce.variants import (
    FEW_WAYS,
    MANY_WAYS,
    TOPK_CANDIDATE_COUNTS,
    get_topk_merge_variant,
    get_topk_select_variant,
)
from tilewire_kernels.planning.planner import Destination, Planner, ceil_div
from tilewire_kernels.specs.dtypes import INTEGER_BY_ITEMSIZE, DType, get_accumulator_dtype
from tilewire_kernels.specs.layout import Layout, merge_dims

_MAX_SINGLE_LAUNCH_COMPARISONS = 1 << 18
_MAX_MAGNITUDE_BITS = {
    DType.FLOAT64: 0x7FF << 52,
    DType.FLOAT32: 0xFF << 23,
    DType.FLOAT16: 0x1F << 10,
    DType.BFLOAT16: 0xFF << 7,
    DType.FLOAT8_E5M2: 0x7C,
    DType.FLOAT8_E4M3: 0x7E,
}


def plan_launches(planner: Planner, x: Layout, dim: int, out: Destination, indices: Destination) -> None:
    k = out.layout.shape[dim]
    if k == 1:
        plan_pass(
            planner,
            x,
            [dim],
            ReducePass("argmax", ElementTransform(), get_accumulator_dtype(x.dtype, x.dtype), {0: out, 1: indices}),
        )
        return
    order = (*sort_by_stride(x, [axis for axis in range(x.rank) if axis != dim]), dim)
    x = x.permute(order)
    out, indices = (output._replace(layout=output.layout.permute(order)) for output in (out, indices))
    if merge_dims(_drop_last_dim(x))[0].rank > MAX_RANK:
        x = plan_dense_copy(planner, x)
    is_direct = (
        (out.layout.dtype, indices.layout.dtype, out.add, indices.add) == (x.dtype, DType.INT64, False, False)
        and out.layout.strides == indices.layout.strides
        and merge_dims(_drop_last_dim(x), _drop_last_dim(out.layout))[0].rank <= MAX_RANK
    )
    result_values, result_indices = (
        output.layout if is_direct else planner.allocate_scratch(dtype, output.layout.shape)
        for output, dtype in ((out, x.dtype), (indices, DType.INT64))
    )
    max_rows = max(planner.target.get_config("reduce.grid")["max_launch_elements"] // (MANY_WAYS * k), 1)
    for chunk in split_into_chunks(x.shape[:-1], max_rows):
        _plan_rows(planner, *(slice_chunk(layout, chunk) for layout in (x, result_values, result_indices)))
    if not is_direct:
        plan_copy(planner, result_indices, indices)
        plan_copy(planner, result_values, out)


def _plan_rows(planner: Planner, x: Layout, values: Layout, indices: Layout) -> None:
    """Plan topk along the last dimension of `x`."""
    k, size = values.shape[-1], x.shape[-1]
    is_small = x.numel * size <= _MAX_SINGLE_LAUNCH_COMPARISONS
    index_list = None if is_small or k == size else _plan_selection(planner, x, k)
    length, run_length = k if index_list else size, 1
    ways = length if is_small or length <= MANY_WAYS else MANY_WAYS
    while run_length * ways < length:
        merged_run = min(run_length * ways, k)
        full_run_count, remainder = divmod(length, run_length * ways)
        merged = planner.allocate_scratch(DType.INT64, (*x.shape[:-1], full_run_count * merged_run + min(remainder, k)))
        _plan_merge(planner, x, index_list, run_length, ways, k, merged, None)
        index_list, length, run_length, ways = merged, merged.shape[-1], merged_run, FEW_WAYS
    _plan_merge(planner, x, index_list, run_length, ways, k, indices, values)


def _plan_selection(planner: Planner, x: Layout, k: int) -> Layout | None:
    """Plan the ascending indices of each row's k largest elements. Return None if `k` exceeds a block's capacity."""
    size, step = x.get_dims()[-1]
    capacity = next((count for count in TOPK_CANDIDATE_COUNTS[2:] if count >= 8 * (k + 1)), TOPK_CANDIDATE_COUNTS[-1])
    bits = min(isqrt(size // k), capacity // (k + 1)).bit_length() - 1
    has_few_rows = x.numel // size <= planner.target.sm_count
    groups, candidates = None, size
    if size > TOPK_CANDIDATE_COUNTS[-1] or (bits >= 3 and size > TOPK_CANDIDATE_COUNTS[2 if has_few_rows else 1]):
        if bits < 1:
            return None
        grouped = x.with_dims([*x.get_dims()[:-1], (size >> bits, step << bits), (1 << bits, step)])
        maxima = _allocate_scratch_like(planner, _drop_last_dim(grouped))
        plan_pass(
            planner,
            grouped,
            [x.rank],
            ReducePass(
                "max",
                ElementTransform(),
                get_accumulator_dtype(x.dtype, x.dtype),
                {0: Destination(maxima.unsqueeze(-1))},
            ),
        )
        groups, candidates = _plan_selection(planner, maxima, k), (k + 1) << bits
        assert groups
    variant = get_topk_select_variant(
        planner.target, x.dtype.itemsize, next(n for n in TOPK_CANDIDATE_COUNTS if n >= candidates)
    )
    selected, (rows,) = planner.allocate_scratch(DType.INT64, (*x.shape[:-1], k)), merge_dims(_drop_last_dim(x))
    planner.add_launch(
        variant,
        [ceil_div(rows.numel, variant["THREADS"] // variant["LANES"])],
        x=_make_topk_input(x),
        rows=OffsetCalculator.from_layouts(rows, rows),
        groups=_make_index_list(groups, selected),
        group_bits=max(bits, 0),
        selected=IndexList(selected, k),
    )
    return selected


def _plan_merge(
    planner: Planner,
    x: Layout,
    index_list: Layout | None,
    run_length: int,
    ways: int,
    k: int,
    merged: Layout,
    values: Layout | None,
) -> None:
    variant = get_topk_merge_variant(planner.target, x.dtype.itemsize, FEW_WAYS if ways <= FEW_WAYS else MANY_WAYS)
    length = (index_list or x).shape[-1]
    planner.add_launch(
        variant,
        [ceil_div(_drop_last_dim(x).numel * length, variant["BLOCK_ENTRIES"])],
        x=_make_topk_input(x),
        rows=OffsetCalculator.from_layouts(*merge_dims(_drop_last_dim(x), _drop_last_dim(merged))),
        index_list=_make_index_list(index_list, merged),
        length=length,
        run_length=run_length,
        ways=ways,
        k=k,
        merged=merged,
        out_step=merged.strides[-1],
        is_final=values is not None,
        out=variant["out"].bind_destination(
            Destination((values or x)._replace(dtype=INTEGER_BY_ITEMSIZE[x.dtype.itemsize]))
        ),
    )


def _drop_last_dim(layout: Layout) -> Layout:
    return layout.with_dims(layout.get_dims()[:-1])


def _allocate_scratch_like(planner: Planner, layout: Layout) -> Layout:
    """Allocate a dense scratch buffer with the shape and the dimension order of `layout`."""
    order = sort_by_stride(layout, range(layout.rank))
    scratch = planner.allocate_scratch(layout.dtype, layout.permute(order).shape)
    return scratch.permute([order.index(axis) for axis in range(layout.rank)])


def _make_topk_input(x: Layout) -> TopkInput:
    unsigned = x.dtype in (DType.UINT8, DType.BOOL)
    return TopkInput(x, x.strides[-1], x.shape[-1], x.dtype.itemsize, unsigned, _MAX_MAGNITUDE_BITS.get(x.dtype, 0))


def _make_index_list(indices: Layout | None, dummy_layout: Layout) -> IndexList:
    return IndexList(indices, indices.shape[-1]) if indices else IndexList(dummy_layout, 0)
