"""Builds a request's safetensors body as a list of buffers, so that large tensors are not copied."""

import json
from collections.abc import Mapping
from functools import cache, lru_cache
from typing import Any

import numpy as np

from tilewire.client.operands import Inline, Operand, Ref, Step
from tilewire.client.tensors import as_tensor, is_torch, pack_numpy, pack_torch
from tilewire.errors import Invalid
from tilewire.wire.safetensors_format import TensorDescriptions, describe_tensors, encode_header
from tilewire.wire.tensors import Bytes, HostTensor
from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.specs.dtypes import DType


class _TensorPlaceholder:
    """Refers to a tensor of the body. There is one instance for each name, so it can be part of a cache key."""

    def __init__(self, name: str) -> None:
        self.name = name


_get_placeholder = cache(_TensorPlaceholder)
_IMMUTABLE_TYPES = {_TensorPlaceholder, str, int, float, bool}


def _convert_to_json(value: Any) -> Any:
    if isinstance(value, _TensorPlaceholder):
        return {"body": value.name}
    if isinstance(value, Ref):
        return _add_view({"ref": value.name}, value)
    if isinstance(value, np.ndarray | np.generic) or is_torch(value):
        return value.tolist()
    if isinstance(value, range | Mapping):
        return list(value) if isinstance(value, range) else dict(value)
    if not (isinstance(value, type) or "dtype" in type(value).__name__.lower()):
        raise Invalid(f"got {type(value).__name__} where a tensor, a number, text, a list or a dtype belongs")
    try:
        return DType.parse(np.dtype(value) if isinstance(value, type) else value)
    except ValueError as error:
        raise Invalid(f"dtype: {error}") from None


# Not orjson, which cannot write the NaN and infinities that a nested list may hold.
to_json = json.JSONEncoder(separators=(",", ":"), default=_convert_to_json).encode


def _encode_header(tensors: TensorDescriptions, steps_json: str, /, **fields: Any) -> tuple[bytes, list[str]]:
    text = to_json(fields)
    if steps_json:
        text = f'{{"steps":{steps_json}{"," * bool(fields)}{text[1:]}'
    return encode_header(tensors, (("request", text),) if steps_json or fields else ())


_encode_header_cached = lru_cache(256, typed=True)(_encode_header)


def _add_view(source: dict[str, Any], operand: Operand) -> dict[str, Any]:
    return source | {"view": operand.view} if operand.view else source


class BodyBuilder:
    device: Any = None
    """The device of the first torch tensor, if there is one."""
    has_mutable_fields = False
    """Whether a field's value is mutable, as a list is, so that its JSON cannot be reused."""

    def __init__(self, pipeline: object = None) -> None:
        self._pipeline = pipeline
        self._tensors: dict[str, HostTensor] = {}
        self.added: dict[int, tuple[str, Any, _TensorPlaceholder]] = {}
        """(field, tensor, placeholder) by the tensor's `id`, which the reference keeps unique."""

    def convert_fields(self, operation: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Return an operation's fields in a form that `to_json` accepts, and add their tensors to the body."""
        inputs, converted = OPERATIONS[operation].inputs, {}
        for name, value in fields.items():
            if value is None:
                continue
            if name in inputs:
                value = self.add_tensor(name, value) if hasattr(value, "dtype") else self._convert_input(name, value)
            elif type(value) not in _IMMUTABLE_TYPES:
                if name == "out" and hasattr(value, "shape"):
                    raise Invalid("out: got a local tensor; give the Ref of a resident one")
                # A tensor under a wrong name, such as `attn_mask`, would be sent as JSON and rejected for its size.
                if type(rank := getattr(value, "ndim", None)) is int and rank > 1:
                    raise Invalid(f"{name}: {operation} has no such input; it takes {', '.join(inputs)}")
                self.has_mutable_fields = True
            converted[name] = value
        return converted

    def add_tensor(self, field: str, tensor: Any) -> _TensorPlaceholder:
        """A tensor that is added twice, as q and k may be, is sent once."""
        if existing := self.added.get(id(tensor)):
            return existing[2]
        # The service's errors quote this name. In a pipeline, several steps can have the same field.
        name = f"{field}.{len(self.added)}" if field in self._tensors else field
        self.added[id(tensor)] = field, tensor, (placeholder := _get_placeholder(name))
        if is_torch(tensor):
            self._tensors[name] = pack_torch(field, tensor)
            self.device = self.device or ("cpu" if tensor.is_cpu else tensor.device)
        else:
            self._tensors[name] = pack_numpy(field, tensor)
        return placeholder

    def build_parts(self, steps_json: str = "", /, **fields: Any) -> list[Bytes]:
        """Return the body's buffers, for a request of `fields` and, in a pipeline, `steps_json`."""
        is_cacheable = _IMMUTABLE_TYPES.issuperset(map(type, fields.values()))
        encode = _encode_header_cached if is_cacheable else _encode_header
        header, names = encode(describe_tensors(self._tensors), steps_json, **fields)
        return [header, *[self._tensors[name].data for name in names]]

    def check_step(self, field: str, step: object) -> None:
        if not isinstance(step, Step):
            raise Invalid(f"{field}: got {type(step).__name__}; give what a method of the pipeline returned")
        if step.pipeline is not self._pipeline:
            raise Invalid(f"{field}: a step's output can be used only by its own pipeline")

    def _convert_input(self, field: str, value: Any) -> Any:
        if isinstance(value, Inline):
            tensor = as_tensor(field, value.tensor)
            self.has_mutable_fields |= tensor is not value.tensor
            source = {"data": value.tensor} if tensor is None else {"body": self.add_tensor(field, tensor).name}
            return _add_view(source, value)
        if isinstance(value, Step):
            self.check_step(field, value)
            return _add_view({"step": value.name} | ({"output": value.output_name} if value.output_name else {}), value)
        if isinstance(value, float):
            return {"data": value}  # As a bare value, -0.0 would match the cached JSON of 0.0.
        self.has_mutable_fields |= not isinstance(value, Ref)
        return value if (tensor := as_tensor(field, value)) is None else self.add_tensor(field, tensor)
