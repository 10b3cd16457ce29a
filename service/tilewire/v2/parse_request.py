"""Parses an inference request. Its input tensors are in its JSON, after its JSON, or in shared memory."""

from collections.abc import Sequence
from typing import Any

from tilewire.api.body_formats import merge_query, parse_query, parse_query_value
from tilewire.api.endpoint import ParsedRequest, Request
from tilewire.api.parse_operation import attach_caches, parse_single_step
from tilewire.errors import Unreadable
from tilewire.jobs.parse import normalize_keys, validate_model
from tilewire.jobs.regions import RegionSlice, SharedMemoryJob
from tilewire.jobs.types import CacheUse, ComputeJob, InlineTensor, RegionTensorRef
from tilewire.v2.encode import ResponseEncoder
from tilewire.v2.schemas import InferenceRequest, RequestInput, RequestOutput
from tilewire.wire import json_format
from tilewire.wire.exchange import Headers
from tilewire.wire.tensors import BodyTensorRef
from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.program.ir import Step, StepOutput
from tilewire_kernels.specs.checks import check_shape
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.operation import Operation

LENGTH_HEADER = "Inference-Header-Content-Length"
_LENGTH_KEY = LENGTH_HEADER.lower().encode()
# The protocol reserves these parameters and `triton_*`. None of them can change a result.
_SCHEDULING_HINTS = ("priority", "sequence_id", "sequence_start", "sequence_end")


def get_tensor_start(headers: Headers) -> int:
    """Return the offset at which the binary tensors start, or 0 if the body is all JSON."""
    if (value := headers.get(_LENGTH_KEY)) is None:
        return 0
    if not (value.isdigit() and len(value) < 20 and int(value)):
        raise Unreadable(f"{LENGTH_HEADER}: got {value.decode('latin-1')!r:.80}; give the size of the body's JSON")
    return int(value)


def get_head_length(headers: Headers, body: memoryview) -> int:
    length = int(headers.get(_LENGTH_KEY, len(body)))
    if length > len(body):
        raise Unreadable(f"{LENGTH_HEADER}: got {length}, but the whole body has {len(body)} bytes")
    return length


def parse_inference_request(model: str, request: Request) -> ParsedRequest:
    operation, message = OPERATIONS[model], _read_message(model, request)
    tensors = _read_tensors(message.inputs, len(request.head), request.body_length)
    outputs = {output.name: StepOutput(0, output.name) for output in message.outputs}

    def parse_fields(fields: dict[str, Any]) -> tuple[Step, dict[int, CacheUse], float | None]:
        if "lse" in outputs and "return_lse" in operation.options.model_fields:
            fields.setdefault("return_lse", True)
        return parse_single_step(operation, fields, tensors)

    inputs = normalize_keys({entry.name: _create_operand(entry, tensors[entry.name]) for entry in message.inputs})
    options = _collect_options(operation, message, request.query)
    step, uses, timeout_s = parse_fields(merge_query(inputs, options, parse_fields))
    input_slices, output_slices = _collect_region_slices(message.inputs), _collect_region_slices(message.outputs)
    encoder = _create_encoder(model, message, list(output_slices))
    job = attach_caches(ComputeJob((step,), outputs or None, as_text=encoder.encodes_text and not output_slices), uses)
    outer_job = SharedMemoryJob(job, input_slices, output_slices) if input_slices or output_slices else job
    return ParsedRequest(outer_job, encoder.encode_response, encoder.encodes_text, timeout_s)


def _read_message(model: str, request: Request) -> InferenceRequest:
    try:
        message = validate_model(InferenceRequest, json_format.loads_object(request.head))
    except Unreadable as error:
        raise Unreadable(f"{error}; where binary tensors follow the JSON, {LENGTH_HEADER} gives its size") from None
    if message.model_name not in (None, "", model):
        raise SpecError("model_name", f"got {message.model_name!r:.80}, but the URL names {model}; leave it out")
    for field, entries in ("inputs", message.inputs), ("outputs", message.outputs):
        names = [entry.name for entry in entries]
        if duplicates := [name for name in names if names.count(name) > 1]:
            raise SpecError(field, f"got {duplicates[0]!r:.80} twice; give it once")
    return message


def _read_tensors(inputs: Sequence[RequestInput], offset: int, body_length: int) -> dict[str, InlineTensor]:
    """The binary tensors are in the body from `offset` on, in the order of `inputs`."""
    tensors = {}
    for entry in inputs:
        tensors[entry.name] = _read_tensor(f"{entry.name:.80}", entry, offset)
        offset += entry.parameters.binary_data_size or 0
    if offset != body_length:
        raise Unreadable(
            f"the JSON and its binary_data_size values come to {offset} bytes, but the body has {body_length}; "
            f"send the tensors after the JSON, unpadded, and the JSON's size as {LENGTH_HEADER}"
        )
    return tensors


def _read_tensor(field: str, entry: RequestInput, offset: int) -> InlineTensor:
    dtype = entry.parameters.dtype or entry.datatype
    size, region_slice = entry.parameters.binary_data_size, entry.parameters.region_slice
    if dtype != entry.datatype and not (dtype.is_float8 and entry.datatype == DType.UINT8):
        raise SpecError(f"{field}.dtype", f"got {dtype} for {entry.datatype} data; it marks UINT8 data as float8")
    check_shape(f"{field}.shape", entry.shape)
    if sum([entry.data not in (None, []), size is not None, region_slice is not None]) > 1:
        raise SpecError(field, "got more than one of data, binary_data_size and shared_memory_region; give one")
    tensor: BodyTensorRef | RegionTensorRef
    if region_slice:
        tensor, size_field = (
            RegionTensorRef(dtype, entry.shape, region_slice.region, region_slice.offset),
            "shared_memory_byte_size",
        )
        size = region_slice.nbytes
    elif size is not None:
        tensor, size_field = BodyTensorRef(dtype, entry.shape, offset), "binary_data_size"
    else:
        # KServe's client omits an empty tensor's data.
        json_tensor = {"dtype": entry.datatype, "shape": entry.shape, "data": [] if entry.data is None else entry.data}
        return json_format.decode_tensor(field, json_tensor)._replace(dtype=dtype)
    if size != tensor.nbytes:
        raise SpecError(
            f"{field}.{size_field}", f"got {size}; {dtype} of shape {list(entry.shape)} takes {tensor.nbytes}"
        )
    return tensor


def _create_operand(entry: RequestInput, tensor: InlineTensor) -> Any:
    if (view := entry.parameters.view) is None:
        return tensor
    steps = json_format.loads(view, f"{entry.name:.80}.view") if isinstance(view, str) else view
    return {"body": entry.name, "view": steps}


def _collect_options(operation: Operation[Any], message: InferenceRequest, query: bytes) -> list[tuple[str, Any]]:
    """Parameters cannot be nested, so string values are parsed as query values are."""
    options = [*normalize_keys(message.parameters.model_extra or {}).items(), *parse_query(query)]
    if message.parameters.timeout:
        options.append(("timeout_s", message.parameters.timeout / 1e6))
    return [
        (name, parse_query_value(name, value, operation.inputs) if isinstance(value, str) else value)
        for name, value in options
        if name not in _SCHEDULING_HINTS and not name.startswith("triton_")
    ]


def _collect_region_slices(entries: Sequence[RequestInput | RequestOutput]) -> dict[str, RegionSlice]:
    return {entry.name: region_slice for entry in entries if (region_slice := entry.parameters.region_slice)}


def _create_encoder(model: str, message: InferenceRequest, shared_outputs: Sequence[str]) -> ResponseEncoder:
    default = message.parameters.binary_data_output
    is_binary = {
        output.name: default if output.parameters.binary_data is None else output.parameters.binary_data
        for output in message.outputs
        if output.name not in shared_outputs
    }
    return ResponseEncoder(model, message.id, is_binary, default, shared_outputs)
