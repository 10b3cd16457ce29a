"""The ops as functions of values in registers. They access no memory, so any kernel can apply a chain of them."""

import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.constexpr_function
def _count_ops(ops: str) -> int:
    return len(ops.split())


@triton.constexpr_function
def _select_op(ops: str, index: int) -> str:
    return ops.split()[index]


@triton.jit
def dispatch_op(op_index: tl.tensor, x: tl.tensor, y: tl.tensor, condition: tl.tensor, OPS: tl.constexpr) -> tl.tensor:
    """Apply the op at `op_index` of the space-separated OPS. Every thread takes the same branch."""
    result = x
    for index in tl.static_range(_count_ops(OPS)):
        if op_index == index:
            result = apply_op(x, y, condition, _select_op(OPS, index)).to(x.dtype)
    return result


@triton.jit
def apply_op(x: tl.tensor, y: tl.tensor, condition: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    """`x` and `y` are both float32, float64 or int64. An op ignores the operands that it does not take."""
    if OP == "add":
        result = x + y
    elif OP == "sub":
        result = x - y
    elif OP == "mul":
        result = x * y
    elif OP == "div":
        result = tl.div_rn(x, y) if x.dtype.is_fp32() else x / y
    elif OP == "pow":
        # As compiled here, AMD's float32 pow is off by up to 30 ULPs in the emulator.
        result = _compute_integer_power(x, y) if x.dtype.is_int() else libdevice.pow(x.to(tl.float64), y.to(tl.float64))
    elif OP == "minimum":
        result = tl.where((x < y) | (x != x), x, y)
    elif OP == "maximum":
        result = tl.where((x > y) | (x != x), x, y)
    elif OP == "eq":
        result = x == y
    elif OP == "ne":
        result = x != y
    elif OP == "lt":
        result = x < y
    elif OP == "le":
        result = x <= y
    elif OP == "gt":
        result = x > y
    elif OP == "ge":
        result = x >= y
    elif OP == "where":
        result = tl.where(condition != 0, x, y)
    else:
        result = apply_unary_op(x, OP)
    return result


@triton.jit
def apply_unary_op(x: tl.tensor, OP: tl.constexpr) -> tl.tensor:
    if OP == "neg":
        result = x * -1  # Triton's `-x` is 0 - x, which gives +0 for +0.
    elif OP == "abs":
        result = tl.abs(x)
    elif OP == "relu":
        result = tl.where(x < 0, 0, x)
    elif OP == "exp":
        result = libdevice.exp(x)
    elif OP == "log":
        result = libdevice.log(x)
    elif OP == "sqrt":
        result = tl.sqrt_rn(x) if x.dtype.is_fp32() else tl.sqrt(x)
    elif OP == "rsqrt":
        result = libdevice.rsqrt(x)
    elif OP == "sin":
        result = libdevice.sin(x)
    elif OP == "cos":
        result = libdevice.cos(x)
    elif OP == "tanh":
        result = libdevice.tanh(x)
    elif OP == "sigmoid":
        result = _multiply_by_sigmoid(1.0, x)
    elif OP == "silu":
        result = _multiply_by_sigmoid(x, x)
    elif OP == "gelu":
        # For negative x, 1 + erf here and 1 + tanh below would lose every digit to cancellation.
        result = 0.5 * x * libdevice.erfc(x * -0.7071067811865476)
    else:
        tl.static_assert(OP == "gelu_tanh")
        result = _multiply_by_sigmoid(x, 1.5957691216057308 * x * (1 + 0.044715 * x * x))
    return result


@triton.jit
def _multiply_by_sigmoid(factor: tl.tensor, x: tl.tensor) -> tl.tensor:
    """The exponential is applied in two halves, because it underflows before the product does."""
    root = libdevice.exp(-0.5 * tl.abs(x))
    scale = tl.where(x < 0, root, 1.0)
    return factor * scale / (1 + root * root) * scale


@triton.jit
def _compute_integer_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Square and multiply, modulo 2^64. As in PyTorch, a negative exponent gives 0 unless `base` is 1 or -1."""
    result = tl.where((exponent < 0) & (tl.abs(base) != 1), 0, 1).to(tl.int64)
    for _ in range(63):
        result = tl.where((exponent & 1) != 0, result * base, result)
        base *= base
        exponent >>= 1
    return result
