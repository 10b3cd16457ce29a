"""Triton's signature type name for each kind of parameter."""

from tilewire_kernels.planning.variant import Float, Int, Param, Pointer
from tilewire_kernels.specs.dtypes import DType

_ELEMENT_TYPES: dict[DType | None, str] = {
    DType.FLOAT64: "fp64",
    DType.FLOAT32: "fp32",
    DType.FLOAT16: "fp16",
    DType.BFLOAT16: "bf16",
    DType.INT64: "i64",
    DType.INT32: "i32",
    DType.INT16: "i16",
    DType.INT8: "i8",
}


def get_type_name(param: Param) -> str:
    if isinstance(param, Int):
        return f"i{param.bits}"
    if isinstance(param, Float):
        return "fp32"
    element = _ELEMENT_TYPES.get(param.dtype, "u8")
    return f"*{element}" if isinstance(param, Pointer) else f"tensordesc<{element}{list(param.block)}>"
