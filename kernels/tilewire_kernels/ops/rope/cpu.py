"""Rope on the CPU."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tilewire_kernels.ops.merge.cpu import is_finite
from tilewire_kernels.ops.rope.spec import RopeOptions, get_rotary_dim
from tilewire_kernels.runtime.arrays import DTYPES, TORCH_DTYPES
from tilewire_kernels.specs.dtypes import get_accumulator_dtype
from tilewire_kernels.specs.operation import Layouts


def compute_outputs(inputs: Mapping[str, Tensor], options: RopeOptions, outputs: Layouts) -> dict[str, Tensor]:
    dtype = TORCH_DTYPES[get_accumulator_dtype(*(DTYPES[tensor.dtype] for tensor in inputs.values()))]
    x, cos, sin = (inputs[name].to(dtype) for name in ("x", "cos", "sin"))
    rotary_dim = get_rotary_dim(x.shape, cos.shape, sin.shape)
    rotated = x[..., :rotary_dim]
    result = _rotate_pairs(rotated, cos, sin, options.interleaved)
    if not is_finite(result):
        # With tables that are scaled above 1, a product can overflow although the sum fits.
        rescaled = _rotate_pairs(rotated * 2.0**-64, cos, sin, options.interleaved).mul_(2.0**64)
        result = torch.where(result.isfinite() | rescaled.isnan(), result, rescaled)
    return {"out": result if rotary_dim == x.shape[-1] else torch.cat([result, x[..., rotary_dim:]], -1)}


def _rotate_pairs(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half = x.shape[-1] // 2
    first, second = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
    result, sin = x * cos, sin.expand_as(x)
    result[..., first].addcmul_(x[..., second], sin[..., first], value=-1)
    result[..., second].addcmul_(x[..., first], sin[..., second])
    return result
