"""Selects the kernels for a matmul."""

from collections.abc import Iterable, Iterator
from math import gcd, prod
from typing import Any, NamedTuple

from tilewire_kernels.ops.copy.plan import plan_dense_copy, plan_staged_output
from tilewire_kernels.ops.matmul import variants
from tilewire_kernels.ops.matmul.arguments import BIAS_ACCUMULATOR_DTYPE, BIAS_INPUT_DTYPE, NO_BIAS, MatrixArgs
from tilewire_kernels.ops.matmul.dequantize import plan as dequantize_plan
from tilewire_kernels.ops.matmul.spec import MAX_DIM_SIZE, MIN_TILE_ROWS, MatmulOptions
from tilewire_kernels.ops.matmul.variants import list_variants
from tilewire_kernels.ops.reduce import plan as reduce_plan
from tilewire_kernels.ops.reduce.spec import ReduceOptions
from tilewire_kernels.planning.arguments import FastDivmod
from tilewire_kernels.planning.planner import Destination, Destinations, Planner, ceil_div
from tilewire_kernels.planning.target import Target
from tilewire_kernels.planning.variant import Variant
from tilewire_kernels.specs.dtypes import HALF_DTYPES, DType, get_accumulator_dtype
from tilewire_kernels.specs.layout import Layout, merge_dims
from tilewire_kernels.specs.operation import Layouts

__all__ = ["list_variants", "plan_launches"]


class MatmulProblem(NamedTuple):
    """A matmul in canonical form: every tensor has the same two batch dimensions."""

    a: Layout
    b: Layout
    bias: Layout | None
    out: Destination

    @classmethod
    def canonicalize(cls, a: Layout, b: Layout, bias: Layout | None, out: Destination) -> "MatmulProblem | None":
        """Return None if the strides keep the batch dimensions from merging into two, or a few rows into full tiles."""
        *batch, m, n = out.layout.shape
        tensors = [a.broadcast((*batch, *a.shape[-2:])), b.broadcast((*batch, *b.shape[-2:])), out.layout]
        tensors += [bias.broadcast((*batch, m, n))] if bias else []
        merged = merge_dims(*(tensor.with_dims(tensor.get_dims()[:-2]) for tensor in tensors))
        if merged[0].rank > 2:
            return None
        needs_folding = b.rank == 2 and m < MIN_TILE_ROWS and prod(batch) * m <= MAX_DIM_SIZE
        a, b, result, *biases = (
            tensor.with_dims([(1, 0), (1, 0), *batch_layout.get_dims(), *tensor.get_dims()[-2:]][-4:])
            for tensor, batch_layout in zip(tensors, merged, strict=True)
        )
        problem = cls(a, b, biases[0] if biases else None, Destination(result, out.add))._fold_batch_into_rows()
        return None if needs_folding and problem.batch_size > 1 else problem

    def _fold_batch_into_rows(self) -> "MatmulProblem":
        """If the inner batch dimension shares one `b`, merge it into M, so that `b` is read only once."""
        outer, inner, m, _ = self.a.shape
        a, bias, out = (
            tensor and tensor.reshape((outer, 1, inner * m, tensor.shape[-1]))
            for tensor in (self.a, self.bias, self.out.layout)
        )
        if self.b.strides[1] or not a or not out or (self.bias and not bias) or inner * m > MAX_DIM_SIZE:
            return self
        return MatmulProblem(a, self.b.slice(1, 0, 1), bias, Destination(out, self.out.add))

    @property
    def batch_size(self) -> int:
        return prod(self.out.layout.shape[:2])

    def bind_operands(self) -> dict[str, Any]:
        """Return the values of the kernel arguments `a`, `b`, `m` and `n`."""
        a, b = MatrixArgs.from_layout(self.a), MatrixArgs.from_layout(self.b)
        return {"a": a, "b": b, "m": self.a.shape[-2], "n": self.b.shape[-1]}

    def bind_epilogue(self, variant: Variant) -> dict[str, Any]:
        """Return the values of the kernel arguments `bias`, `bias_kind`, `output` and `out`."""
        bias, bias_kind = MatrixArgs(self.out.layout, 0, 0, 0, 0), NO_BIAS
        if self.bias:
            bias = MatrixArgs.from_layout(self.bias)
            bias_kind = BIAS_INPUT_DTYPE if self.bias.dtype == self.a.dtype else BIAS_ACCUMULATOR_DTYPE
        output = variant["output"].bind_destination(self.out)
        return {"bias": bias, "bias_kind": bias_kind, "output": output, "out": MatrixArgs.from_layout(self.out.layout)}


def plan_launches(planner: Planner, inputs: Layouts, options: MatmulOptions, outputs: Destinations) -> None:
    """The internal input `product` is the result of BLAS on dequantized weights; only the int4 fallback runs on it."""
    a, b, out = inputs["a"], inputs["b"], Destination(inputs["product"]) if "product" in inputs else outputs["out"]
    shape, accumulator = out.layout.shape, get_accumulator_dtype(a.dtype)
    bias, scales = (_cast_for_kernel(planner, inputs.get(name), a.dtype) for name in ("bias", "b_scales"))
    if MatmulProblem.canonicalize(a, b, bias, Destination(Layout.dense(accumulator, shape))) is None:
        # Batch dimensions always merge once they are materialized.
        a, b = (x if x.rank == 2 else plan_dense_copy(planner, x.broadcast(shape[:-2] + x.shape[-2:])) for x in (a, b))
        bias = bias and plan_dense_copy(planner, bias.broadcast(shape))
    # The int4 fallback overwrites tiles of the product, so it must run before the product is added to `out`.
    may_fall_back = scales and a.dtype == DType.FLOAT16
    is_direct = variants.declare_output(a.dtype, can_add=not may_fall_back).accepts_destination(out)
    is_direct = is_direct and MatmulProblem.canonicalize(a, b, bias, out) is not None
    with plan_staged_output(planner, out, None if is_direct else planner.allocate_scratch(accumulator, shape)) as out:
        problem = MatmulProblem.canonicalize(a, b, bias, out)
        assert problem
        if not scales:
            _launch_dense(planner, problem)
        elif not _launch_fused_int4(
            planner, problem, scales, group_size := options.get_group_size(a.shape[-1], scales.shape[0])
        ):
            if "product" not in inputs:
                weights = planner.allocate_scratch(a.dtype, (a.shape[-1], b.shape[-1]))
                dequantize_plan.plan_launches(
                    planner, {"b": b, "b_scales": scales}, options, {"out": Destination(weights)}
                )
                _launch_dense(planner, problem._replace(b=weights.broadcast((1, 1, *weights.shape))))
            if may_fall_back:
                fallback = variants.get_int4_fallback_variant(planner.target, scales.dtype)
                _launch_first(
                    planner, problem, [fallback], scales=MatrixArgs.from_layout(scales), group_size=group_size
                )


def _cast_for_kernel(planner: Planner, tensor: Layout | None, dtype: DType) -> Layout | None:
    """Cast a bias or scales to the accumulator's dtype, unless it already has that dtype or the inputs' `dtype`."""
    accumulator = get_accumulator_dtype(dtype)
    return (
        plan_dense_copy(planner, tensor, accumulator) if tensor and tensor.dtype not in (dtype, accumulator) else tensor
    )


def _launch_dense(planner: Planner, problem: MatmulProblem) -> None:
    """One program would take minutes over a very long K, so that is split into a batch of products, then summed."""
    config, k = planner.target.get_config("matmul.split_k"), problem.a.shape[-1]
    if k <= config["max_unsplit_k"]:
        _launch_first(planner, problem, _list_dense_variants(planner.target, problem))
        return
    split_count, tail_start = k // config["chunk_k"], k - k % config["chunk_k"]
    partials = planner.allocate_scratch(
        get_accumulator_dtype(problem.a.dtype), (split_count + 1, *problem.out.layout.shape)
    )
    chunks, tail = {}, {"bias": problem.bias} if problem.bias else {}
    for name, x, axis in ("a", problem.a, 3), ("b", problem.b, 2):
        chunk_dims = x.slice(axis, 0, config["chunk_k"]).get_dims()
        chunks[name] = x.with_dims([(split_count, config["chunk_k"] * x.strides[axis]), *chunk_dims])
        tail[name] = x.slice(axis, tail_start, None)
    plan_launches(planner, chunks, MatmulOptions(), {"out": Destination(partials.slice(0, 1, None))})
    plan_launches(planner, tail, MatmulOptions(), {"out": Destination(partials.slice(0, 0, 1))})
    reduce_plan.plan_launches(planner, {"x": partials}, ReduceOptions(dims=(0,)), {"out": problem.out})


def _launch_first(planner: Planner, problem: MatmulProblem, candidates: Iterable[Variant], **values: Any) -> None:
    """Launch the first variant of `matmul_dense` among `candidates` that accepts the problem."""
    values |= problem.bind_operands() | {"inner_batch_size": problem.a.shape[1], "k": problem.a.shape[-1]}
    variant = next(variant for variant in candidates if variant.accepts(values | problem.bind_epilogue(variant)))
    planner.add_launch(variant, [_count_tiles(problem, variant)], **values, **problem.bind_epilogue(variant))


def _list_dense_variants(target: Target, problem: MatmulProblem) -> Iterator[Variant]:
    """Yield candidate variants, fastest first. The last one accepts any layout."""
    dtype = problem.a.dtype
    if dtype in HALF_DTYPES:
        *larger, smallest = variants.ALIGNED_TUNING_ENTRIES
        entry = next((entry for entry in larger if _saturates_gpu(target, problem, entry)), smallest)
        yield from (variants.get_aligned_variant(target, dtype, column_major, entry) for column_major in (False, True))
    if dtype != DType.FLOAT64:
        yield from (variants.get_full_epilogue_variant(target, dtype, column_major) for column_major in (False, True))
    yield variants.get_strided_variant(target, dtype)


def _saturates_gpu(target: Target, problem: MatmulProblem, entry: str) -> bool:
    """Whether the tiles of `entry` are at least half full along M and N, and numerous enough to occupy most SMs."""
    (*_, m, n), variant = problem.out.layout.shape, variants.get_aligned_variant(target, problem.a.dtype, False, entry)
    half_full = 2 * m > variant["BLOCK_M"] and 2 * n >= variant["BLOCK_N"]
    return half_full and _count_tiles(problem, variant) * 4 >= target.sm_count * 3


def _count_tiles(problem: MatmulProblem, variant: Variant) -> int:
    *_, m, n = problem.out.layout.shape
    return problem.batch_size * ceil_div(m, variant["BLOCK_M"]) * ceil_div(n, variant["BLOCK_N"])


def _launch_fused_int4(planner: Planner, problem: MatmulProblem, scales: Layout, group_size: int) -> bool:
    """Dequantize in registers. Return False, without adding a launch, if dequantizing to memory is better."""
    target, dtype, (*_, m, k), n = planner.target, problem.a.dtype, problem.a.shape, problem.b.shape[-1]
    if dtype not in HALF_DTYPES or problem.batch_size > 1 or not k or m > target.get_config("matmul.int4")["max_rows"]:
        return False
    values = problem.bind_operands() | {"scales": MatrixArgs.from_layout(scales)}
    # BLOCK_K must divide every group, including a shorter last one.
    entry = _select_int4_entry(target, m, gcd(group_size, k))
    variant = variants.get_int4_variant(target, dtype, scales.dtype, entry)
    if gcd(group_size, k) % variant["BLOCK_K"] or not variant.accepts(values):
        return False

    reduce_variant = variants.get_reduce_splits_variant(target, dtype)
    col_tile_count, row_tile_count, step_count = (
        ceil_div(n, variant["BLOCK_N"]),
        ceil_div(m, variant["BLOCK_M"]),
        k // variant["BLOCK_K"],
    )
    max_programs = target.sm_count * target.get_config(f"matmul.{entry}")["programs_per_sm"]
    max_splits = min(max(max_programs // (col_tile_count * row_tile_count), 1), reduce_variant["MAX_SPLITS"])
    steps_per_split = ceil_div(step_count, max_splits)
    split_count = ceil_div(step_count, steps_per_split)
    partials = planner.allocate_scratch(DType.FLOAT32, (split_count, m, n))
    planner.add_launch(
        variant,
        [col_tile_count, row_tile_count, split_count],
        **values,
        step_count=step_count,
        steps_per_split=steps_per_split,
        steps_per_group=FastDivmod.from_divisor(group_size // variant["BLOCK_K"]),
        partials=partials,
    )
    planner.add_launch(
        reduce_variant,
        [ceil_div(n, reduce_variant["BLOCK_N"]), m],
        partials=partials,
        **problem.bind_epilogue(reduce_variant),
        split_count=split_count,
        m=m,
        n=n,
    )
    return True


def _select_int4_entry(target: Target, m: int, group_size: int) -> str:
    *row_entries, small_group_entry = variants.INT4_TUNING_ENTRIES
    entry = next(
        (entry for entry in row_entries if m <= target.get_config(f"matmul.{entry}")["BLOCK_M"]), row_entries[-1]
    )
    return small_group_entry if group_size % target.get_config(f"matmul.{entry}")["BLOCK_K"] else entry
