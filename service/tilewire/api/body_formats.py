"""The two formats of /v1 requests and responses: JSON and safetensors."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from pydantic import Field

from tilewire.api.endpoint import HttpResponse, Request
from tilewire.errors import Invalid, Unreadable
from tilewire.jobs.parse import normalize_keys, normalize_name, validate_model
from tilewire.wire import json_format, safetensors_format
from tilewire.wire.exchange import Headers
from tilewire.wire.tensors import BodyTensorRef, HostTensor
from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops.elementwise.operands import NumberOrTensor
from tilewire_kernels.specs.fields import FrozenModel, Real
from tilewire_kernels.specs.operation import InputSpec

_MAX_QUERY_FIELDS = 64
_UNSUPPORTED_FORMATS = {
    b"PK\3\4": "body: is a .pt or .npz archive, so save its tensors again with safetensors' save_file",
    b"\x93NUMPY": "body: is a .npy file, so save its array again with safetensors.numpy.save_file",
    b"--": "body: is a multipart form, as curl -F sends",
    b"\x1f\x8b": "body: is gzip data, which needs `Content-Encoding: gzip`",
}


class TimeoutOptions(FrozenModel):
    timeout_s: Real | None = Field(None, gt=0, le=1e6)
    """Respond with 504 after this many seconds. A request that is still queued then never runs."""


class ParsedBody(NamedTuple):
    """A request in either format. `fields` is the JSON body, or the `request` metadata of a safetensors file."""

    fields: dict[str, Any]
    tensors: dict[str, BodyTensorRef]
    query: list[tuple[str, str]]
    accepts_json: bool
    metadata_keys: frozenset[str] = frozenset()


def get_head_length(headers: Headers, body: memoryview) -> int:
    return safetensors_format.get_header_length(body) if safetensors_format.is_safetensors(body) else len(body)


def parse_query(query: bytes) -> list[tuple[str, str]]:
    if query.count(b"&") >= _MAX_QUERY_FIELDS:
        raise Invalid(f"query: has over {_MAX_QUERY_FIELDS} fields; give each option once")
    pairs = parse_qsl(query.decode(errors="replace"), keep_blank_values=True)
    for name, text in pairs:
        if not text.strip():  # Typically an unset shell variable.
            problem = "has no value in the query; give one, as in causal=true, or leave it out"
            raise SpecError(f"{normalize_name(name):.80}", problem)
    return [(normalize_name(name), text) for name, text in pairs]


def parse_query_value(field: str, text: str, inputs: Mapping[str, InputSpec] = MappingProxyType({})) -> Any:
    """Parse an input such as `kv_len=3,5`, an object or a list of names. Other options validate their own text."""
    text = text.strip()
    if text.startswith("{") or (text.startswith("[") and field in (*inputs, "cache", "steps", "outputs")):
        return json_format.loads(text, f"{field:.80}")
    if field in inputs:
        values = json_format.loads(f"[{text}]", field)
        return values[0] if len(values) == 1 and isinstance(inputs[field], NumberOrTensor) else values
    return [name.strip() for name in text.split(",")] if field == "cache" else text


def parse_body(request: Request) -> ParsedBody:
    """The format is detected from the first bytes, since curl and other clients send an arbitrary Content-Type."""
    query, head = parse_query(request.query), request.head
    if not safetensors_format.is_safetensors(head):
        try:
            fields = json_format.loads_object(head) if head.strip() else {}
        except Unreadable as error:
            cause = next((cause for magic, cause in _UNSUPPORTED_FORMATS.items() if head.startswith(magic)), error)
            raise Unreadable(
                f"{cause}; a body is a JSON object or a safetensors file (with curl, --data-binary @FILE)"
            ) from None
        return ParsedBody(normalize_keys(fields), {}, query, accepts_json(request, default=True))
    tensors, metadata = safetensors_format.read_header(head, request.body_length)
    texts = normalize_keys({key: value for key, value in metadata.items() if normalize_name(key) == "request"})
    fields = json_format.loads_object(texts["request"], "metadata.request") if texts else {}
    metadata_keys = frozenset(map(normalize_name, metadata))
    return ParsedBody(normalize_keys(fields), tensors, query, accepts_json(request, default=False), metadata_keys)


def accepts_json(request: Request, default: bool) -> bool:
    """Return `default` if the Accept header names both formats or neither."""
    accept = request.accept.decode("latin-1").lower()
    as_json, as_safetensors = json_format.MEDIA_TYPE in accept, safetensors_format.MEDIA_TYPE in accept
    return default if as_json == as_safetensors else as_json


def merge_query(
    fields: Mapping[str, Any], query: list[tuple[str, Any]], parse_fields: Callable[[dict[str, Any]], Any]
) -> dict[str, Any]:
    """Add the query's options to `fields`. Both values of a duplicate must give equal results from `parse_fields`."""
    merged = dict(fields)
    for name, value in [(name, value) for name, value in query if merged.setdefault(name, value) != value]:
        if parse_fields(dict(merged)) != parse_fields(merged | {name: value}):
            values = f"{merged[name]!r:.80} and {value!r:.80}"
            raise SpecError(f"{name:.80}", f"is given twice, as {values}; give it once, and a list with commas")
    return merged


def pop_timeout(fields: dict[str, Any]) -> float | None:
    return validate_model(TimeoutOptions, {"timeout_s": fields.pop("timeout_s", None)}).timeout_s


def encode_json(tensors: Mapping[str, HostTensor], metadata: Any) -> HttpResponse:
    """The fields of `metadata` go beside `outputs`."""
    return HttpResponse(json_format.dumps({"outputs": json_format.encode_tensors(tensors), **(metadata or {})}))


def encode_bare_json(tensors: Mapping[str, HostTensor], metadata: Any) -> HttpResponse:
    """Encode the only tensor, or else `metadata`, with no enclosing object. With neither, the body is empty."""
    value = next(iter(json_format.encode_tensors(tensors).values()), metadata)
    return HttpResponse(b"", b"") if value is None else HttpResponse(json_format.dumps(value))


def encode_safetensors(tensors: Mapping[str, HostTensor], metadata: Any) -> HttpResponse:
    """Each field of `metadata` becomes a metadata entry of the file, as JSON text."""
    entries = tuple((name, json_format.dumps(value).decode()) for name, value in (metadata or {}).items())
    header, names = safetensors_format.encode_header(safetensors_format.describe_tensors(tensors), entries)
    return HttpResponse(header, safetensors_format.CONTENT_TYPE, names)
