"""safetensors bodies. Only the header is read or written here, so the tensors are never copied."""

from collections.abc import Mapping
from math import prod
from typing import Any

from tilewire.errors import Unreadable
from tilewire.wire.json_format import dumps, loads
from tilewire.wire.tensors import BodyTensorRef, Bytes, HostTensor
from tilewire_kernels.errors import SpecError
from tilewire_kernels.specs.checks import check_shape
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Shape

MEDIA_TYPE = "application/x-safetensors"
CONTENT_TYPE = b"content-type: %b\r\n" % MEDIA_TYPE.encode()
_PREFIX_BYTES = 8
_METADATA = "__metadata__"
_NAMES = ("F64", "F32", "F16", "BF16", "F8_E4M3", "F8_E5M2", "I64", "I32", "I16", "I8", "U8", "BOOL")
_DTYPES = {name: DType.parse(name) for name in _NAMES}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}

TensorDescriptions = tuple[tuple[str, DType, Shape], ...]


def is_safetensors(body: Bytes) -> bool:
    """The upper four bytes of the header length are zero, which is never true of JSON text."""
    return body[4:_PREFIX_BYTES] == b"\0\0\0\0"


def get_header_length(body: Bytes) -> int:
    return _PREFIX_BYTES + int.from_bytes(body[:_PREFIX_BYTES], "little")


def read_header(head: Bytes, body_length: int) -> tuple[dict[str, BodyTensorRef], dict[str, str]]:
    """Return the tensors and the metadata of a body of `body_length` bytes that starts with `head`."""
    start = get_header_length(head)
    if start > body_length:
        raise Unreadable(f"safetensors: the header takes {start} bytes, but the body has {body_length}; send all of it")
    entries = loads(bytes(head[_PREFIX_BYTES:start]), "safetensors header")
    if not isinstance(entries, dict):
        raise Unreadable("safetensors header: is not a JSON object")
    metadata = entries.pop(_METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise Unreadable(f"safetensors header: {_METADATA} must map names to strings")
    tensors = {name: _read_entry(f"{name:.80}", entry, start) for name, entry in entries.items()}
    end = start
    for offset, nbytes in sorted((tensor.offset, tensor.nbytes) for tensor in tensors.values()):
        if offset != end:
            raise Unreadable(f"safetensors header: a tensor starts at {offset - start}, not at {end - start}")
        end += nbytes
    if end != body_length:
        raise Unreadable(
            f"safetensors: the header describes {end} bytes, but the body has {body_length}; "
            "send the file whole and unchanged (with curl, use --data-binary)"
        )
    return tensors, metadata


def _read_entry(field: str, entry: Any, start: int) -> BodyTensorRef:
    match entry:
        case {"dtype": str(name), "shape": list(shape), "data_offsets": [int(begin), int(end)]} if all(
            type(size) is int for size in shape
        ):
            if name not in _DTYPES:
                raise SpecError(field, f"got dtype {name!r:.80}; the dtypes are {', '.join(_NAMES)}")
            check_shape(field, shape)
            tensor = BodyTensorRef(_DTYPES[name], tuple(shape), start + begin)
            if end - begin != tensor.nbytes:
                raise Unreadable(f"{field}: has {end - begin} bytes, but {name} of shape {shape} takes {tensor.nbytes}")
            return tensor
    raise Unreadable(f"{field}: a safetensors entry has a dtype, a shape of whole numbers and two data_offsets")


def describe_tensors(tensors: Mapping[str, HostTensor]) -> TensorDescriptions:
    return tuple([(name, dtype, shape) for name, (dtype, shape, _) in tensors.items()])


def encode_header(tensors: TensorDescriptions, metadata: tuple[tuple[str, str], ...]) -> tuple[bytes, list[str]]:
    """Return a file's header, and the tensor names in the order in which their bytes must follow it."""
    offsets, end = {}, 0
    # The format allows no padding, so every tensor is aligned only in order of decreasing item size.
    for name, dtype, shape in sorted(tensors, key=lambda tensor: -tensor[1].itemsize):
        offsets[name] = (end, end := end + prod(shape) * dtype.itemsize)
    entries: dict[str, Any] = {_METADATA: dict(metadata)} if metadata else {}
    for name, dtype, shape in tensors:
        entries[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": offsets[name]}
    text = dumps(entries)
    text += b" " * (-(_PREFIX_BYTES + len(text)) % 64)
    return len(text).to_bytes(_PREFIX_BYTES, "little") + text, list(offsets)
