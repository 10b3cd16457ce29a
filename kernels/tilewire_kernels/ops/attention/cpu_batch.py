"""Attention over one batch on the CPU, by PyTorch's fused kernel where that is correct, and otherwise unfused.

The mask, ALiBi and the window are combined into one bias on the scores, for one block of queries at a time.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilewire_kernels.ops.attention.options import AttentionOptions
from tilewire_kernels.ops.merge.cpu import is_finite
from tilewire_kernels.runtime.arrays import has_native_matmul

_MAX_BLOCK_SCORES = 1 << 21
_MAX_BLOCK_QUERIES = 256  # Small blocks skip most of the keys outside a causal mask or a window.
_MAX_BFLOAT16_ROWS = 8  # Up to this many rows, upcasting bfloat16 keys costs more than it saves.

AttentionOutputs = tuple[Tensor, Tensor]  # `out` and `lse`


class Batch(NamedTuple):
    """Sequences of equal length, without padding."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None  # Rank 4, with size 1 in each broadcast dimension.
    offset: int  # The position of the first query among the keys.


def attend_batch(batch: Batch, slopes: Tensor | None, options: AttentionOptions, may_round: bool) -> AttentionOutputs:
    """Return `out` and `lse`. `out` is float32, or possibly has the dtype of q if `may_round` is set."""
    q, k, v, mask, offset = batch
    (batch_size, head_count, q_len, head_dim), (_, kv_head_count, kv_len, v_head_dim) = q.shape, v.shape
    if q_len and kv_len and head_dim == v_head_dim and not options.softcap and options.get_score_scale(head_dim) > 0:
        dtype = select_compute_dtype(q.dtype, q_len * head_count // kv_head_count) if may_round else torch.float32
        q, k, v = (_make_rows_contiguous(tensor, dtype) for tensor in (q, k, v))
        result = _attend_batch_fused(Batch(q, k, v, mask, offset), slopes, options)
    else:
        converted = Batch(q.float(), k.float(), v.float(), mask, offset)
        result = _attend_in_blocks(converted, slopes, options, _attend_unfused, batch_size * head_count)
    return result if result and is_finite(result[0]) else attend_in_float64(batch, slopes, None, options)


def attend_in_float64(
    batch: Batch, slopes: Tensor | None, sinks: Tensor | None, options: AttentionOptions
) -> AttentionOutputs:
    """The slow path, in which nothing overflows and a masked key's NaN or infinity reaches no row. Returns float32."""
    q, k, v, mask, offset = batch
    # Attention over flags finds the rows that attend to +inf and to -inf. A NaN counts as both, as inf - inf = NaN.
    v = v.float()
    values_and_flags = torch.cat([v.nan_to_num(0, 0, 0), ~(v < torch.inf), ~(v > -torch.inf)], 3)
    float64_batch = Batch(q.double(), k.double(), values_and_flags.double(), mask, offset)
    result = _attend_in_blocks(
        float64_batch, slopes, options, partial(_attend_unfused, sinks=sinks), len(q) * q.shape[1]
    )
    assert result
    out, positive, negative = result[0].chunk(3, 3)
    out = out + torch.where(positive > 0, torch.inf, 0) - torch.where(negative > 0, torch.inf, 0)
    return out.float(), result[1].float()


def select_compute_dtype(dtype: torch.dtype, row_count: int) -> torch.dtype:
    """Return the dtype in which the fused kernel is fastest, for `row_count` query rows per KV head."""
    return (
        dtype
        if has_native_matmul(dtype) or (dtype == torch.bfloat16 and row_count <= _MAX_BFLOAT16_ROWS)
        else torch.float32
    )


def get_attended_keys(rows: slice, offset: int, kv_len: int, options: AttentionOptions) -> slice:
    left, right = options.window
    return slice(min(max(offset + rows.start - left, 0), kv_len), min(max(offset + rows.stop + right, 0), kv_len))


def _make_rows_contiguous(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor` as `dtype` with contiguous, non-overlapping rows, which the fused kernel assumes."""
    _, _, row_stride, step = tensor.stride()
    if tensor.dtype == dtype and step == 1 and row_stride >= tensor.shape[3]:
        return tensor
    return tensor.to(dtype=dtype, memory_format=torch.contiguous_format, copy=True)


def _attend_batch_fused(batch: Batch, slopes: Tensor | None, options: AttentionOptions) -> AttentionOutputs | None:
    q, k, v, mask, offset = batch
    left, right = options.window
    if slopes is None and offset + q.shape[2] - 1 <= left:
        if offset + right >= k.shape[2] - 1:
            return _attend_fused(q, k, v, None if mask is None else _convert_to_bias(mask, q.dtype), options)
        if offset + right == 0 and mask is None:
            return _attend_fused(q, k, v, None, options, causal=True)
    mask_batch_size, head_count = (1, 1) if mask is None else mask.shape[:2]
    return _attend_in_blocks(
        batch, slopes, options, _attend_fused, mask_batch_size * (head_count if slopes is None else q.shape[1])
    )


def _attend_in_blocks(
    batch: Batch,
    slopes: Tensor | None,
    options: AttentionOptions,
    attend: Callable[..., AttentionOutputs | None],
    matrix_count: int,
) -> AttentionOutputs | None:
    """Call `attend` per block of queries, with `matrix_count` score matrices in memory. Return None if a call does."""
    q, k, v, _, offset = batch
    q_len, kv_len = q.shape[2], k.shape[2]
    attended = min(kv_len, sum(options.window) + _MAX_BLOCK_QUERIES)
    step = min(max(_MAX_BLOCK_SCORES // max(matrix_count * attended, 1), 16), _MAX_BLOCK_QUERIES)
    if q_len <= step:  # The batch holds only keys that its queries attend to.
        return attend(q, k, v, _compute_bias(batch, slice(0, q_len), slice(0, kv_len), slopes, options), options)
    out, lse = q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.float32)
    for start in range(0, q_len, step):
        rows = slice(start, min(start + step, q_len))
        columns = get_attended_keys(rows, offset, kv_len, options)
        bias = _compute_bias(batch, rows, columns, slopes, options)
        if not (block := attend(q[:, :, rows], k[:, :, columns], v[:, :, columns], bias, options)):
            return None
        out[:, :, rows], lse[:, :, rows] = block
    return out, lse


def _compute_bias(
    batch: Batch, rows: slice, columns: slice, slopes: Tensor | None, options: AttentionOptions
) -> Tensor | None:
    """Return the bias for a block of scores, with -inf for masked keys."""
    bias, (left, right) = batch.mask, options.window
    if bias is not None:
        bias = bias[:, :, rows] if bias.shape[2] > 1 else bias
        bias = _convert_to_bias(bias[..., columns] if bias.shape[3] > 1 else bias, torch.float32)
    shape, first_position = (
        (rows.stop - rows.start, columns.stop - columns.start),
        batch.offset + rows.start - columns.start,
    )
    if slopes is not None:
        distance = (
            torch.arange(shape[1], device="cpu")
            - torch.arange(first_position, first_position + shape[0], device="cpu")[:, None]
        )
        alibi_bias = slopes * distance.abs_().neg_().float()
        bias = alibi_bias if bias is None else alibi_bias + bias
    if first_position + shape[0] - 1 > left or first_position + right < shape[1] - 1:
        visible = (
            batch.q.new_ones((1, 1, *shape), dtype=torch.bool)
            .triu_(first_position - left)
            .tril_(first_position + right)
        )
        bias = _convert_to_bias(visible, torch.float32) if bias is None else bias.where(visible, -torch.inf)
    return bias


def _convert_to_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `mask` as a contiguous additive bias, in float32 unless it already has `dtype`."""
    if mask.dtype == torch.bool:
        # False becomes all ones, of which the top nine bits are -inf. This is several times faster than `where`.
        return mask.contiguous().int().sub_(1).bitwise_left_shift_(23).view(torch.float32)
    return (mask if mask.dtype == dtype else mask.float()).contiguous()


def _attend_fused(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: AttentionOptions, causal: bool = False
) -> AttentionOutputs | None:
    """Call PyTorch's fused kernel. Return None if a score is not finite, which that kernel mishandles."""
    (batch_size, head_count, q_len, head_dim), (_, kv_head_count, kv_len, _) = q.shape, k.shape
    if not kv_len:
        return _attend_unfused(q, k, v, bias, options)
    packs_heads = q_len == 1 and head_count > kv_head_count and not causal
    if packs_heads:
        # Packing a group's query heads as the rows of one head reads K and V once.
        q = q.reshape(batch_size, kv_head_count, -1, head_dim)
        bias = _pack_query_heads(bias, kv_head_count) if bias is not None and bias.shape[1] > 1 else bias
    if min(q.stride()[:3]) < head_dim:
        # The kernel gives its output the dimension order of q, and then assumes that its rows are contiguous.
        q = q.clone(memory_format=torch.contiguous_format)
    out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
        q, k, v, 0.0, causal, attn_mask=bias, scale=options.get_score_scale(head_dim)
    )
    # For a fully masked row and for a short row of NaN, the kernel returns zeros in `out` and `lse`. A bias of -inf
    # cannot mask NaN.
    if not np.abs(lse.numpy()).min() > 0:
        if bias is not None:
            is_fully_masked = bias.amax(3) == -torch.inf
            out, lse = out.masked_fill_(is_fully_masked[..., None], 0), lse.masked_fill_(is_fully_masked, -torch.inf)
        if lse.isnan().any() or not out[lse == 0].any(1).all():
            return None
    return (
        (out.reshape(batch_size, head_count, 1, head_dim), lse.reshape(batch_size, head_count, 1))
        if packs_heads
        else (out, lse)
    )


def _attend_unfused(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: AttentionOptions, sinks: Tensor | None = None
) -> AttentionOutputs:
    rows, (_, kv_head_count, kv_len, v_head_dim) = q.shape[:3], v.shape
    if not kv_len and sinks is None:
        return q.new_zeros(*rows, v_head_dim), q.new_full(rows, -torch.inf, dtype=torch.float32)
    scores, scale = (
        (_pack_query_heads(q, kv_head_count) @ k.mT).view(*rows, kv_len),
        options.get_score_scale(q.shape[3]),
    )
    if options.softcap:
        scores.mul_(scale / options.softcap).tanh_()
    scores.mul_(options.softcap or scale)
    if bias is not None:
        scores.add_(bias)
        if scores.numel() and scores.amax().isnan():
            # A masked key stays masked even if its score is NaN.
            scores.masked_fill_(bias == -torch.inf, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[..., None].expand(*rows, 1)], 3)
    row_max = scores.amax(3, keepdim=True)
    probabilities = scores.sub_(row_max.clamp_min_(torch.finfo(row_max.dtype).min)).exp_()
    row_sum = probabilities.sum(3, keepdim=True)
    acc = (_pack_query_heads(probabilities[..., :kv_len], kv_head_count) @ v).view(*rows, v_head_dim)
    return acc.div_(row_sum).masked_fill_(row_sum == 0, 0), row_max.add_(row_sum.log_())[..., 0]


def _pack_query_heads(rows: Tensor, kv_head_count: int) -> Tensor:
    """Reshape [B, Hq, L, D] so that the query heads of each KV head are the rows of one head."""
    batch_size, head_count, length, head_dim = rows.shape
    return rows.reshape(batch_size, kv_head_count, head_count // kv_head_count * length, head_dim)
