"""Segmented reductions on the CPU."""

import numpy as np
import torch
from torch import Tensor

from tilewire_kernels.ops.reduce.cpu import reduction
from tilewire_kernels.ops.reduce.spec import SELECTION_OPS, Op, get_dtype_limits
from tilewire_kernels.runtime.arrays import DTYPES, HALF_DTYPES, TORCH_DTYPES
from tilewire_kernels.specs.dtypes import DType


def reduce_segments(op: Op, x: Tensor, dim: int, offsets: Tensor, accumulator: DType) -> Tensor:
    """Unvalidated `offsets` are clamped to the size of `dim` and made non-decreasing."""
    bounds = torch.from_numpy(np.maximum.accumulate(offsets.long().numpy().clip(0, x.shape[dim])))
    x, lengths = x.transpose(dim, 0)[int(bounds[0]) : int(bounds[-1])], bounds.diff()
    identity = get_dtype_limits(DTYPES[x.dtype])[op == Op.MIN] if op in SELECTION_OPS else 0
    # Scattering is vectorized across a row, but adds in order, which is accurate only for short segments.
    method = _scatter_rows if x.stride(0) >= 16 and (op in SELECTION_OPS or lengths.max() <= 4096) else _reduce_at

    def reduce_scaled(factor: float) -> Tensor:
        result = torch.full((len(lengths), *x.shape[1:]), identity, dtype=TORCH_DTYPES[accumulator])
        result = method(op, x if factor == 1 else x * factor, lengths, result)
        counts = lengths.view(-1, *[1] * (x.ndim - 1))
        return (result if accumulator.is_float else result.double()) / counts.clamp_min(1) if op == Op.MEAN else result

    result = reduce_scaled(1) if op in SELECTION_OPS else reduction.compute_in_range(op, reduce_scaled)
    if op == Op.MEAN:
        result[lengths == 0] = torch.nan
    return result.transpose(dim, 0)


def _scatter_rows(op: Op, x: Tensor, lengths: Tensor, result: Tensor) -> Tensor:
    segment_ids = torch.repeat_interleave(lengths, output_size=len(x)).view(-1, *[1] * (x.ndim - 1)).expand(x.shape)
    step = max(reduction.BLOCK_ELEMENTS * len(x) // max(x.numel(), 1), 1)
    for rows, index in zip(torch.split(x, step), torch.split(segment_ids, step), strict=True):
        result.scatter_reduce_(0, index, rows.to(result.dtype), f"a{op}" if op in SELECTION_OPS else "sum")
    return result


@np.errstate(all="ignore")
def _reduce_at(op: Op, x: Tensor, lengths: Tensor, result: Tensor) -> Tensor:
    ufunc, is_filled = {Op.MAX: np.maximum, Op.MIN: np.minimum}.get(op, np.add), lengths.numpy() > 0
    values, starts = (x.float() if x.dtype in HALF_DTYPES else x).numpy(), (lengths.cumsum(0) - lengths).numpy()
    result.numpy()[is_filled] = ufunc.reduceat(values, starts[is_filled], 0, result.numpy().dtype)
    return result
