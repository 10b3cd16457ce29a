"""Encodes an inference response: JSON, followed by the binary tensors."""

import pickle
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from tilewire.api.endpoint import HttpResponse
from tilewire.v2.schemas import DATATYPES
from tilewire.wire.json_format import dumps, encode_values
from tilewire.wire.tensors import HostTensor
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout

MODEL_VERSION = "1"
_BINARY_HEADERS = b"content-type: application/octet-stream\r\ninference-header-content-length: %d\r\n"
# The position and characters that stock clients use. Any other id is parsed with the rest of the request.
_LEADING_ID = re.compile(rb'\{"id": ?"([\w.:-]+)"')


class ResponseEncoder(NamedTuple):
    """`is_binary` covers the requested outputs that are in the response, and `shared_outputs` those that are not."""

    model: str
    id: str | None
    is_binary: Mapping[str, bool]
    is_binary_by_default: bool
    shared_outputs: Collection[str]

    @property
    def encodes_text(self) -> bool:
        return not (
            all(self.is_binary.values()) if self.is_binary or self.shared_outputs else self.is_binary_by_default
        )

    def encode_response(self, tensors: Mapping[str, HostTensor], metadata: Any) -> HttpResponse:
        shared_layouts = pickle.loads(metadata) if self.shared_outputs else {}
        outputs, binary_names = [_describe_output(name, layout) for name, layout in shared_layouts.items()], []
        for name, tensor in tensors.items():
            if self.is_binary.get(name, self.is_binary_by_default):
                outputs.append(_describe_output(name, tensor, binary_data_size=len(tensor.data)))
                binary_names.append(name)
            else:
                values = encode_values(tensor._replace(dtype=DType.UINT8) if tensor.dtype.is_float8 else tensor)
                outputs.append(_describe_output(name, tensor) | {"data": values})
        id_field = {} if self.id is None else {"id": self.id}  # First, where `mask_request_id` expects it.
        text = dumps({**id_field, "model_name": self.model, "model_version": MODEL_VERSION, "outputs": outputs})
        if not binary_names:
            return HttpResponse(text)
        text += b" " * (-len(text) % 64)  # Aligns the first tensor, so that a client can use it without a copy.
        return HttpResponse(text, _BINARY_HEADERS % len(text), binary_names)


def mask_request_id(head: bytes) -> tuple[bytes, Callable[[bytes], bytes] | None]:
    """Replace the `id`, which differs in every request, with as many zeros, so that no offset changes."""
    if not (match := _LEADING_ID.match(head)):
        return head, None
    mask = b"0" * len(match[1])
    return head[: match.start(1)] + mask + head[match.end(1) :], lambda text: text.replace(mask, match[1], 1)


def _describe_output(name: str, tensor: HostTensor | Layout, **parameters: Any) -> dict[str, Any]:
    dtype = tensor.dtype
    if dtype.is_float8:
        dtype, parameters["dtype"] = DType.UINT8, dtype.value
    description = {"name": name, "datatype": DATATYPES[dtype], "shape": tensor.shape}
    # NVIDIA's C++ client treats any output that has parameters as binary.
    return description | {"parameters": parameters} if parameters else description
