"""Small kernels with known results. Their compiled code tests the emulator independently of Tilewire's kernels."""

import triton
import triton.language as tl


@triton.jit
def _store_row(out, row, values, SIZE: tl.constexpr):
    tl.store(out + row * SIZE + tl.arange(0, SIZE), values)


@triton.jit
def integer_ops(x, y, out, SIZE: tl.constexpr):
    a, b = tl.load(x + tl.arange(0, SIZE)), tl.load(y + tl.arange(0, SIZE))
    results = a // b, a % b, a * b, a >> (b & 7), a << (b & 7), tl.abs(a) - b, tl.maximum(a, b), tl.cumsum(a)
    for row in tl.static_range(len(results)):
        _store_row(out, row, results[row], SIZE)


@triton.jit
def scalar_ops(x, y, out, SIZE: tl.constexpr):
    """A block for each element, so that the scalar unit does the work."""
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    a, b = tl.load(x + index), tl.load(y + index)
    results = a // b, a % b, a * b, a >> (b & 7), a << (b & 7), tl.abs(a) - b, tl.maximum(a, b)
    for row in tl.static_range(len(results)):
        tl.store(out + row * SIZE + index, results[row])
    tl.atomic_add(out + len(results) * SIZE, a)


@triton.jit
def float_ops(x, y, out, SIZE: tl.constexpr):
    a, b = tl.load(x + tl.arange(0, SIZE)), tl.load(y + tl.arange(0, SIZE))
    magnitude = tl.abs(a)
    results = (
        a / b,
        a * b - 3,
        tl.exp(a),
        tl.log(magnitude),
        tl.sqrt(magnitude),
        tl.floor(a),
        a.to(tl.int64),
        a - tl.max(b),
    )
    for row in tl.static_range(len(results)):
        _store_row(out, row, results[row], SIZE)


@triton.jit
def matrix_product(x, y, out, SIZE: tl.constexpr):
    square = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    a, b = tl.load(x + square), tl.load(y + square)
    tl.store(out + square, tl.dot(a, b, input_precision="ieee", out_dtype=out.dtype.element_ty))
