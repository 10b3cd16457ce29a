"""Softmax on the CPU."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from tilewire_kernels.ops.norm.cpu import list_final_dtypes, map_row_blocks
from tilewire_kernels.ops.softmax.spec import SoftmaxOptions
from tilewire_kernels.specs.operation import Layouts

_MAX_FUSED_LENGTH = 1 << 12
"""PyTorch's softmax sums a row sequentially, so its rounding error grows with the length. That of `sum` does not."""


def compute_outputs(inputs: Mapping[str, Tensor], options: SoftmaxOptions, outputs: Layouts) -> dict[str, Tensor]:
    x = inputs["x"].movedim(options.dim, -1)
    (out,) = map_row_blocks(
        partial(_compute_softmax, log=options.log),
        {"x": x.reshape(-1, x.shape[-1])},
        list_final_dtypes(outputs, x, options.mode),
    )
    return {"out": out.reshape(x.shape).movedim(-1, options.dim)}


def _compute_softmax(x: Tensor, log: bool) -> tuple[Tensor]:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    if x.shape[1] <= _MAX_FUSED_LENGTH:
        out = x.log_softmax(1) if log else x.softmax(1)
        if not out[:, 0].isnan().any():  # An infinite maximum makes the whole row NaN.
            return (out,)
    row_max = x.amax(1, keepdim=True)
    shifted = x - row_max.masked_fill_(row_max == -torch.inf, 0)
    if row_max.isinf().any():
        shifted.masked_fill_(x == torch.inf, 0)
    weights = shifted.exp()
    row_sum = weights.sum(1, keepdim=True).clamp_(min=1)  # Only a row of -inf has a smaller sum.
    return (shifted.sub_(row_sum.log_()) if log else weights.div_(row_sum),)
