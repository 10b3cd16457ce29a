"""The operations, described as models. The protocol has no "any dtype" or "any rank", so the ones listed are examples.

Only the tensors of a call with no options are listed. perf_analyzer requests every listed output, and fills every
listed input with random bytes, even one marked optional.
"""

from collections.abc import Callable, Iterable
from typing import Annotated, Any

from fastapi import Depends

from tilewire.errors import NotFound
from tilewire.metrics.families import REQUEST_DURATION, STAGE_DURATION, STAGES
from tilewire.metrics.shared_registry import SharedMetricsRegistry
from tilewire.v2.encode import MODEL_VERSION
from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.specs.operation import Operation

PLATFORM = "tilewire"
_DEFAULT_OUTPUTS = {"merge": {"out": "FP32", "lse": "FP32"}, "sample": {"out": "INT64"}}
"""For operations whose default outputs are not just an `out` of the inputs' datatype."""
_STAGE_NAMES = {"queue": "queue", "compute_input": "upload", "compute_infer": "kernel", "compute_output": "download"}


async def find_model(model: str, version: str = MODEL_VERSION) -> Operation[Any]:
    if model not in OPERATIONS:
        raise NotFound(f"there is no model {model!r:.80}; the models are {', '.join(OPERATIONS)}")
    if version != MODEL_VERSION:
        raise NotFound(f"{model} has no version {version!r:.80}; its only one is {MODEL_VERSION}")
    return OPERATIONS[model]


Model = Annotated[Operation[Any], Depends(find_model)]


async def get_model_metadata(operation: Model) -> dict[str, Any]:
    inputs, outputs = _describe_tensors(operation, lambda datatype: {"datatype": datatype, "shape": [-1]})
    return {
        "name": operation.name,
        "versions": [MODEL_VERSION],
        "platform": PLATFORM,
        "inputs": inputs,
        "outputs": outputs,
    }


async def get_model_config(operation: Model) -> dict[str, Any]:
    inputs, outputs = _describe_tensors(operation, lambda datatype: {"data_type": f"TYPE_{datatype}", "dims": [-1]})
    optional_inputs = [name for name, spec in operation.inputs.items() if not spec.required]
    return {
        "name": operation.name,
        "platform": PLATFORM,
        "backend": PLATFORM,
        "max_batch_size": 0,
        "input": inputs,
        "output": outputs,
        "parameters": {
            "optional_inputs": {"string_value": ",".join(optional_inputs)},
            "options": {"string_value": ",".join(operation.options.model_fields)},
        },
    }


def _describe_tensors(
    operation: Operation[Any], describe_type: Callable[[str], dict[str, object]]
) -> tuple[list[object], list[object]]:
    inputs = {name: "INT64" if spec.is_index else "FP32" for name, spec in operation.inputs.items() if spec.required}
    outputs = _DEFAULT_OUTPUTS.get(operation.name, {"out": "FP32"})
    return (
        [{"name": name, **describe_type(datatype)} for name, datatype in inputs.items()],
        [{"name": name, **describe_type(datatype)} for name, datatype in outputs.items()],
    )


def collect_statistics(registry: SharedMetricsRegistry, models: Iterable[str]) -> dict[str, Any]:
    """The statistics extension, derived from the metrics. It therefore also counts an operation's /v1 requests."""
    totals = dict(registry.read_totals())
    histograms = totals[REQUEST_DURATION] | totals[STAGE_DURATION]
    return {"model_stats": [_get_model_statistics(histograms, model) for model in models]}


def _get_model_statistics(histograms: dict[tuple[str, ...], list[float]], model: str) -> dict[str, Any]:
    def read_count_and_ns(*stage: str) -> tuple[int, int]:
        total_s, *bucket_counts = histograms.get((model, *stage), [0])
        return round(sum(bucket_counts)), round(total_s * 1e9)

    request_count, request_ns = read_count_and_ns()
    stage_ns = {stage: read_count_and_ns(stage)[1] for stage in STAGES}
    # Only successes have stages. One count is used for all stages, since another process may be updating them.
    success_count, success_ns = read_count_and_ns("kernel")[0], sum(stage_ns.values())
    failure_count = max(request_count - success_count, 0)
    durations = {
        "success": (success_count, success_ns),
        "fail": (failure_count, max(request_ns - success_ns, 0) if failure_count else 0),
        **{name: (success_count, stage_ns[stage]) for name, stage in _STAGE_NAMES.items()},
        "cache_hit": (0, 0),
        "cache_miss": (0, 0),
    }
    return {
        "name": model,
        "version": MODEL_VERSION,
        "inference_count": success_count,
        "execution_count": success_count,
        "inference_stats": {name: {"count": count, "ns": ns} for name, (count, ns) in durations.items()},
        "batch_stats": [],
    }
