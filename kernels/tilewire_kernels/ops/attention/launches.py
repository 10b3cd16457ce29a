"""Plans the launch of the Hopper or the portable kernel: its arguments, and the copies or merge after it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tilewire_kernels.ops.attention import variants
from tilewire_kernels.ops.attention.arguments import (
    MASK_VECTOR,
    MAX_RECOMPUTE_BLOCK,
    OUT_VECTOR,
    WARPGROUP_ROWS,
    EpilogueArgs,
    MaskArgs,
    Operand,
    OutputRows,
    ScoreModArgs,
    Strides,
    TensorArgs,
)
from tilewire_kernels.ops.attention.problem import Problem, round_up
from tilewire_kernels.ops.attention.shapes import to_heads_first
from tilewire_kernels.ops.attention.tiling import Tiling, make_dummy_pointer
from tilewire_kernels.ops.attention.variants import VariantKey
from tilewire_kernels.ops.copy.plan import plan_as_dense, plan_copy, plan_staged_output
from tilewire_kernels.ops.merge.plan import plan_merge
from tilewire_kernels.planning.arguments import FastDivmod
from tilewire_kernels.planning.planner import Destination, Destinations, Planner
from tilewire_kernels.planning.variant import Variant
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout

_KernelOutputs = tuple[Layout, Layout | None, Layout | None]  # `out`, `lse` and `row_sums`


def get_hopper_tiling(problem: Problem, variant: Variant) -> Tiling:
    return Tiling(problem, variant["NUM_WARPGROUPS"] * WARPGROUP_ROWS, variant["k_desc"].block[2], packed_head_count=1)


def get_kv_descriptors(problem: Problem) -> dict[str, Layout]:
    return {
        name: problem.view_by_sequence(tensor, "cu_seqlens_k")
        for name, tensor in (("k_desc", problem.k), ("v_desc", problem.v))
    }


def plan_hopper_launch(planner: Planner, problem: Problem, variant: Variant, outputs: Destinations) -> None:
    tiling = get_hopper_tiling(problem, variant)
    is_writable = variant.accepts({"out_desc": _view_row_windows(problem, outputs["out"].layout)})
    with _plan_unsplit_outputs(planner, problem, is_writable, outputs) as (out, lse, _):
        planner.add_launch(
            variant,
            [min(tiling.tile_count, planner.target.sm_count)],
            q_desc=problem.q,
            **get_kv_descriptors(problem),
            out_desc=_view_row_windows(problem, out),
            tensors=_bind_tensors(problem, variant, _plan_mask_args(planner, problem, tiling.block_n), out),
            score_args=_plan_score_args(planner, problem, variant["score_args"]),
            epilogue_args=_plan_epilogue_args(planner, problem, lse),
            scheduler=tiling.plan_scheduler_args(planner),
            group_size=FastDivmod.from_divisor(problem.sizes.group_size),
        )


def _view_row_windows(problem: Problem, out: Layout) -> Layout:
    """View `out` as [B, H, stop, WARPGROUP_ROWS, head_dim]: for each row `stop`, the rows before it.

    TMA clips a store only at the end of a dimension. A partial block is stored so that it overhangs its window, and so
    does not overwrite the next packed sequence.
    """
    batch, heads, (length, stride), (head_dim, step) = to_heads_first(
        out, "q", problem.inputs, problem.options
    ).get_dims()
    dims = [batch, heads, (length + 1, stride), (WARPGROUP_ROWS, stride), (round_up(head_dim, OUT_VECTOR), step)]
    return out.with_dims(dims)._replace(offset=out.offset - WARPGROUP_ROWS * stride)


def plan_portable_launch(planner: Planner, problem: Problem, key: VariantKey, outputs: Destinations) -> None:
    variant = variants.get_portable_variant(planner.target, key)
    tiling = Tiling(problem, variant["BLOCK_M"], variant["BLOCK_N"], packed_head_count=problem.sizes.group_size)
    split_count = tiling.count_splits(
        planner.target.sm_count * planner.target.get_config(key.tuning_entry)["PROGRAMS_PER_SM"]
    )
    is_writable = variant["tensors"].out.accepts_destination(outputs["out"])
    kernel_outputs = (
        _plan_split_outputs(planner, problem, split_count, outputs)
        if split_count > 1
        else _plan_unsplit_outputs(planner, problem, is_writable, outputs)
    )
    with kernel_outputs as (out, lse, row_sums):
        mask = _plan_mask_args(planner, problem, tiling.block_n)
        common_args = {
            "score_args": _plan_score_args(planner, problem, variant["score_args"]),
            "epilogue_args": _plan_epilogue_args(planner, problem, lse, row_sums),
            "scheduler": tiling.plan_scheduler_args(planner, split_count),
        }
        # If `v_head_dim` exceeds HEAD_DIM (at most 512), launch once per HEAD_DIM columns of V.
        for start in range(0, problem.sizes.v_head_dim, variant["HEAD_DIM"]):
            column_problem = problem._replace(v=problem.v.slice(3, start, start + variant["HEAD_DIM"]))
            planner.add_launch(
                variant,
                [tiling.tile_count, split_count],
                **(get_kv_descriptors(column_problem) if variant["USE_TMA"] else {}),
                tensors=_bind_tensors(column_problem, variant, mask, out, start),
                **common_args,
            )


def _bind_tensors(problem: Problem, variant: Variant, mask: MaskArgs, out: Layout, start: int = 0) -> TensorArgs:
    """Return the pointer arguments. `problem.v` holds the columns of V, and so of `out`, from `start` on."""
    param, columns = variant["tensors"], out.slice(-1, start, start + problem.v.shape[3])
    return TensorArgs(
        Operand.from_layout(problem.view_by_sequence(problem.q, "cu_seqlens_q")),
        Operand.from_layout(problem.view_by_sequence(problem.k, "cu_seqlens_k")),
        Operand.from_layout(problem.view_by_sequence(problem.v, "cu_seqlens_k")),
        pages=problem.pages and problem.pages._replace(v_offset=problem.pages.v_offset + start),
        mask=param.mask and mask,
        out=param.out.bind_destination(Destination(columns)),
        out_rows=OutputRows(
            Strides.from_layout(problem.view_output(columns)),
            round_up(columns.shape[-1], OUT_VECTOR),
            split_stride=out.numel // out.shape[-1] * round_up(out.shape[-1], OUT_VECTOR),
        ),
    )


def _allocate_padded_scratch(planner: Planner, dtype: DType, shape: tuple[int, ...]) -> Layout:
    """Allocate scratch memory with each row padded to whole vectors."""
    return planner.allocate_scratch(dtype, (*shape[:-1], round_up(shape[-1], OUT_VECTOR))).slice(-1, 0, shape[-1])


@contextmanager
def _plan_unsplit_outputs(
    planner: Planner, problem: Problem, is_writable: bool, outputs: Destinations
) -> Iterator[_KernelOutputs]:
    """Yield the kernel's `out` and `lse`: the outputs if it can write them, or else scratch memory that is copied."""
    out, lse = outputs["out"], outputs.get("lse")
    vector_multiples = out.layout.shape[-1], *Strides.from_layout(problem.view_output(out.layout))
    is_writable = is_writable and out.layout.rows_aligned and not any(count % OUT_VECTOR for count in vector_multiples)
    dtype = problem.q.dtype if accepts_query_dtype(problem, out) else DType.FLOAT32
    with ExitStack() as stack:
        staging = None if is_writable else _allocate_padded_scratch(planner, dtype, out.layout.shape)
        out = stack.enter_context(plan_staged_output(planner, out, staging))
        if lse and (lse.add or lse.layout.dtype != DType.FLOAT32):
            lse = stack.enter_context(
                plan_staged_output(planner, lse, planner.allocate_scratch(DType.FLOAT32, lse.layout.shape))
            )
        yield out.layout, lse.layout if lse else None, None


def accepts_query_dtype(problem: Problem, out: Destination) -> bool:
    """Return whether `out` takes a result in the dtype of q, with no second rounding."""
    return out.layout.dtype == problem.q.dtype and not out.add


@contextmanager
def _plan_split_outputs(
    planner: Planner, problem: Problem, split_count: int, outputs: Destinations
) -> Iterator[_KernelOutputs]:
    """Yield the first split's partial output, row maxima and row sums, and then plan the merge of all splits."""
    shape = (split_count, *outputs["out"].layout.shape)
    parts = _allocate_padded_scratch(planner, DType.FLOAT32, shape)
    row_maxima, row_sums = (planner.allocate_scratch(DType.FLOAT32, shape[:-1]) for _ in range(2))
    yield _get_first_split(parts), _get_first_split(row_maxima), _get_first_split(row_sums)
    plan_merge(planner, parts, row_maxima, row_sums, outputs)


def _get_first_split(stack: Layout) -> Layout:
    return stack.with_dims(stack.get_dims()[1:])


def _plan_score_args(planner: Planner, problem: Problem, param: ScoreModArgs) -> ScoreModArgs:
    scale, cap = problem.options.get_score_scale(problem.sizes.head_dim), problem.options.softcap
    factor = cap or scale
    return param._replace(
        has_softcap=bool(cap),
        softcap_scale=scale / cap if cap else 0.0,
        multiplier=factor,
        has_alibi="alibi_slopes" in problem.inputs,
        slopes=_plan_head_vector(planner, problem, "alibi_slopes"),
        softmax_scale=1.0 if param.has_multiplier else factor,
    )


def _plan_mask_args(planner: Planner, problem: Problem, block_n: int) -> MaskArgs:
    if not (mask := problem.inputs.get("mask")) or not mask.numel:
        return MaskArgs(problem.q, 0, Strides(0, 0, 0), 0, 0)
    dims = [(1, 0)] * (4 - mask.rank) + [(size if stride else min(size, 1), stride) for size, stride in mask.get_dims()]
    varies_by_key = dims[3][0] != 1
    rows = mask.with_dims(dims if varies_by_key else [*dims[:3], (max(block_n, MAX_RECOMPUTE_BLOCK), 0)])
    dtype = rows.dtype if rows.dtype in (DType.BOOL, problem.q.dtype) else DType.FLOAT32
    row_length = round_up(rows.shape[3], MASK_VECTOR)
    is_usable = (
        rows.dtype == dtype and rows.rows_aligned and not any(n % MASK_VECTOR for n in Strides.from_layout(rows))
    )
    if not is_usable or row_length != rows.shape[3]:
        padded = planner.allocate_scratch(dtype, (*rows.shape[:3], row_length))
        plan_copy(planner, rows, Destination(padded.slice(3, 0, rows.shape[3])))
        rows = padded
    return MaskArgs(rows, dtype.itemsize, Strides.from_layout(rows), row_length, varies_by_key)


def _plan_epilogue_args(
    planner: Planner, problem: Problem, lse: Layout | None, row_sums: Layout | None = None
) -> EpilogueArgs:
    """`lse` and `row_sums` are laid out like the input q. With `row_sums`, both are those of the first split."""
    dummy_pointer = make_dummy_pointer(problem, DType.FLOAT32)
    return EpilogueArgs(
        v_scale=problem.options.v_scale,
        has_sinks="sinks" in problem.inputs,
        sinks=_plan_head_vector(planner, problem, "sinks"),
        has_lse=lse is not None,
        lse=lse or dummy_pointer,
        lse_strides=Strides.from_layout(problem.view_output(lse.unsqueeze(-1))) if lse else Strides(0, 0, 0),
        split_rows=row_sums.numel if row_sums else 0,
        row_sums=row_sums or dummy_pointer,
    )


def _plan_head_vector(planner: Planner, problem: Problem, name: str) -> Layout:
    return plan_as_dense(planner, problem.inputs.get(name) or make_dummy_pointer(problem, DType.FLOAT32), DType.FLOAT32)
