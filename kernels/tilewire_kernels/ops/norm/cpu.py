"""Norm on the CPU."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from tilewire_kernels.ops.norm.spec import NormOptions
from tilewire_kernels.runtime.arrays import DTYPES, TORCH_DTYPES, StridedView
from tilewire_kernels.specs.dtypes import get_accumulator_dtype
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import Layouts

_BLOCK_ELEMENTS = 1 << 18  # Keeps the temporaries in cache.
_MAX_UNSCALED = 2.0**40
"""A denominator between this and its inverse shows that no square overflowed, and that any underflow is negligible."""
_MAX_MEAN_TO_DEVIATION = 2
"""PyTorch's layer norm loses precision in proportion to this ratio."""


def map_row_blocks(
    function: Callable[..., tuple[Tensor, ...]], matrices: Mapping[str, Tensor], dtypes: list[torch.dtype | None]
) -> tuple[Tensor, ...]:
    """Apply `function` to blocks of the rows of `matrices`. A result may be cast to its entry of `dtypes`, if any."""
    row_count, row_length = next(iter(matrices.values())).shape
    step = max(_BLOCK_ELEMENTS // row_length, 1)
    if row_count <= step:
        return function(**matrices)
    outputs: list[Tensor] = []
    for start in range(0, row_count, step):
        results = function(**{name: matrix[start : start + step] for name, matrix in matrices.items()})
        outputs = outputs or [
            StridedView.empty(Layout.dense(DTYPES[dtype or block.dtype], (row_count, block.shape[1])), block.device)[0]
            for block, dtype in zip(results, dtypes, strict=True)
        ]
        for output, block in zip(outputs, results, strict=True):
            output[start : start + step] = block
    return tuple(outputs)


def list_final_dtypes(outputs: Layouts, x: Tensor, mode: str) -> list[torch.dtype | None]:
    """Return for each output the dtype of `x`, if the epilogue would only round to that, and otherwise None."""
    return [x.dtype if out.dtype == DTYPES[x.dtype] and mode == "set" else None for out in outputs.values()]


def compute_outputs(inputs: Mapping[str, Tensor], options: NormOptions, outputs: Layouts) -> dict[str, Tensor]:
    shape = inputs["x"].shape
    dtype = TORCH_DTYPES[get_accumulator_dtype(*(DTYPES[tensor.dtype] for tensor in inputs.values()))]
    min_denominator = options.get_min_denominator(dtype == torch.float64)

    def normalize_block(
        x: Tensor, residual: Tensor | None = None, weight: Tensor | None = None, bias: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        x = x.to(dtype)
        total = x if residual is None else x + residual
        out = _normalize_unscaled(total, options.op, min_denominator)
        if out is None:
            out = _normalize_scaled(x, residual, options.op, min_denominator)
        if weight is not None:
            out.mul_(weight)
        if bias is not None:
            out.add_(bias)
        return (out,) if residual is None else (out, total)

    matrices = {name: tensor.expand(shape).reshape(-1, shape[-1]) for name, tensor in inputs.items()}
    results = map_row_blocks(normalize_block, matrices, list_final_dtypes(outputs, inputs["x"], options.mode))
    return {name: result.reshape(shape) for name, result in zip(outputs, results, strict=True)}


def _normalize_unscaled(values: Tensor, op: str, min_denominator: float) -> Tensor | None:
    """Return None if the range of `values` makes the direct formula inaccurate."""
    if op == "layer":
        out, mean, inverse = torch.native_layer_norm(values, values.shape[1:], None, None, min_denominator**2)
        if not float((mean * inverse).abs_().max()) <= _MAX_MEAN_TO_DEVIATION:
            return None
    else:
        inverse = _compute_denominator(values, op, min_denominator).reciprocal_()
        out = values * inverse
    return out if all(1 / _MAX_UNSCALED < float(extreme) < _MAX_UNSCALED for extreme in inverse.aminmax()) else None


def _normalize_scaled(x: Tensor, residual: Tensor | None, op: str, min_denominator: float) -> Tensor:
    """The algorithm of the GPU kernel: scale each row by a power of two, and subtract the mean twice."""
    values, prescale = x, x.new_ones(())
    if residual is not None:
        prescale = torch.where((x + residual).isinf().any(1, keepdim=True), prescale / 2, prescale)
        values = x * prescale + residual * prescale
    limits, lower_bound = torch.finfo(x.dtype), prescale * min_denominator
    magnitude = values.abs().amax(1, keepdim=True).maximum(lower_bound).clamp_(limits.tiny, limits.max / 4)
    scale = magnitude.frexp().mantissa / magnitude
    values = values * scale
    if op == "layer":
        values -= values.mean(1, keepdim=True)
        values -= values.mean(1, keepdim=True, dtype=torch.float64)
    return values.div_(_compute_denominator(values, op, lower_bound * scale).clamp_(min=limits.tiny))


def _compute_denominator(values: Tensor, op: str, min_denominator: Tensor | float) -> Tensor:
    square_sum = values.square().sum(1, keepdim=True)
    if op == "l2":
        return square_sum.sqrt_().maximum(torch.as_tensor(min_denominator, dtype=values.dtype))
    return square_sum.div_(values.shape[1]).add_(min_denominator**2).sqrt_()
