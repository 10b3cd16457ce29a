"""Loads the operands, applies one op and stores the result."""

import triton
import triton.language as tl

from tilewire_kernels.device import epilogue, tiles
from tilewire_kernels.device.casts import decode_values, get_storage_type
from tilewire_kernels.ops.elementwise import arguments
from tilewire_kernels.ops.elementwise.arguments import IndexSpace, OperandArgs
from tilewire_kernels.ops.elementwise.kernels.functions import dispatch_op
from tilewire_kernels.planning.arguments import OutputArgs

_NUMBER = tl.constexpr(arguments.NUMBER)
_VECTOR = tl.constexpr(arguments.VECTOR)
_BROADCAST = tl.constexpr(arguments.BROADCAST)


@triton.jit
def apply_elementwise(
    operands: tl.tuple,  # x, then y and the condition if any of OPS takes them.
    out: OutputArgs,
    out_strides: tl.tuple,
    space: IndexSpace,
    op_index: tl.tensor,
    OPS: tl.constexpr,
    COMPUTE_DTYPE: tl.constexpr,
    VECTOR_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Compute BLOCK_SIZE vectors of VECTOR_SIZE contiguous elements."""
    index = tiles.get_tile_indices(tl.program_id(0), BLOCK_SIZE)[None, :]
    mask = index < space.total
    x_offset, out_offset = tiles.compute_offsets(index, space.rank, space.sizes, operands[0].strides, out_strides)
    if len(operands) > 1:
        y_offset, condition_offset = tiles.compute_offsets(
            index, space.rank, space.sizes, operands[1].strides, operands[len(operands) - 1].strides
        )
    x = _load_operand(operands[0], x_offset, mask, COMPUTE_DTYPE, VECTOR_SIZE)
    y = _load_operand(operands[1], y_offset, mask, COMPUTE_DTYPE, VECTOR_SIZE) if len(operands) > 1 else x
    condition = (
        _load_operand(operands[2], condition_offset, mask, COMPUTE_DTYPE, VECTOR_SIZE) if len(operands) > 2 else x
    )
    result = dispatch_op(op_index, x, y, condition, OPS)
    epilogue.store_output(out, out_offset * VECTOR_SIZE + tl.arange(0, VECTOR_SIZE)[:, None], result, mask)


@triton.jit
def _load_operand(
    operand: OperandArgs, offset: tl.tensor, mask: tl.tensor, COMPUTE_DTYPE: tl.constexpr, VECTOR_SIZE: tl.constexpr
) -> tl.tensor:
    """`kind` masks the loads. A branch would wait for one operand before it requests the next."""
    COMPUTE_TYPE: tl.constexpr = get_storage_type(COMPUTE_DTYPE)
    base = operand.base.to(tl.pointer_type(get_storage_type(operand.dtype)))
    repeated = operand.number.to(tl.int32 if COMPUTE_DTYPE == "float32" else tl.int64).to(COMPUTE_TYPE, bitcast=True)
    stored = tl.load(
        base + (offset * VECTOR_SIZE + tl.arange(0, VECTOR_SIZE)[:, None]), mask & (operand.kind == _VECTOR)
    )
    if VECTOR_SIZE > 1:
        element = decode_values(tl.load(base + offset, mask & (operand.kind == _BROADCAST)), operand.dtype)
        repeated = tl.where(operand.kind == _NUMBER, repeated, element.to(COMPUTE_TYPE))
    return tl.where(operand.kind == _VECTOR, decode_values(stored, operand.dtype).to(COMPUTE_TYPE), repeated)
