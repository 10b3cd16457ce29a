"""Converts NumPy arrays and torch tensors to bytes and back. Large contiguous tensors are not copied."""

import ctypes
import sys
from functools import cache
from typing import Any

import numpy as np

from tilewire.errors import Invalid
from tilewire.wire.tensors import NUMPY_DTYPES, BodyTensorRef, HostTensor
from tilewire_kernels.specs.dtypes import INTEGER_BY_ITEMSIZE, DType

_DTYPES = {numpy_dtype: dtype for dtype, numpy_dtype in NUMPY_DTYPES.items()}
_BYTE = np.dtype(np.uint8)
_MAX_COPIED_BYTES = 1 << 15  # Copying this many bytes is faster than creating a view of them.


def is_torch(value: object) -> bool:
    """Does not import torch: if `value` is a torch tensor, torch is already imported."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


@cache
def _get_torch_dtype_maps() -> tuple[dict[Any, DType], dict[DType, Any]]:
    import torch

    to_torch = {dtype: getattr(torch, dtype) for dtype in DType}
    return {torch_dtype: dtype for dtype, torch_dtype in to_torch.items()}, to_torch


def pack_numpy(field: str, tensor: Any) -> HostTensor:
    if type(tensor) is not np.ndarray and np.ma.is_masked(tensor):
        raise Invalid(f"{field}: got a masked array, whose mask would be lost; fill it first")
    array = np.asarray(tensor)
    if not (dtype := _DTYPES.get(array.dtype)):
        if array.dtype.isnative:
            raise _create_dtype_error(field, array.dtype)
        return pack_numpy(field, array.astype(array.dtype.newbyteorder()))
    return HostTensor(
        dtype, array.shape, array.tobytes() if array.nbytes <= _MAX_COPIED_BYTES else array.ravel().view(_BYTE).data
    )


def pack_torch(field: str, tensor: Any) -> HostTensor:
    from_torch, to_torch = _get_torch_dtype_maps()
    if not (dtype := from_torch.get(tensor.dtype)):
        raise _create_dtype_error(field, tensor.dtype)
    is_dense = type(tensor) is sys.modules["torch"].Tensor and tensor.is_cpu and tensor.is_contiguous()
    if (
        is_dense
        and (nbytes := tensor.nbytes) <= _MAX_COPIED_BYTES
        and not tensor.is_neg()
        and (address := tensor.data_ptr())
    ):
        return HostTensor(dtype, tuple(tensor.shape), ctypes.string_at(address, nbytes))
    # torch cannot convert bfloat16 or float8 to or from NumPy, so the bits are viewed as integers.
    bits = tensor.resolve_neg().contiguous().view(to_torch[INTEGER_BY_ITEMSIZE[dtype.itemsize]]).numpy(force=True)
    return HostTensor(dtype, bits.shape, bits.ravel().view(_BYTE).data)


def as_tensor(field: str, value: Any) -> Any:
    """Return an array or a torch tensor, stacking a list of them. For nested numbers, sent as JSON, return None."""
    if hasattr(value, "dtype"):
        return value
    if hasattr(value, "__array__"):
        return np.asarray(value)
    if not _contains_tensors(value):
        return None
    parts = [as_tensor(field, part) for part in value]
    try:
        return (sys.modules["torch"] if is_torch(parts[0]) else np).stack(parts)
    except (ValueError, TypeError, RuntimeError) as error:
        raise Invalid(f"{field}: got a list of tensors that do not stack: {error}") from None


def _contains_tensors(value: Any) -> bool:
    if not (isinstance(value, list | tuple) and value):
        return False
    return bool(getattr(value[0], "ndim", 0)) or _contains_tensors(value[0])


def unpack_tensor(body: memoryview, tensor: BodyTensorRef, device: Any) -> Any:
    """Return a view of `body`: a NumPy array if `device` is None, and otherwise a torch tensor, moved to `device`."""
    dtype, shape, offset = tensor
    if device is None:
        return np.ndarray(shape, NUMPY_DTYPES[dtype], body, offset)
    to_torch = _get_torch_dtype_maps()[1]
    bits = np.ndarray(shape, NUMPY_DTYPES[INTEGER_BY_ITEMSIZE[dtype.itemsize]], body, offset)
    on_host = sys.modules["torch"].from_numpy(bits).view(to_torch[dtype])
    return on_host if device == "cpu" else on_host.to(device)


def _create_dtype_error(field: str, dtype: object) -> Invalid:
    return Invalid(f"{field}: got {dtype}; the dtypes are {', '.join(DType)}")
