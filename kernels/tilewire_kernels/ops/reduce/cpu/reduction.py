"""Each op over a set of dimensions on the CPU. Results keep those dimensions, with size 1.

A large tensor is reduced block by block, so that widened copies and temporaries stay in the cache.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf, prod

import numpy as np
import torch
from torch import Tensor

from tilewire_kernels.ops.reduce.spec import Op, get_dtype_limits
from tilewire_kernels.runtime.arrays import DTYPES, HALF_DTYPES
from tilewire_kernels.specs.layout import Shape

_SQUARING_OPS = (Op.SUMSQ, Op.L2, Op.VAR, Op.STD)
BLOCK_ELEMENTS = 1 << 18
_MIN_CONTIGUOUS_ELEMENTS = 4096


def reduce_dims(op: Op, x: Tensor, dims: Shape, accumulator: torch.dtype, correction: float = 0) -> Tensor:
    match op:
        case Op.ARGMAX | Op.ARGMIN:
            return _find_extreme_index(op, x, dims)
        case Op.MAX | Op.MIN | Op.ABSMAX | Op.ANY | Op.ALL:
            return _find_extreme(op, x, dims, accumulator)
        case Op.PROD:
            return _compute_product(x, dims, accumulator)
        case Op.LOGSUMEXP:
            return reduce_in_blocks(lambda x: x.to(accumulator).logsumexp(dims, True), torch.logaddexp, dims, x)
    compute = partial(_compute_from_sums, op, dims, accumulator, correction)
    return reduce_in_blocks(lambda x: compute_in_range(op, partial(compute, x)), None, dims, x)


def find_suspect_outputs(op: Op, result: Tensor) -> Tensor | None:
    """Return the mask of outputs that are not finite or whose squares may have underflowed, or None if none are."""
    lower_bound = _get_scale(result) ** {Op.SUMSQ: -1, Op.VAR: -1}.get(op, -0.5) if op in _SQUARING_OPS else -inf
    if not (result.is_floating_point() and result.numel()) or all(
        lower_bound < extreme.item() < inf for extreme in result.aminmax()
    ):
        return None
    return ~((result > lower_bound) & (result < inf))


def compute_in_range(op: Op, compute: Callable[[float], Tensor]) -> Tensor:
    """Return `compute(1)`, where `compute(factor)` is the result of `op` for the elements multiplied by `factor`.

    Suspect outputs are recomputed with a power-of-two `factor`: below 1 if they are not finite, and otherwise above.
    """
    result = compute(1)
    if (is_suspect := find_suspect_outputs(op, result)) is not None:
        overflow = ~result.isfinite(), _get_scale(result), inf
        underflow = is_suspect & result.isfinite(), 1 / _get_scale(result), 1
        for mask, scale, max_valid in overflow, underflow:
            if mask.any():
                retried = compute(1 / scale) * scale * (scale if op in (Op.SUMSQ, Op.VAR) else 1)
                # If scaling up overflows, the elements were too large to underflow. NaN never improves a result.
                result = torch.where(mask & (retried.abs() <= max_valid), retried, result)
    return result


def _get_scale(result: Tensor) -> float:
    """Return the limit that `kernels/scaling.py` uses for the accumulator of `result`."""
    return 2.0**704 if result.dtype == torch.float64 else 2.0**88


def _compute_from_sums(
    op: Op, dims: Shape, accumulator: torch.dtype, correction: float, x: Tensor, factor: float
) -> Tensor:
    count = prod(x.shape[dim] for dim in dims)

    def sum_block(block: Tensor, mean: Tensor | None = None) -> Tensor:
        values = block.to(accumulator) if factor == 1 else block.to(accumulator) * factor
        if mean is None:
            return (values.abs() if op == Op.L1 else values.square() if op in (Op.SUMSQ, Op.L2) else values).sum(
                dims, True
            )
        deviations = values - mean
        return torch.stack([deviations.sum(dims, True), deviations.square_().sum(dims, True)], -1)

    result = reduce_in_blocks(sum_block, torch.add, dims, x)
    if op in (Op.MEAN, Op.VAR, Op.STD):
        result = (result if accumulator.is_floating_point else result.double()) / count
    if op in (Op.VAR, Op.STD):
        # The sum of the deviations cancels the rounding error of the mean. `abs` keeps an overflow visible.
        total, squares = reduce_in_blocks(sum_block, torch.add, dims, x, result).unbind(-1)
        result = (squares - total * (total / count)).abs_() / max(count - correction, 0)
    return result.sqrt_() if op in (Op.L2, Op.STD) else result


def _find_extreme(op: Op, x: Tensor, dims: Shape, accumulator: torch.dtype) -> Tensor:
    is_min, is_boolean = op in (Op.MIN, Op.ALL), op in (Op.ANY, Op.ALL) or (x.dtype == torch.bool and op != Op.ABSMAX)
    if not x.numel():
        identity = is_min if is_boolean else 0 if op == Op.ABSMAX else get_dtype_limits(DTYPES[x.dtype])[is_min]
        return x.sum(dims, True, dtype=accumulator).fill_(identity)

    def reduce_block(block: Tensor) -> Tensor:
        # PyTorch has vectorized loops for uint8, but not for bool.
        values = (
            block.bool().view(torch.uint8) if is_boolean else block.to(accumulator).abs() if op == Op.ABSMAX else block
        )
        return values.amin(dims, True) if is_min else values.amax(dims, True)

    return reduce_in_blocks(reduce_block, torch.minimum if is_min else torch.maximum, dims, x)


def _find_extreme_index(op: Op, x: Tensor, dims: Shape) -> Tensor:
    axis = dims[0]
    x = x.movedim(dims, tuple(range(axis, axis + len(dims)))).flatten(axis, axis + len(dims) - 1)
    # Both of these are several times faster than PyTorch's argmax and argmin.
    if x.stride(axis) == 1 and x.dtype not in HALF_DTYPES:
        return torch.from_numpy(getattr(x.numpy(), op)(axis, keepdims=True))
    return (x.max if op == Op.ARGMAX else x.min)(axis, True).indices


def _compute_product(x: Tensor, dims: Shape, accumulator: torch.dtype) -> Tensor:
    def multiply_block(block: Tensor) -> Tensor:
        return torch.from_numpy(block.to(accumulator).numpy().prod(dims, keepdims=True))

    def multiply_split(pairs: Tensor) -> Tensor:
        """Multiply (mantissa, exponent) pairs, which lie along the last dimension, with no limit on the exponent."""
        mantissa, shifts = np.frexp(pairs[..., 0].numpy())
        exponent = pairs[..., 1].sum(dims, True) + torch.from_numpy(shifts).sum(dims, True)
        while (size := mantissa.shape[dim := max(dims, key=mantissa.shape.__getitem__)]) > 1:
            mantissa, shifts = np.frexp(np.multiply.reduceat(mantissa, np.arange(0, size, 512), dim))
            exponent += torch.from_numpy(shifts).sum(dims, True)
        return torch.stack([torch.from_numpy(mantissa), exponent], -1)

    # NumPy checks the processor's flags, which record an overflow or underflow in any partial product.
    with suppress(FloatingPointError), np.errstate(over="raise", under="raise", invalid="ignore"):
        return reduce_in_blocks(multiply_block, lambda *halves: multiply_block(torch.cat(halves, dims[0])), dims, x)
    with np.errstate(all="ignore"):
        pairs = reduce_in_blocks(
            lambda block: multiply_split(torch.stack([block.double(), torch.zeros(block.shape)], -1)),
            lambda *halves: multiply_split(torch.cat(halves, dims[0])),
            dims,
            x,
        ).numpy()
        return torch.from_numpy(np.ldexp(pairs[..., 0], pairs[..., 1].astype(np.int64)))


def reduce_in_blocks(
    reduce: Callable[..., Tensor],
    merge: Callable[[Tensor, Tensor], Tensor] | None,
    dims: Shape,
    x: Tensor,
    *per_output: Tensor,
) -> Tensor:
    """Apply `reduce`, which keeps `dims` with size 1, to blocks of `x` and the matching blocks of `per_output`.

    `merge` combines the results for the halves of a reduced dimension. If it is None, only kept dimensions are split.
    """
    splittable = [axis for axis in range(x.ndim) if x.shape[axis] > 1 and x.numel() > BLOCK_ELEMENTS]
    # Splitting a kept dimension needs no merge, but must leave long contiguous ranges.
    preferred = [
        axis
        for axis in splittable
        if axis not in dims and not 0 < x.shape[axis] * x.stride(axis) <= 2 * _MIN_CONTIGUOUS_ELEMENTS
    ]
    if not (preferred or (merge and splittable)):
        return reduce(x, *per_output)
    axis = max(preferred or splittable, key=x.stride)
    if merge and axis in dims:
        return merge(*(reduce_in_blocks(reduce, merge, dims, half, *per_output) for half in x.chunk(2, axis)))
    min_step = _MIN_CONTIGUOUS_ELEMENTS // x.stride(axis) if preferred and x.stride(axis) else 1
    step = max(BLOCK_ELEMENTS * x.shape[axis] // x.numel(), min_step, 1)
    blocks = zip(*(torch.split(tensor, step, axis) for tensor in (x, *per_output)), strict=True)
    # Small results that stayed allocated would fragment the heap, and each block's temporaries would page-fault.
    for index, block in enumerate(blocks):
        part = reduce_in_blocks(reduce, merge, dims, *block)
        if index == 0:
            result = part.new_empty(*part.shape[:axis], x.shape[axis], *part.shape[axis + 1 :])
        result.narrow(axis, index * step, part.shape[axis]).copy_(part)
        del part
    return result
