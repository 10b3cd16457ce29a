"""The inputs, validation and cost model of merge."""

from tilewire_kernels.errors import SpecError
from tilewire_kernels.specs.checks import check_dtype
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.operation import InputSpec, Layouts, Operation, Options, OutputSpec

PART_DTYPES = (DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32)
_MAX_COUNT = 1 << 30


def _infer_outputs(inputs: Layouts, options: Options) -> dict[str, OutputSpec]:
    parts, lse = inputs["parts"], inputs["lse"]
    check_dtype("parts", parts, PART_DTYPES)
    check_dtype("lse", lse, PART_DTYPES)
    if parts.rank < 2:
        raise SpecError("parts", f"got shape {list(parts.shape)}; stack the shards' results as [S, ..., Dv]")
    if lse.shape != parts.shape[:-1]:
        raise SpecError("lse", f"got shape {list(lse.shape)}; these parts need {list(parts.shape[:-1])}")
    if max(lse.numel, parts.shape[-1] << 10) > _MAX_COUNT:
        raise SpecError("parts", f"got shape {list(parts.shape)}; the maximum is 2^30 rows of 2^20 elements")
    return {
        "out": OutputSpec(parts.shape[1:], parts.dtype),
        "lse": OutputSpec(lse.shape[1:], DType.FLOAT32, follows_out_dtype=False),
    }


OPERATION = Operation(
    name="merge",
    summary="Combine attention over several shards of the keys into attention over all of them.",
    inputs={"parts": InputSpec("each shard's `out`, [S, ..., Dv]"), "lse": InputSpec("each shard's `lse`, [S, ...]")},
    options=Options,
    infer_outputs=_infer_outputs,
    count_flops=lambda inputs, options: 2 * inputs["parts"].numel,
    # A GPU program is at least one tile wide, and reads its rows' shards one after another.
    estimate_overhead=lambda inputs, options: (inputs["lse"].numel << 10) + (inputs["lse"].shape[0] << 21),
)
