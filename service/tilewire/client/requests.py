"""Builds the request for each route, with the function that parses its response."""

import json
import re
import secrets
from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple
from urllib.parse import quote

from tilewire.client.body import BodyBuilder, to_json
from tilewire.client.operands import Step
from tilewire.client.pipeline import Pipeline, SerializedPipeline
from tilewire.client.tensors import as_tensor, unpack_tensor
from tilewire.errors import Invalid
from tilewire.wire import json_format, safetensors_format
from tilewire.wire.tensors import Bytes

# A response has the format of its request, so only a request without a body needs an Accept header.
_ACCEPT_SAFETENSORS = b"accept: %b\r\n" % safetensors_format.MEDIA_TYPE.encode()
_URL_SAFE_NAME = re.compile(r"[A-Za-z0-9_.-]+")
_MAX_QUERY_VALUE_LENGTH = 3 << 10  # The service and proxies limit the length of a URL.

DeviceSelector = Callable[[Any], Any]
"""Maps the torch device of the inputs to that of the results. None stands for NumPy."""


class RequestSpec(NamedTuple):
    """`writes` says whether it changes resident state. Unless it is idempotent, `headers` then has a key."""

    method: bytes
    target: str
    headers: bytes
    body: Sequence[Bytes]
    parse_response: Callable[[memoryview], Any]
    writes: bool
    timeout_s: float | None = None


def build_operation_request(name: str, fields: dict[str, Any], select_device: DeviceSelector) -> RequestSpec:
    builder = BodyBuilder()
    fields = builder.convert_fields(name, fields)
    # An append has a position, so it is idempotent without a key.
    stores, appends = "store_as" in fields or "out" in fields, "position" in fields and "k" in fields
    target = f"/v1/{name}{_move_cache_fields_to_query(fields)}" if "cache" in fields else f"/v1/{name}"
    headers = _add_idempotency_key(safetensors_format.CONTENT_TYPE) if stores else safetensors_format.CONTENT_TYPE
    parse, body = partial(_parse_outputs, select_device(builder.device), ()), builder.build_parts(**fields)
    return RequestSpec(b"POST", target, headers, body, parse, stores or appends, fields.get("timeout_s"))


def build_pipeline_request(
    pipeline: Pipeline, outputs: Sequence[Step], options: dict[str, Any], select_device: DeviceSelector
) -> RequestSpec:
    builder, serialized = BodyBuilder(pipeline), pipeline.serialized
    names = [_get_output_name(builder, output) for output in outputs]
    if serialized and serialized.step_count == len(pipeline.steps):
        for field, tensor, _ in serialized.tensors:
            builder.add_tensor(field, tensor)
    else:
        serialized = _serialize_pipeline(pipeline, builder)
        pipeline.serialized = None if builder.has_mutable_fields else serialized
    options["outputs"] = ",".join(dict.fromkeys(names)) or None
    fields = {name: value for name, value in options.items() if value is not None}
    if (
        serialized.position is not None
        and fields.setdefault("position", serialized.position) is not serialized.position
    ):
        raise Invalid("position: is given both to the call and to its steps; give it once")
    writes, target = serialized.writes or "position" in fields, f"/v1/pipeline{_move_cache_fields_to_query(fields)}"
    headers = _add_idempotency_key(safetensors_format.CONTENT_TYPE) if writes else safetensors_format.CONTENT_TYPE
    parse = partial(_parse_outputs, select_device(builder.device), names)
    body = builder.build_parts(serialized.steps_json, **fields)
    return RequestSpec(b"POST", target, headers, body, parse, writes, fields.get("timeout_s"))


def _serialize_pipeline(pipeline: Pipeline, builder: BodyBuilder) -> SerializedPipeline:
    """A position that all appends share is taken out of the steps, so that the next decode step has the same body."""
    steps = [(name, operation, builder.convert_fields(operation, fields)) for name, operation, fields in pipeline.steps]
    writes = any(fields.keys() & {"store_as", "out", "position"} for _, _, fields in steps)
    appends = [fields for _, _, fields in steps if "k" in fields and fields.keys() & {"cache", "layer"}]
    is_shared = len({to_json(fields.get("position")) for fields in appends}) == 1
    positions = [fields.pop("position", None) for fields in appends] if is_shared else [None]
    text = to_json([{"name": name, operation: fields} for name, operation, fields in steps])
    return SerializedPipeline(len(steps), text, list(builder.added.values()), writes, positions[0])


def build_put_tensor_request(target: str, value: Any) -> RequestSpec:
    if (tensor := as_tensor("tensor", value)) is None:
        return build_json_request(b"PUT", target, {"data": value})
    builder = BodyBuilder()
    builder.add_tensor("tensor", tensor)
    return RequestSpec(
        b"PUT", target, _add_idempotency_key(safetensors_format.CONTENT_TYPE), builder.build_parts(), _parse_json, True
    )


def build_get_tensor_request(target: str, select_device: DeviceSelector) -> RequestSpec:
    return RequestSpec(b"GET", target, _ACCEPT_SAFETENSORS, (), partial(_parse_outputs, select_device(None), ()), False)


def build_json_request(method: bytes, target: str, fields: Mapping[str, Any] | None = None) -> RequestSpec:
    body = [to_json({name: value for name, value in fields.items() if value is not None}).encode()] if fields else []
    headers = json_format.CONTENT_TYPE if method == b"GET" else _add_idempotency_key(json_format.CONTENT_TYPE)
    return RequestSpec(method, target, headers, body, _parse_json, writes=method != b"GET")


def format_target(collection: str, name: str, ttl_s: float | None = None) -> str:
    """Return the path and query of a resident tensor or cache."""
    if not isinstance(name, str):
        raise Invalid(f"name: got {type(name).__name__}; give the name first, as text")
    if not name:
        raise Invalid("name: is empty; give at least one character")
    return f"/v1/{collection}/{quote(name, safe='')}{'' if ttl_s is None else '?ttl_s=' + _format_query_value(ttl_s)}"


def _add_idempotency_key(headers: bytes) -> bytes:
    return b"%bidempotency-key: %b\r\n" % (headers, secrets.token_hex(16).encode())


def _move_cache_fields_to_query(fields: dict[str, Any]) -> str:
    """Without `cache` and `position`, every decode step has the same safetensors header, which is parsed once."""
    query = ""
    for name in ("cache", "position"):
        if name in fields and len(text := _format_query_value(fields[name])) <= _MAX_QUERY_VALUE_LENGTH:
            query += f"{'&' if query else '?'}{name}={text}"
            del fields[name]
    return query


def _format_query_value(value: Any) -> str:
    if type(value) is int or (isinstance(value, str) and _URL_SAFE_NAME.fullmatch(value)):
        return str(value)
    items = value if isinstance(value, list | tuple) else ()
    if items and all(type(item) is int for item in items):
        return ",".join(map(str, items))
    if items and all(type(item) is str and _URL_SAFE_NAME.fullmatch(item) for item in items):
        return ",".join(items)
    return quote(to_json([value] if isinstance(value, str) else value), safe=",")


def _get_output_name(builder: BodyBuilder, output: Step) -> str:
    builder.check_step("outputs", output)
    if output.view:
        raise Invalid("outputs: got a view of a step; add a copy step for it, and ask for that")
    return f"{output.name}.{output.output_name}" if output.output_name else output.name


_read_header_cached = lru_cache(256)(safetensors_format.read_header)


def _parse_outputs(device: Any, names: Sequence[str], body: memoryview) -> Any:
    """Return None, one tensor, or a tuple: of the outputs `names` if there are any, or else a named tuple of all."""
    tensors, _ = _read_header_cached(bytes(body[: safetensors_format.get_header_length(body)]), len(body))
    results = [unpack_tensor(body, tensors[name], device) for name in names or tensors]
    if len(results) > 1:
        return tuple(results) if names else _create_outputs(tuple(tensors), results)
    return results[0] if results else None


def _parse_json(body: memoryview) -> Any:
    return json.loads(bytes(body))


def _create_outputs(names: tuple[str, ...], tensors: Sequence[Any]) -> Any:
    return _get_outputs_type(names)(*tensors)


@lru_cache(256)
def _get_outputs_type(names: tuple[str, ...]) -> Any:
    class Outputs(namedtuple("Outputs", names)):  # type: ignore[misc]
        __slots__ = ()

        def __reduce__(self) -> tuple[Any, ...]:  # pickle cannot find a local class by its name.
            return _create_outputs, (names, tuple(self))

    return Outputs
