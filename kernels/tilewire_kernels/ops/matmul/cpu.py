"""Matmul on the CPU."""

from collections.abc import Mapping
from math import lcm, prod

import torch
from torch import Tensor

from tilewire_kernels.ops.matmul.spec import MatmulOptions
from tilewire_kernels.runtime.arrays import TORCH_DTYPES, has_native_matmul
from tilewire_kernels.specs.operation import Layouts

_WEIGHTS_PER_CHUNK = 1 << 20
"""The number of int4 weights dequantized at a time, small enough to stay in the cache until they are used."""


def compute_outputs(inputs: Mapping[str, Tensor], options: MatmulOptions, outputs: Layouts) -> dict[str, Tensor]:
    a, b, bias = inputs["a"], inputs["b"], inputs.get("bias")
    accumulator = torch.promote_types(a.dtype, torch.float32)
    if (scales := inputs.get("b_scales")) is not None:
        group_size = options.get_group_size(a.shape[-1], len(scales))
        product = _multiply_int4(a.to(accumulator), b, scales.to(accumulator), group_size)
        return {"out": product if bias is None else product.add_(bias)}
    # PyTorch rounds a product to its inputs' dtype, which is correct only if no cast or add follows.
    may_round = TORCH_DTYPES[outputs["out"].dtype] == a.dtype and options.mode == "set"
    if a.dtype.itemsize < 4 and not (may_round and _is_fast_without_upcast(a, b)):
        a, b = a.float(), b.float()
    if bias is None:
        return {"out": _multiply_dense(a, b)}
    if b.dim() == 2 and (a.dim() == 2 or bias.dim() <= 1) and bias.dtype == a.dtype:
        # `linear` would round the product before adding the bias, unless `a` is 2-D or contiguous.
        return {"out": torch.addmm(bias, a.flatten(0, -2), b).view(*a.shape[:-1], b.shape[1])}
    return {"out": _multiply_dense(a.to(accumulator), b.to(accumulator)).add_(bias)}


def _is_fast_without_upcast(a: Tensor, b: Tensor) -> bool:
    """Whether multiplying in 16 bits is faster than converting to float32. For a few rows it is, on any CPU."""
    max_gemv_rows = 2 if torch.get_num_threads() == 1 else 8  # GEMV scales better with threads than converting `b`.
    return has_native_matmul(a.dtype) or (prod(a.shape[:-1]) <= max_gemv_rows and a.stride(-1) == b.stride(-2) == 1)


def _multiply_dense(a: Tensor, b: Tensor) -> Tensor:
    """`matmul` copies or rereads an operand for each batch that it broadcasts to; `einsum` merges those into M or N."""
    if a.dim() == 2 or a.shape[:-2] == b.shape[:-2] or (b.dim() == 2 and a.is_contiguous()):
        return a @ b
    return torch.einsum("...mk,...kn->...mn", a, b)


def _multiply_int4(a: Tensor, packed: Tensor, scales: Tensor, group_size: int) -> Tensor:
    rows, k, n = a.flatten(0, -2), a.shape[-1], packed.shape[1]
    acc = rows.new_zeros(len(rows), n)
    # A chunk holds whole groups and whole bytes. It grows with the row count, because each chunk rewrites `acc`.
    alignment = lcm(group_size, 2)
    chunk_k = max(_WEIGHTS_PER_CHUNK // n, len(rows), alignment) // alignment * alignment
    for start in range(0, k, chunk_k):
        pairs = packed[start // 2 : (start + chunk_k) // 2]
        weights = torch.stack([pairs & 0xF, pairs >> 4], dim=1).view(torch.int8).sub_(8).to(a.dtype).flatten(0, 1)
        full_count = len(weights) // group_size
        full_groups, short_group = weights.tensor_split([full_count * group_size])
        full_groups.view(full_count, group_size, n).mul_(scales[start // group_size :][:full_count, None])
        short_group.mul_(scales[-1])
        acc.addmm_(rows[:, start : start + chunk_k], weights)
    return acc.view(*a.shape[:-1], n)
