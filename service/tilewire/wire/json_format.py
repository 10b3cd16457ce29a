"""JSON bodies, and tensors as JSON values."""

import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain
from math import prod
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import Field, ValidationError

from tilewire.errors import Invalid, Unreadable
from tilewire.wire.tensors import NUMPY_DTYPES, HostTensor
from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.specs.checks import check_shape
from tilewire_kernels.specs.dtypes import DType, DTypeName
from tilewire_kernels.specs.fields import FrozenModel, Integers
from tilewire_kernels.specs.layout import MAX_RANK

MEDIA_TYPE = "application/json"
CONTENT_TYPE = b"content-type: %b\r\n" % MEDIA_TYPE.encode()
MAX_NESTING = 32
MAX_FIELDS = 1 << 17
NON_FINITE = {"nan": np.nan, "infinity": np.inf, "inf": np.inf, "-infinity": -np.inf, "-inf": -np.inf}
_CONTAINERS = {list, dict}
_TENSOR_FIELDS = {"data"}.union(*(operation.inputs for operation in OPERATIONS.values()))
_INT64_MIN_PREFIX = b"-92233720368547"
_TOO_MANY_FIELDS = f"JSON can have at most {MAX_FIELDS} fields and list items besides tensors' data"
_TOO_DEEP = f"JSON can nest at most {MAX_NESTING} deep; give a tensor's data flat, with its shape"


class JsonTensor(FrozenModel):
    """A tensor whose data is in the JSON."""

    dtype: DTypeName | None = None
    """By default float32, but bool for true and false, and int64 for an input that holds indices."""
    shape: Integers | None = None
    """By default, inferred from the nesting of `data`."""
    data: Any = Field(examples=[[[1, 2], [3, 4]]])
    """Numbers, flat or nested. "NaN", "Infinity" and "-Infinity" may be quoted."""


def loads(text: bytes | str, field: str = "body") -> Any:
    """Parse JSON, and reject a duplicate key whose values differ. `field` names the text in an error."""
    colon_count = text.count(b":") if isinstance(text, bytes) else text.count(":")
    if colon_count > MAX_FIELDS:  # Once parsed, that many objects would take thirty times the memory of their text.
        raise Invalid(f"{field}: {_TOO_MANY_FIELDS}")
    # orjson is four times as fast, but rejects a bare NaN, hides duplicate keys, and rounds integers below int64.
    if isinstance(text, bytes) and _INT64_MIN_PREFIX not in text:
        with suppress(orjson.JSONDecodeError):
            if _count_keys(value := orjson.loads(text), field) == colon_count:
                return value
    try:
        value = json.loads(text, object_pairs_hook=merge_unique_pairs)
    except SpecError:
        raise
    except ValueError as error:
        raise Unreadable(f"{field}: is not valid JSON: {error}") from None
    except RecursionError:
        raise Invalid(f"{field}: {_TOO_DEEP}") from None
    _count_keys(value, field)
    return value


def _count_keys(value: Any, field: str) -> int:
    """Also rejects a value that is nested too deeply, or has too many items outside tensor data to validate quickly."""
    data: list[Any] = []
    level, key_count, item_count = [value], 0, 0
    for _ in range(MAX_NESTING + 1):
        objects = [item for item in level if type(item) is dict]
        lists = [item for item in level if type(item) is list]
        if not (objects or lists or data):
            return key_count
        key_count += sum(map(len, objects))
        item_count += sum(map(len, lists))
        if key_count + item_count > MAX_FIELDS:
            raise Invalid(f"{field}: {_TOO_MANY_FIELDS}")
        inner = [item for row in data if not _CONTAINERS.isdisjoint(map(type, row)) for item in row]
        level = [*chain.from_iterable(lists), *(item for item in inner if type(item) is dict)]
        data = [item for item in inner if type(item) is list]
        for name, item in chain.from_iterable(map(dict.items, objects)):
            (data if type(item) is list and name.strip().lower() in _TENSOR_FIELDS else level).append(item)
    raise Invalid(f"{field}: {_TOO_DEEP}")


def loads_object(text: bytes | str, field: str = "body") -> dict[str, Any]:
    value = loads(text, field)
    if not isinstance(value, dict):
        raise Invalid(f"{field}: got a JSON {type(value).__name__}; give an object, in braces")
    return value


def dumps(value: Any) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def merge_unique_pairs(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged = dict(pairs)
    if len(merged) < len(pairs):
        for name, value in pairs:
            if merged[name] is not value and merged[name] != value:
                raise SpecError(f"{name:.80}", "is given twice, with different values; give it once")
    return merged


def decode_tensor(field: str, value: Any, default: DType = DType.FLOAT32) -> HostTensor:
    """Parse `{"dtype", "shape", "data"}`, or bare data."""
    try:
        tensor = JsonTensor.model_validate(value if isinstance(value, dict) else {"data": value})
    except ValidationError as error:
        cause = SpecError.from_validation(error)
        raise SpecError(f"{field}.{cause.field:.80}", cause.problem) from None
    nested = np.array(tensor.data, object)
    if nested.ndim > MAX_RANK:
        raise SpecError(field, f"got data nested {nested.ndim} deep; the rank can be 0 to {MAX_RANK}")
    shape = nested.shape if tensor.shape is None else tensor.shape
    check_shape(f"{field}.shape", shape)
    values = nested.reshape(-1)
    value_types = set(map(type, values))
    if not value_types <= {bool, int, float}:
        values = np.array([_parse_number(field, item) for item in values], object)
    if prod(shape) != nested.size or (nested.ndim > 1 and nested.size and nested.shape != shape):
        raise SpecError(
            field, f"got data of shape {list(nested.shape)}; shape {list(shape)} takes {prod(shape)} values"
        )
    dtype = tensor.dtype or (DType.BOOL if value_types == {bool} else default)
    return HostTensor(
        dtype, shape, (_convert_floats if dtype.is_float else _convert_integers)(field, values, dtype).tobytes()
    )


def _parse_number(field: str, value: Any) -> float:
    if isinstance(value, int | float):
        return value
    if isinstance(value, str) and (literal := value.strip().lower().removeprefix("+")) in NON_FINITE:
        return NON_FINITE[literal]
    if isinstance(value, list):
        raise SpecError(field, "got rows of unequal length or depth; make them equal, or give flat data and a shape")
    raise SpecError(field, f'got {json.dumps(value):.80}; values are numbers, "NaN", "Infinity" or "-Infinity"')


def _convert_floats(field: str, values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    try:
        float64_values = values.astype(np.float64)
    except OverflowError:
        raise SpecError(field, f"got an integer too large for {dtype}") from None
    with np.errstate(all="ignore"):
        converted = float64_values.astype(NUMPY_DTYPES[dtype])
        changed = (np.isfinite(float64_values) != np.isfinite(converted)) | (
            np.isnan(float64_values) != np.isnan(converted)
        )
    if changed.any():
        raise SpecError(field, f"got {float64_values[changed][0]}, which {dtype} cannot hold; use a wider dtype")
    return converted


def _convert_integers(field: str, values: NDArray[Any], dtype: DType) -> NDArray[Any]:
    with suppress(OverflowError, ValueError):
        if ((converted := values.astype(NUMPY_DTYPES[dtype])) == values).all():
            return converted
    low, high = (0, 1) if dtype == DType.BOOL else (np.iinfo(dtype.value).min, np.iinfo(dtype.value).max)
    invalid_value = next(value for value in values if not low <= value <= high or value % 1)
    raise SpecError(field, f"got {invalid_value!s:.80}; {dtype} holds whole numbers from {low} to {high}")


def encode_values(tensor: HostTensor) -> Any:
    """Return a tensor's flat data, for `dumps`."""
    values = tensor.numpy().reshape(-1)
    if tensor.dtype == DType.BOOL:
        return values.view(np.uint8) != 0
    if not tensor.dtype.is_float:
        return values
    with np.errstate(invalid="ignore"):
        values = values.astype(np.float64 if tensor.dtype == DType.FLOAT64 else np.float32)
    non_finite = values[~np.isfinite(values)]
    # orjson writes each value that is not finite as null.
    literals = np.where(
        np.isnan(non_finite), b'"NaN"', np.where(non_finite > 0, b'"Infinity"', b'"-Infinity"')
    ).tolist()
    return orjson.Fragment(dumps(values).replace(b"null", b"%b") % tuple(literals)) if literals else values


def encode_tensors(tensors: Mapping[str, HostTensor]) -> dict[str, Any]:
    return {
        name: {"dtype": tensor.dtype.value, "shape": tensor.shape, "data": encode_values(tensor)}
        for name, tensor in tensors.items()
    }
