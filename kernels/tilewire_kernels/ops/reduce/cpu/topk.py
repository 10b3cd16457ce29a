"""topk on the CPU. `torch.topk` orders ties arbitrarily, and a stable sort of long rows is slow."""

from math import isqrt

import torch
from torch import Tensor

from tilewire_kernels.ops.reduce.cpu import reduction
from tilewire_kernels.ops.reduce.spec import Op


def find_top_indices(x: Tensor, k: int) -> Tensor:
    """Return the indices of the `k` largest elements along the last dimension, largest first.

    As on a GPU, a long row is first narrowed to the `k` groups of elements that have the largest maxima.
    """
    if k == 1:
        return reduction.reduce_dims(Op.ARGMAX, x, (x.ndim - 1,), x.dtype)
    size = x.shape[-1]
    group_size = 1 << isqrt(size // k).bit_length()
    if group_size < 16:
        return reduction.reduce_in_blocks(lambda rows: _sort_rows(rows, k), None, (x.ndim - 1,), x)
    groups = x.unfold(-1, group_size, group_size)
    # With the same dimension order as `x`, the maxima are computed in memory order.
    maxima = torch.amax(groups, -1, out=torch.empty_like(groups[..., 0]))
    members = (find_top_indices(maxima, k).sort().values[..., None] * group_size + torch.arange(group_size)).flatten(-2)
    candidates = torch.cat([members, torch.arange(size - size % group_size, size).expand(*x.shape[:-1], -1)], -1)
    return candidates.gather(-1, find_top_indices(x.gather(-1, candidates), k))


def _sort_rows(x: Tensor, k: int) -> Tensor:
    if x.element_size() == 8 or x.shape[-1] > 1 << 32:
        return x.sort(descending=True, stable=True).indices[..., :k]
    # The index in the low bits makes each key unique, so NumPy's vectorized but unstable sort is sufficient.
    keys = torch.add(torch.arange(x.shape[-1]), _make_descending_keys(x).contiguous(), alpha=1 << 32).numpy()
    keys.partition(k - 1)
    keys[..., :k].sort()
    return torch.from_numpy(keys[..., :k] & 0xFFFFFFFF)


def _make_descending_keys(x: Tensor) -> Tensor:
    """Return int32 keys in the reverse order of the elements, with NaN first and -0 equal to 0."""
    if not x.is_floating_point():
        return ~x.int()
    bits, nan_bits = x.float().view(torch.int32), 0x7F800001
    magnitude = (bits & 0x7FFFFFFF).clamp_max_(nan_bits)
    negative_mask = (magnitude - nan_bits).bitwise_and_(bits).bitwise_right_shift_(31)
    return negative_mask.sub_(magnitude.bitwise_xor_(negative_mask))
