"""Plans a merge, as an operation of its own or after split-KV attention."""

from collections.abc import Iterator

from tilewire_kernels.ops.copy.plan import plan_as_dense, plan_dense_copy, plan_staged_output
from tilewire_kernels.ops.merge.spec import PART_DTYPES
from tilewire_kernels.planning.arguments import OutputArgs
from tilewire_kernels.planning.planner import Destination, Destinations, Planner, ceil_div
from tilewire_kernels.planning.target import Target
from tilewire_kernels.planning.variant import I32, I64, Int, Pointer, Variant
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import ALIGNMENT, Layout
from tilewire_kernels.specs.operation import Layouts, Options

_VECTOR_LENGTH = 8
_MANY_SPLITS_THRESHOLD = 9


def plan_launches(planner: Planner, inputs: Layouts, options: Options, outputs: Destinations) -> None:
    plan_merge(planner, inputs["parts"], plan_as_dense(planner, inputs["lse"], DType.FLOAT32), None, outputs)


def list_variants(target: Target) -> Iterator[Variant]:
    yield from (_get_variant(target, entry, DType.FLOAT32, True) for entry in ("few_splits", "many_splits"))
    for dtype in PART_DTYPES:
        yield from (_get_variant(target, "rows", dtype, aligned) for aligned in (True, False))


def _get_variant(target: Target, entry: str, dtype: DType, aligned: bool) -> Variant:
    config = target.get_config(f"merge.{entry}")
    align, multiple = (ALIGNMENT, _VECTOR_LENGTH) if aligned else (1, 1)
    return Variant.from_arguments(
        "merge.kernels.shards:merge_shards",
        parts=Pointer(dtype, align),
        shard_stride=Int(64, multiple),
        row_stride=Int(64, multiple),
        lse=Pointer(DType.FLOAT32),
        row_sums=Pointer(DType.FLOAT32),
        has_row_sums=I32,
        out=OutputArgs.declare_param(PART_DTYPES, align=align),
        out_lse=Pointer(DType.FLOAT32),
        shard_count=I32,
        row_count=I64,
        head_dim=Int(32, multiple),
        DTYPE=dtype,
        USE_PDL=config.get("launch_pdl", False),
        **config,
    )


def plan_merge(planner: Planner, parts: Layout, lse: Layout, row_sums: Layout | None, outputs: Destinations) -> None:
    """`lse` and `row_sums` are dense float32. `outputs` need not include `lse`."""
    out = outputs["out"]
    out_lse = outputs.get("lse") or Destination(planner.allocate_scratch(DType.FLOAT32, lse.shape[1:]))
    shard_count, row_count, head_dim = parts.shape[0], out_lse.layout.numel, parts.shape[-1]
    flat = parts.reshape((shard_count, row_count, head_dim))
    if flat is None or (head_dim > 1 and flat.strides[2] != 1):
        flat = plan_dense_copy(planner, parts).with_dims(
            [(shard_count, row_count * head_dim), (row_count, head_dim), (head_dim, 1)]
        )
    with (
        plan_staged_output(planner, out, _allocate_staging(planner, out, PART_DTYPES)) as out_destination,
        plan_staged_output(planner, out_lse, _allocate_staging(planner, out_lse, (DType.FLOAT32,))) as lse_destination,
    ):
        shard_stride, row_stride = (stride if size > 1 else 0 for size, stride in flat.get_dims()[:2])
        values = {"parts": flat, "shard_stride": shard_stride, "row_stride": row_stride, "head_dim": head_dim}
        values["out"] = OutputArgs.declare_param(PART_DTYPES).bind_destination(out_destination)
        choices = (
            [("many_splits" if shard_count >= _MANY_SPLITS_THRESHOLD else "few_splits", DType.FLOAT32, True)]
            if row_sums
            else []
        )
        choices += [("rows", flat.dtype, True), ("rows", flat.dtype, False)]
        variant = next(v for v in (_get_variant(planner.target, *choice) for choice in choices) if v.accepts(values))
        planner.add_launch(
            variant,
            [ceil_div(row_count, variant["BLOCK_M"]), ceil_div(max(head_dim, 1), variant["BLOCK_D"])],
            lse=lse,
            row_sums=row_sums or lse,
            has_row_sums=row_sums is not None,
            out_lse=lse_destination.layout,
            shard_count=shard_count,
            row_count=row_count,
            **values,
        )


def _allocate_staging(planner: Planner, out: Destination, dtypes: tuple[DType, ...]) -> Layout | None:
    is_direct = out.layout.is_dense and out.layout.dtype in dtypes and not out.add
    return None if is_direct else planner.allocate_scratch(DType.FLOAT32, out.layout.shape)
