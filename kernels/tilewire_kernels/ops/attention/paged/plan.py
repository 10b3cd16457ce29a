"""Plans an append to the pages, and the attention that follows it.

Besides the inputs of attention, there are `lengths` [B] and `table` [B, page_count] of page addresses. `runs` lists the
destinations of the new tokens.
"""

from tilewire_kernels.ops.attention.arguments import PAGE_TOKENS, AppendArgs, PageTableArgs, Strides
from tilewire_kernels.ops.attention.paged import variants
from tilewire_kernels.ops.attention.paged.format import PagedOptions, new_tokens
from tilewire_kernels.ops.attention.plan import plan_problem, select_in_place_variant
from tilewire_kernels.ops.attention.problem import Problem
from tilewire_kernels.ops.attention.shapes import check_sizes, view_qkv
from tilewire_kernels.planning.arguments import FastDivmod
from tilewire_kernels.planning.planner import Destinations, Planner, ceil_div
from tilewire_kernels.specs.dtypes import INTEGER_BY_ITEMSIZE, DType
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import Layouts


def _get_kv_layouts(options: PagedOptions) -> tuple[Layout, Layout]:
    """Return the layouts of K and V within a page. Each may have an offset."""
    return options.format.get_kv_layouts(options.layer)


def plan_launches(planner: Planner, inputs: Layouts, options: PagedOptions, outputs: Destinations) -> None:
    if "runs" in outputs:
        _plan_append(planner, inputs, options, outputs["runs"].layout)
    if outputs["out"].layout.numel:
        _plan_attention(planner, inputs, options, outputs)


def _plan_attention(planner: Planner, inputs: Layouts, options: PagedOptions, outputs: Destinations) -> None:
    table = inputs["table"]
    sequence_count, page_count = table.shape
    padded_inputs = options.format.as_inputs(inputs, options, sequence_count, page_count * PAGE_TOKENS)
    kv_layouts = _get_kv_layouts(options)
    k, v = (
        page_layout._replace(offset=0, slot=table.slot).broadcast((sequence_count, *page_layout.shape))
        for page_layout in kv_layouts
    )
    pages = PageTableArgs(table, page_count, kv_layouts[0].offset, kv_layouts[1].offset)
    problem = Problem(
        padded_inputs,
        options,
        check_sizes(padded_inputs, options),
        view_qkv(padded_inputs, options)[0],
        k,
        v,
        pages,
        options.even,
    )
    if not select_in_place_variant(problem):
        k, v = (_plan_gather(planner, inputs, page_layout) for page_layout in kv_layouts)
        problem = problem._replace(k=k, v=v, pages=None)
    plan_problem(planner, problem, outputs)


def _plan_append(planner: Planner, inputs: Layouts, options: PagedOptions, runs: Layout) -> None:
    k, v = new_tokens(inputs, options)
    stored_dtype, kv_layouts = options.format.dtype, _get_kv_layouts(options)
    if k.dtype == stored_dtype:
        stored_dtype = INTEGER_BY_ITEMSIZE[stored_dtype.itemsize]
        k, v = k._replace(dtype=stored_dtype), v._replace(dtype=stored_dtype)
    variant = variants.get_append_variant(planner.target, k.dtype, stored_dtype)
    _, head_count, new_token_count, _ = k.shape
    tensors = zip("kv", (k, v), kv_layouts, (options.k_scale, options.v_scale), strict=True)
    planner.add_launch(
        variant,
        [runs.shape[0] * head_count, ceil_div(min(new_token_count, PAGE_TOKENS), variant["BLOCK_TOKENS"])],
        runs=runs,
        **{
            name: AppendArgs(
                tokens,
                Strides.from_layout(tokens),
                tokens.strides[3],
                tokens.shape[3],
                page_layout.shape[2],
                page_layout.offset,
                scale,
            )
            for name, tokens, page_layout, scale in tensors
        },
        head_count=FastDivmod.from_divisor(head_count),
        new_token_count=FastDivmod.from_divisor(new_token_count),
    )


def _plan_gather(planner: Planner, inputs: Layouts, page_layout: Layout) -> Layout:
    """Plan a copy of K or V, which has `page_layout` within each page, to a dense tensor."""
    (sequence_count, page_count), (head_count, _, head_dim) = inputs["table"].shape, page_layout.shape
    gathered, itemsize = (
        planner.allocate_scratch(page_layout.dtype, (sequence_count, head_count, page_count * PAGE_TOKENS, head_dim)),
        page_layout.dtype.itemsize,
    )
    planner.add_launch(
        variants.GATHER,
        [sequence_count * head_count * page_count],
        pages=PageTableArgs(inputs["table"], page_count, k_offset=page_layout.offset * itemsize, v_offset=0),
        lengths=inputs["lengths"],
        out=Layout(DType.UINT8, (gathered.nbytes,), (1,), gathered.offset * itemsize, gathered.slot),
        row_bytes=head_dim * itemsize,
        head_count=head_count,
        page_count=page_count,
    )
    return gathered
