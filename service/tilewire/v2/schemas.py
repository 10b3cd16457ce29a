"""The JSON schemas of the protocol's requests."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from tilewire.jobs.regions import RegionSlice
from tilewire_kernels.specs.dtypes import DType, DTypeName
from tilewire_kernels.specs.fields import Flag, FrozenModel, Integer, Integers

_DATATYPE_NAMES = ("FP64", "FP32", "FP16", "BF16", "INT64", "INT32", "INT16", "INT8", "UINT8", "BOOL")
DATATYPES = {DType.parse(name): name for name in _DATATYPE_NAMES}
"""The protocol's names for dtypes. It has none for float8, which is sent as UINT8 with a `dtype` parameter."""

Text = Annotated[str, Field(max_length=256)]
Size = Annotated[Integer, Field(ge=0)]


def _parse_datatype(name: object) -> DType:
    try:
        return DType.parse(name)
    except ValueError:
        raise ValueError(f"got {name!r:.80}; the datatypes are {', '.join(_DATATYPE_NAMES)}") from None


def _check_object_name(key: str) -> str:
    if not (re.fullmatch(r"/*[^/]+", key) and key.isprintable() and key.strip("/.")):
        raise ValueError(f"got {key!r:.80}; give the name that shm_open was given, such as /input, and not a path")
    return key


class Message(FrozenModel):
    @model_validator(mode="before")
    @classmethod
    def _drop_null_fields(cls, fields: Any) -> Any:
        return {name: value for name, value in fields.items() if value is not None} if type(fields) is dict else fields


class TensorParameters(Message):
    shared_memory_region: Text | None = None
    shared_memory_offset: Size = 0
    shared_memory_byte_size: Size | None = None

    @model_validator(mode="after")
    def _check_region_fields(self) -> Self:
        if (self.shared_memory_region is None) != (self.shared_memory_byte_size is None):
            raise ValueError("got only one of shared_memory_region and shared_memory_byte_size; give both")
        return self

    @property
    def region_slice(self) -> RegionSlice | None:
        if self.shared_memory_region is None or self.shared_memory_byte_size is None:
            return None
        return RegionSlice(self.shared_memory_region, self.shared_memory_offset, self.shared_memory_byte_size)


class InputParameters(TensorParameters):
    binary_data_size: Size | None = None
    """The size of this tensor's binary data, which follows the JSON."""
    dtype: DTypeName | None = None
    """The float8 dtype whose bits a UINT8 tensor holds."""
    view: Any = None
    """The steps of a view, as JSON text."""


class OutputParameters(TensorParameters):
    binary_data: Flag | None = None
    """Overrides the request's `binary_data_output`."""


class RequestParameters(Message):
    """The operation's options, and the protocol's own parameters."""

    model_config = ConfigDict(extra="allow")

    binary_data_output: Flag = False
    """Send the outputs as bytes after the JSON."""
    timeout: Annotated[Size, Field(le=10**12)] = 0
    """In microseconds; 0 for none."""


class RequestInput(Message):
    name: Text
    datatype: Annotated[DType, BeforeValidator(_parse_datatype, json_schema_input_type=str)] = Field(examples=["FP32"])
    shape: Integers
    parameters: InputParameters = InputParameters()
    data: Any = None
    """Numbers, flat or nested."""


class RequestOutput(Message):
    name: Text
    parameters: OutputParameters = OutputParameters()


class InferenceRequest(Message):
    id: Text | None = None
    """Echoed in the response."""
    model_name: Text | None = None
    """Some clients repeat the URL's model here."""
    parameters: RequestParameters = RequestParameters()
    inputs: list[RequestInput] = Field([], max_length=64)
    outputs: list[RequestOutput] = Field([], max_length=64)
    """By default, all outputs."""


class Registration(Message):
    key: Annotated[Text, AfterValidator(_check_object_name)]
    """The name that the shared memory object was created under."""
    offset: Size = 0
    byte_size: Annotated[Integer, Field(gt=0)]
