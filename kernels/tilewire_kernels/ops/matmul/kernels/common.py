"""Addressing and bias code shared by the matmul kernels."""

import triton
import triton.language as tl

from tilewire_kernels.device.casts import decode_values, get_storage_type
from tilewire_kernels.ops.matmul import arguments
from tilewire_kernels.ops.matmul.arguments import MatrixArgs

_BIAS_INPUT_DTYPE = tl.constexpr(arguments.BIAS_INPUT_DTYPE)
_BIAS_ACCUMULATOR_DTYPE = tl.constexpr(arguments.BIAS_ACCUMULATOR_DTYPE)


@triton.jit
def compute_offsets(tensor: MatrixArgs, batch: tl.tuple, row: tl.tensor, col: tl.tensor) -> tl.tensor:
    return (
        batch[0] * tensor.outer_stride
        + batch[1] * tensor.inner_stride
        + row[:, None] * tensor.row_stride
        + col[None, :] * tensor.col_stride
    )


@triton.jit
def add_bias(
    acc: tl.tensor,
    base: tl.tensor,
    element_offsets: tl.tensor,
    mask: tl.tensor,
    bias_kind: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    if bias_kind == _BIAS_INPUT_DTYPE:
        acc += decode_values(tl.load(base.to(tl.pointer_type(get_storage_type(DTYPE))) + element_offsets, mask), DTYPE)
    elif bias_kind == _BIAS_ACCUMULATOR_DTYPE:
        acc += tl.load(base.to(tl.pointer_type(acc.dtype)) + element_offsets, mask)
    return acc
