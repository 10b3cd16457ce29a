"""Parses requests to /v1/tensors and /v1/caches."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewire.api.body_formats import (
    ParsedBody,
    TimeoutOptions,
    accepts_json,
    encode_bare_json,
    encode_safetensors,
    merge_query,
    parse_body,
)
from tilewire.api.endpoint import ParsedRequest, Request
from tilewire.jobs.parse import validate_model
from tilewire.jobs.state import (
    ForkSource,
    NameField,
    NewCache,
    ReadTensor,
    StoreCache,
    StoreTensor,
    TtlOptions,
    ZeroFill,
)
from tilewire.jobs.types import InlineTensor, Job
from tilewire.wire import json_format
from tilewire.wire.safetensors_format import is_safetensors
from tilewire_kernels.errors import SpecError
from tilewire_kernels.specs.checks import check_shape
from tilewire_kernels.specs.dtypes import DType, DTypeName
from tilewire_kernels.specs.fields import FrozenModel, Integers


class StoreOptions(TtlOptions, TimeoutOptions):
    """The options of a PUT, given in the query or beside the fields of its content."""


_STORE_OPTIONS = tuple(StoreOptions.model_fields)


class ZeroTensor(FrozenModel):
    """A tensor of zeros, to be filled in parts with `out`."""

    shape: Integers
    dtype: DTypeName = DType.FLOAT32


def parse_put_tensor(request: Request) -> ParsedRequest:
    body = parse_body(request if is_safetensors(request.head) else request._replace(head=_wrap_list(request.head)))
    fields, options = _split_options(body)
    job = StoreTensor(parse_names(request)[0], _parse_tensor_content(body, fields), options.ttl_s)
    return ParsedRequest(job, encode_bare_json, timeout_s=options.timeout_s)


def parse_get_tensor(request: Request) -> ParsedRequest:
    as_json = accepts_json(request, default=True)
    parsed = parse_bodyless_request(lambda name: ReadTensor(name, as_json), request)
    return parsed._replace(encode=encode_bare_json if as_json else encode_safetensors, encodes_text=as_json)


def parse_put_cache(request: Request) -> ParsedRequest:
    fields, options = _split_options(parse_body(request))
    if "fork" in fields and len(fields) > 1:
        raise SpecError("fork", f"came with {sorted(fields.keys() - {'fork'})!s:.80}; a fork has its source's format")
    _reject_unknown_fields(fields, (*NewCache.model_fields, "fork"))
    content = validate_model(ForkSource, fields) if "fork" in fields else validate_model(NewCache, fields)
    job = StoreCache(parse_names(request)[0], content, options.ttl_s)
    return ParsedRequest(job, encode_bare_json, timeout_s=options.timeout_s)


def parse_bodyless_request(create_job: Callable[..., Job], request: Request) -> ParsedRequest:
    """Parse a request whose only option is `timeout_s`. `create_job` takes the name in the path, if there is one."""
    body = parse_body(request)
    timeout_s = validate_model(TimeoutOptions, merge_query(body.fields, body.query, dict)).timeout_s
    return ParsedRequest(create_job(*parse_names(request)), encode_bare_json, timeout_s=timeout_s)


def parse_names(request: Request) -> list[str]:
    return [validate_model(NameField, {"name": name}).name for name in request.path_parameters]


def _wrap_list(body: bytes) -> bytes:
    """Treat a bare JSON list as a tensor's `data`. Windows tools save JSON with a byte order mark, or as UTF-16."""
    text = body.decode(json.detect_encoding(body), "replace")
    return b'{"data":%b}' % text.encode() if text.lstrip().startswith("[") else body


def _split_options(body: ParsedBody) -> tuple[dict[str, Any], StoreOptions]:
    def parse_fields(fields: dict[str, Any]) -> tuple[dict[str, Any], StoreOptions]:
        return fields, validate_model(StoreOptions, {name: fields.pop(name, None) for name in _STORE_OPTIONS})

    return parse_fields(merge_query(body.fields, body.query, parse_fields))


def _parse_tensor_content(body: ParsedBody, fields: dict[str, Any]) -> InlineTensor | ZeroFill:
    if len(body.tensors) > 1:
        raise SpecError("body", f"got the tensors {list(body.tensors)!s:.200}; a name holds one, so send one at a time")
    if body.tensors:
        _reject_unknown_fields(fields, ())
        return next(iter(body.tensors.values()))
    _reject_unknown_fields(fields, ("data", *ZeroTensor.model_fields))
    if "data" in fields:
        return json_format.decode_tensor("body", fields)
    if "shape" not in fields:
        raise SpecError("body", "has no tensor; give `data`, or `shape` for zeros, or a safetensors file of one tensor")
    zeros = validate_model(ZeroTensor, fields)
    check_shape("shape", zeros.shape)
    return ZeroFill(zeros.dtype, zeros.shape)


def _reject_unknown_fields(fields: Mapping[str, Any], known: Sequence[str]) -> None:
    if unknown := fields.keys() - known:
        expected = ", ".join([*known, *_STORE_OPTIONS])
        raise SpecError(f"{min(unknown):.80}", f"is no field of this PUT; it takes {expected}")
