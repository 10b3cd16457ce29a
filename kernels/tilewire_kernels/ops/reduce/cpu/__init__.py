"""Reduce on the CPU."""

from collections.abc import Callable, Mapping
from math import prod

import torch
from torch import Tensor

from tilewire_kernels.ops.reduce.cpu import reduction, segments, topk
from tilewire_kernels.ops.reduce.spec import SELECTION_OPS, Op, ReduceOptions, choose_accumulator, get_reduced_dims
from tilewire_kernels.runtime.arrays import DTYPES, TORCH_DTYPES
from tilewire_kernels.specs.layout import Shape
from tilewire_kernels.specs.operation import Layouts

_TORCH_FUNCTIONS: dict[Op, Callable[..., Tensor]] = {
    Op.SUM: torch.sum,
    Op.MEAN: torch.mean,
    Op.MAX: torch.amax,
    Op.MIN: torch.amin,
    # Before 2.16 the norm adds in order, so its error grows with the length.
    **({Op.L2: torch.linalg.vector_norm} if torch.__version__ >= "2.16" else {}),
}


def compute_outputs(inputs: Mapping[str, Tensor], options: ReduceOptions, outputs: Layouts) -> dict[str, Tensor]:
    x, dtype, dims = inputs["x"], DTYPES[inputs["x"].dtype], get_reduced_dims(options, inputs["x"].ndim)
    if "segments" not in inputs and _is_torch_accurate(x, dims, options, outputs):
        return {"out": _reduce_with_torch(options.named_ops["out"], x, dims, options.keepdim)}
    if dtype.is_float8:
        x = x.to(torch.bfloat16)  # Exact, and PyTorch has no arithmetic on float8.
    if options.k is not None:
        indices = topk.find_top_indices(x.transpose(dims[0], -1), options.k).transpose(dims[0], -1)
        return {"out": x.gather(dims[0], indices), "indices": indices}
    if not dims:
        x, dims = x[..., None], (x.ndim,)  # PyTorch interprets empty `dims` as all dimensions.
    results = {}
    for name, op in options.named_ops.items():
        accumulator = choose_accumulator(op, dtype, outputs[name].dtype, prod(x.shape[dim] for dim in dims))
        results[name] = (
            segments.reduce_segments(op, x, dims[0], inputs["segments"], accumulator)
            if "segments" in inputs
            else reduction.reduce_dims(op, x, dims, TORCH_DTYPES[accumulator], options.correction)
        ).reshape(outputs[name].shape)
    return results


def _is_torch_accurate(x: Tensor, dims: Shape, options: ReduceOptions, outputs: Layouts) -> bool:
    """Whether one PyTorch call in the dtype of `x` computes the only output accurately."""
    op, dtype = options.op, DTYPES[x.dtype]
    is_supported = (dtype.is_float and not dtype.is_float8) or (dtype.is_integer and op in SELECTION_OPS)
    if not (is_supported and dims and x.numel() and op in _TORCH_FUNCTIONS and outputs["out"].dtype == dtype):
        return False
    # PyTorch rounds to 16 bits between rows, and between threads that share an output.
    rounds_once = op == Op.SUM and x.is_contiguous() and dims[-1] - dims[0] < len(dims) and outputs["out"].numel > 1
    return dtype.itemsize != 2 or (options.mode == "set" and (rounds_once or op not in (Op.SUM, Op.MEAN)))


def _reduce_with_torch(op: Op, x: Tensor, dims: Shape, keepdim: bool) -> Tensor:
    """Make one PyTorch call, then recompute the outputs that may have overflowed or underflowed."""
    result = _TORCH_FUNCTIONS[op](x, dim=dims, keepdim=keepdim)
    if op not in SELECTION_OPS and (is_suspect := reduction.find_suspect_outputs(op, result)) is not None:
        accumulator = torch.promote_types(x.dtype, torch.float32)
        if is_suspect.all() or not x.is_contiguous():  # Gathering the rows of a broadcast could exhaust memory.
            return reduction.reduce_dims(op, x, dims, accumulator).to(x.dtype).reshape(result.shape)
        rows = x.movedim(dims, tuple(range(-len(dims), 0)))[is_suspect.squeeze(dims if keepdim else ())]
        result[is_suspect] = reduction.reduce_dims(op, rows.flatten(1), (1,), accumulator)[:, 0].to(x.dtype)
    return result
