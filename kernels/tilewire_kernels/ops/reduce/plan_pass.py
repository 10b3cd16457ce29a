"""Plans one pass: a single launch or, for few outputs, a split launch and a merge of its partial states."""

from collections.abc import Sequence

from tilewire_kernels.ops.copy.plan import plan_copy, plan_dense_copy
from tilewire_kernels.ops.reduce.arguments import MAX_RANK
from tilewire_kernels.ops.reduce.launch import OUTPUT_PARAMS, PassArgs, add_reduce_launches
from tilewire_kernels.ops.reduce.passes import ReducePass
from tilewire_kernels.ops.reduce.problem import (
    ReduceProblem,
    defer_dims,
    is_vector_aligned,
    simplify_problem,
    simplify_segmented_problem,
    slice_chunk,
    split_into_chunks,
)
from tilewire_kernels.ops.reduce.schedule import Schedule, choose_schedule
from tilewire_kernels.ops.reduce.variants import get_state_dtypes, get_variants_by_tiling, needs_range_check
from tilewire_kernels.planning.planner import Planner
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout, Shape, compute_dense_strides, merge_dims


def plan_pass(
    planner: Planner, x: Layout, dims: Sequence[int], reduce_pass: ReducePass, offsets: Layout | None = None
) -> None:
    """The outputs in `reduce_pass` have the rank of `x`."""
    target, tracks_indices = planner.target, reduce_pass.reducer == "argmax"
    problem, order = (
        simplify_segmented_problem(x, dims[0], offsets)
        if offsets
        else simplify_problem(x, dims, preserve_order=tracks_indices)
    )
    if max(merge_dims(problem.kept)[0].rank, problem.reduced.rank) > MAX_RANK:
        memory_order = [*(axis for axis in order if axis not in dims), *dims]
        copied = plan_dense_copy(planner, x.permute(memory_order))
        plan_pass(
            planner, copied.permute([memory_order.index(axis) for axis in range(x.rank)]), dims, reduce_pass, offsets
        )
        return
    outputs = {slot: out._replace(layout=out.layout.permute(order)) for slot, out in reduce_pass.outputs.items()}
    pass_args = PassArgs(
        reduce_pass._replace(outputs=outputs),
        reduce_pass.get_identity(x.dtype),
        problem.reduced.numel,
        needs_range_check(reduce_pass.reducer, x.dtype, reduce_pass.accumulator),
    )
    variants, grid = (
        get_variants_by_tiling(target, reduce_pass.reducer, x.dtype, reduce_pass.accumulator),
        target.get_config("reduce.grid"),
    )
    if x.dtype == DType.INT16 and reduce_pass.transform.square:
        variants = {"deep": variants["deep"]}  # The other tilings sum a tile in 32 bits.

    deferred: Shape = ()
    if "across" in variants and not (tracks_indices or offsets) and x.nbytes >= target.sm_count * grid["defer_bytes"]:
        problem, deferred = defer_dims(problem)
    schedule = choose_schedule(target, problem, variants)
    if deferred or schedule.splits > 1 or problem.reduced.numel > grid["max_launch_elements"]:
        _plan_merge(planner, pass_args, problem, deferred, _plan_partials(planner, pass_args, problem, schedule))
    else:
        _plan_results(planner, pass_args, problem, schedule, [x._replace(offset=0)])


def _plan_partials(planner: Planner, pass_args: PassArgs, problem: ReduceProblem, schedule: Schedule) -> list[Layout]:
    """Plan partial states of shape [splits, *kept]. Indices are 32-bit, so a large input is split into chunks."""
    chunks = list(
        split_into_chunks(problem.reduced.shape, planner.target.get_config("reduce.grid")["max_launch_elements"])
    )
    shape = (len(chunks) * schedule.splits, *problem.kept.shape)
    partials = [
        planner.allocate_scratch(dtype, shape)
        for dtype in get_state_dtypes(pass_args.reduce_pass.reducer, pass_args.reduce_pass.accumulator)
    ]
    for chunk_index, chunk in enumerate(chunks):
        first_index = sum(
            axis_range.start * step
            for axis_range, step in zip(chunk, compute_dense_strides(problem.reduced.shape), strict=True)
        )
        fields = [field.slice(0, chunk_index * schedule.splits, None) for field in partials]
        chunk_problem = problem._replace(reduced=slice_chunk(problem.reduced, chunk))
        add_reduce_launches(
            planner, pass_args, chunk_problem, schedule, [problem.kept._replace(offset=0)], {}, fields, first_index
        )
    return partials


def _plan_merge(
    planner: Planner, pass_args: PassArgs, split: ReduceProblem, deferred: Shape, partials: Sequence[Layout]
) -> None:
    problem, _ = simplify_problem(partials[0]._replace(offset=0), [0, *(axis + 1 for axis in deferred)])
    problem = problem._replace(segments=split.segments)
    variants = get_variants_by_tiling(
        planner.target, pass_args.reduce_pass.reducer, None, pass_args.reduce_pass.accumulator
    )
    schedule = choose_schedule(planner.target, problem._replace(segments=None), variants)._replace(splits=1)
    _plan_results(planner, pass_args, problem, schedule, partials)


def _plan_results(
    planner: Planner, pass_args: PassArgs, problem: ReduceProblem, schedule: Schedule, sources: Sequence[Layout]
) -> None:
    """Plan the launches that write the results, through scratch buffers if the variant cannot write the outputs."""
    outputs, variant = pass_args.reduce_pass.outputs, schedule.variant
    output_params = {slot: variant[OUTPUT_PARAMS[slot]] for slot in outputs}
    merged = merge_dims(problem.kept, *(out.layout for out in outputs.values()))
    is_direct = (
        all(output_params[slot].accepts_destination(out) for slot, out in outputs.items())
        and len({layout.strides for layout in merged[1:]}) == 1
        and merged[0].rank <= MAX_RANK
        and (variant["OUTPUT_VEC"] == 1 or all(is_vector_aligned(layout, variant["OUTPUT_VEC"]) for layout in merged))
    )
    results = {
        slot: outputs[slot].layout
        if is_direct
        else planner.allocate_scratch(DType(param.dtypes.split()[0]), problem.kept.shape)
        for slot, param in output_params.items()
    }
    add_reduce_launches(planner, pass_args, problem, schedule, sources, results)
    if not is_direct:
        for slot in reversed(results):
            plan_copy(planner, results[slot], outputs[slot])
