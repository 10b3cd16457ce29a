"""The inputs, validation and cost model of sample."""

from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops.norm.spec import ROW_DTYPES
from tilewire_kernels.specs.checks import check_dtype
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.operation import IndexValues, InputSpec, Layouts, Operation, Options, OutputSpec

PARAMETER_DTYPES = {"temperature": DType.FLOAT32, "top_k": DType.INT64, "top_p": DType.FLOAT32, "seed": DType.INT64}
"""The per-row parameters, and the dtypes that every backend casts them to."""


def _infer_outputs(inputs: Layouts, options: Options) -> dict[str, OutputSpec]:
    logits = inputs["logits"]
    check_dtype("logits", logits, ROW_DTYPES)
    if logits.rank != 2 or (logits.shape[0] and not logits.shape[1]):
        raise SpecError("logits", f"got shape {list(logits.shape)}; give [B, V], with V of at least 1")
    for name in PARAMETER_DTYPES:
        if name in inputs and not inputs[name].broadcasts_to(logits.shape[:1]):
            raise SpecError(
                name, f"got shape {list(inputs[name].shape)}; give one number, or one per row: [{logits.shape[0]}]"
            )
    return {"out": OutputSpec(logits.shape[:1], DType.INT64)}


def _check_indices(inputs: Layouts, options: Options, values: IndexValues) -> None:
    if "top_k" in values and (top_k := values["top_k"].min(initial=0)) < 0:
        raise SpecError("top_k", f"got {top_k}; give a positive count, or 0 to keep every token")


def _estimate_overhead(inputs: Layouts, options: Options) -> int:
    """One GPU program reads a row's tiles sequentially, up to 64 times for each filter. The CPU sorts the row."""
    logits, pass_count = inputs["logits"], 4 + 64 * len(inputs.keys() & {"top_k", "top_p"})
    return pass_count * ((logits.shape[0] << 15) + (logits.shape[1] << 10) + (logits.numel << 6)) if logits.numel else 0


OPERATION = Operation(
    name="sample",
    summary="Draw one token from each row of logits, with temperature, top-k and top-p.",
    inputs={
        "logits": InputSpec("the unnormalized log-probabilities, [B, V]"),
        "temperature": InputSpec("divides the logits; 0 is greedy. Default: 1 with `seed`, else 0", required=False),
        "top_k": InputSpec("keeps this many of the most probable tokens; 0 keeps all", required=False, is_index=True),
        "top_p": InputSpec("then keeps the fewest tokens that have this share of the probability", required=False),
        "seed": InputSpec("selects the random number; 0 by default", required=False, is_index=True),
    },
    options=Options,
    infer_outputs=_infer_outputs,
    count_flops=lambda inputs, options: 8 * inputs["logits"].numel,
    check_indices=_check_indices,
    estimate_overhead=_estimate_overhead,
)
