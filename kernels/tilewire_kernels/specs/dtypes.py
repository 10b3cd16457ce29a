"""Element types and their aliases."""

from enum import StrEnum
from typing import Annotated, Self

from pydantic import BeforeValidator


class DType(StrEnum):
    """An element type. Its value is the name that torch and NumPy (with ml_dtypes) both use."""

    itemsize: int
    aliases: tuple[str, ...]

    def __new__(cls, name: str, itemsize: int = 0, *aliases: str) -> Self:
        member = str.__new__(cls, name)
        member._value_ = name
        member.itemsize = itemsize
        member.aliases = aliases
        return member

    FLOAT64 = "float64", 8, "f64", "fp64", "double"
    FLOAT32 = "float32", 4, "f32", "fp32", "float"
    FLOAT16 = "float16", 2, "f16", "fp16", "half"
    BFLOAT16 = "bfloat16", 2, "bf16"
    FLOAT8_E4M3 = "float8_e4m3fn", 1, "f8_e4m3", "fp8_e4m3", "float8_e4m3", "e4m3", "e4m3fn"
    FLOAT8_E5M2 = "float8_e5m2", 1, "f8_e5m2", "fp8_e5m2", "e5m2"
    INT64 = "int64", 8, "i64", "long"
    INT32 = "int32", 4, "i32"
    INT16 = "int16", 2, "i16", "short"
    INT8 = "int8", 1, "i8"
    UINT8 = "uint8", 1, "u8"
    BOOL = "bool", 1, "boolean"

    @classmethod
    def parse(cls, value: object) -> "DType":
        """Parse a name such as `bf16` or `FP16`, or a torch or NumPy dtype."""
        name = str(getattr(value, "__name__", value)).strip().lower().rpartition(".")[2]
        if name not in _DTYPES_BY_NAME:
            raise ValueError(f"got {value!r:.80}; the dtypes are {', '.join(cls)}")
        return _DTYPES_BY_NAME[name]

    @property
    def is_float(self) -> bool:
        return "float" in self

    @property
    def is_float8(self) -> bool:
        return self.startswith("float8")

    @property
    def is_integer(self) -> bool:
        """True for the integer types, excluding bool."""
        return "int" in self


_DTYPES_BY_NAME = {name: dtype for dtype in DType for name in (dtype.value, *dtype.aliases)}

DTypeName = Annotated[DType, BeforeValidator(DType.parse)]
"""A pydantic field that accepts any alias of a dtype."""

HALF_DTYPES = (DType.FLOAT16, DType.BFLOAT16)
FLOAT8_DTYPES = (DType.FLOAT8_E4M3, DType.FLOAT8_E5M2)
INTEGER_BY_ITEMSIZE = {1: DType.UINT8, 2: DType.INT16, 4: DType.INT32, 8: DType.INT64}
"""The integer dtype used to copy an element bitwise, by element size in bytes."""


def get_accumulator_dtype(*dtypes: DType) -> DType:
    """Return the dtype in which values of `dtypes` are summed."""
    if not any(dtype.is_float for dtype in dtypes):
        return DType.INT64
    if all(dtype.is_float and dtype.itemsize <= 4 for dtype in dtypes):
        return DType.FLOAT32
    return DType.FLOAT64
