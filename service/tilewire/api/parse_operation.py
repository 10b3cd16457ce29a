"""Parses a /v1 request for one operation, or for a pipeline."""

import pickle
from collections.abc import Mapping
from typing import Any

from tilewire.api.body_formats import (
    encode_json,
    encode_safetensors,
    merge_query,
    parse_body,
    parse_query_value,
    pop_timeout,
)
from tilewire.api.endpoint import ParsedRequest, Request
from tilewire.jobs.parse import CACHE_FIELDS, normalize_keys, normalize_name, parse_step
from tilewire.jobs.pipeline import ParsedPipeline, parse_pipeline
from tilewire.jobs.types import CacheUse, ComputeJob, InlineTensor, KVCacheJob
from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.program.ir import Step
from tilewire_kernels.specs.operation import Operation


def parse_operation_request(name: str, request: Request) -> ParsedRequest:
    operation, body = OPERATIONS[name], parse_body(request)

    def parse_fields(fields: dict[str, Any]) -> tuple[Step, dict[int, CacheUse], float | None]:
        return parse_single_step(operation, _add_body_tensors(fields, body.tensors), body.tensors)

    query = [(field, parse_query_value(field, text, operation.inputs)) for field, text in body.query]
    fields = merge_query(body.fields, query, parse_fields)
    if ignored_keys := body.metadata_keys.intersection(operation.options.model_fields).difference(fields):
        remedy = "give it in the query, or in the JSON object under the metadata key `request`"
        raise SpecError(min(ignored_keys), f"is a key of the file's metadata, where it would have no effect; {remedy}")
    step, uses, timeout_s = parse_fields(fields)
    return _create_request(ComputeJob((step,), as_text=body.accepts_json), uses, timeout_s)


def parse_pipeline_request(request: Request) -> ParsedRequest:
    body = parse_body(request)

    def parse_fields(fields: dict[str, Any]) -> tuple[float | None, ParsedPipeline]:
        return pop_timeout(fields), parse_pipeline(_distribute_cache_fields(fields), body.tensors)

    query = [(field, parse_query_value(field, text)) for field, text in body.query]
    timeout_s, (steps, outputs, uses) = parse_fields(merge_query(body.fields, query, parse_fields))
    return _create_request(ComputeJob(steps, outputs, body.accepts_json), uses, timeout_s)


def parse_single_step(
    operation: Operation[Any], fields: dict[str, Any], tensors: Mapping[str, InlineTensor]
) -> tuple[Step, dict[int, CacheUse], float | None]:
    """Return the step, its cache use by step index, and `timeout_s`. Modifies `fields`."""
    timeout_s = pop_timeout(fields)
    step, use = parse_step(operation, fields, tensors)
    return step, {0: use} if use else {}, timeout_s


def attach_caches(job: ComputeJob, uses: Mapping[int, CacheUse]) -> ComputeJob | KVCacheJob:
    return KVCacheJob(pickle.dumps(job), uses) if uses else job


def _create_request(job: ComputeJob, uses: Mapping[int, CacheUse], timeout_s: float | None) -> ParsedRequest:
    encode = encode_json if job.as_text else encode_safetensors
    return ParsedRequest(attach_caches(job, uses), encode, job.as_text, timeout_s)


def _distribute_cache_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Move a pipeline's own `cache` and `position` into the attention steps that they apply to."""
    cache, position = (fields.pop(name, None) for name in CACHE_FIELDS)
    if (cache is None and position is None) or not isinstance(fields.get("steps"), list):
        return fields
    steps = [normalize_keys(step) if isinstance(step, dict) else step for step in fields["steps"]]
    attention_steps = []
    for step in steps:
        if isinstance(step, dict) and isinstance(step.get("attention"), dict):
            step["attention"] = normalize_keys(step["attention"])
            attention_steps.append(step["attention"])
    targets = [step for step in attention_steps if "layer" in step or len(attention_steps) == 1]
    _fill_field("cache", cache, targets, "the attention steps that have a `layer`, or to the only attention step")
    targets = [step for step in attention_steps if "cache" in step and "k" in step]
    _fill_field("position", position, targets, "the attention steps that append to a cache")
    return fields | {"steps": steps}


def _fill_field(name: str, value: Any, steps: list[dict[str, Any]], description: str) -> None:
    if value is not None:
        if all(name in step for step in steps):
            raise SpecError(name, f"applies to {description}, but the pipeline has none without a `{name}` of its own")
        for step in steps:
            step.setdefault(name, value)


def _add_body_tensors(fields: dict[str, Any], tensors: Mapping[str, InlineTensor]) -> dict[str, Any]:
    """Add each tensor of the file that no `{"body": name}` refers to, as the input of that name."""
    referenced = [normalize_keys(value).get("body") for value in fields.values() if isinstance(value, dict)]
    for name in [name for name in tensors if name not in referenced]:
        field = normalize_name(name)
        if field not in fields:
            fields[field] = tensors[name]
        elif isinstance(fields[field], dict) and normalize_keys(fields[field]).keys() == {"view"}:
            fields[field] = {"body": name, **fields[field]}
        else:
            raise SpecError(f"{name:.80}", "is given twice, as a tensor of the file and as a field; give it once")
    return fields
