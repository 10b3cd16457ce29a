"""Merge on the CPU."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from tilewire_kernels.runtime.arrays import DTYPES, StridedView
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import Layouts, Options

_SMALL_SHARD_ELEMENTS = 1 << 15  # Up to this many elements, a call per shard costs more than storing all products.
_BLOCK_ELEMENTS = 1 << 19  # Keeps the float32 sums in cache.


def compute_outputs(inputs: Mapping[str, Tensor], options: Options, outputs: Layouts) -> dict[str, Tensor]:
    may_round = outputs["out"].dtype == DTYPES[inputs["parts"].dtype] and options.mode == "set"
    # FlashAttention-2 marks an empty shard with +inf.
    lse = inputs["lse"].float().nan_to_num(math.nan, -math.inf, -math.inf)
    return dict(zip(("out", "lse"), merge_shards(inputs["parts"], lse, may_round), strict=True))


def is_finite(tensor: Tensor) -> bool:
    """Return whether every element is finite. Unlike `isfinite().all()`, this takes one pass and allocates nothing."""
    return not tensor.numel() or all(map(math.isfinite, tensor.aminmax()))


def merge_shards(parts: Tensor, lse: Tensor, may_round: bool = False) -> tuple[Tensor, Tensor]:
    """Return `out` and `lse`. `out` is float32, or possibly has the dtype of `parts` if `may_round` is set."""
    weights = lse.softmax(0).unsqueeze_(-1)
    if not lse.numpy().min(initial=0) > -torch.inf:
        # An empty shard contributes nothing, even if its part is NaN.
        is_empty = lse[..., None] == -torch.inf
        parts, weights = parts.masked_fill(is_empty, 0), weights.masked_fill(is_empty, 0)
    out = Layout.dense(DTYPES[parts.dtype] if may_round else DType.FLOAT32, parts.shape[1:])
    if out.numel <= _SMALL_SHARD_ELEMENTS or not lse.numel():
        total = (parts * weights).sum(0)
    else:
        total, shard_count, head_dim = StridedView.empty(out, lse.device).memory, len(lse), out.shape[-1]
        _accumulate_parts(
            total.view(-1, head_dim), parts.reshape(shard_count, -1, head_dim), weights.reshape(shard_count, -1, 1)
        )
    if parts.dtype == torch.float32 and not is_finite(total):
        # The weights' sum can round to over 1, which pushes an average of the largest finite values past them.
        half = (parts * (weights / 2)).sum(0)
        total = torch.where(half.isinf(), half, (2 * half).nan_to_num(math.nan))
    return total, lse.logsumexp(0)


def _accumulate_parts(out: Tensor, parts: Tensor, weights: Tensor) -> None:
    step = max(_BLOCK_ELEMENTS // out.shape[1], 1)
    for start in range(0, len(out), step):
        (part, weight), *others = zip(parts[:, start : start + step], weights[:, start : start + step], strict=True)
        total = part * weight
        for part, weight in others:
            total.addcmul_(part, weight)
        out[start : start + step] = total
