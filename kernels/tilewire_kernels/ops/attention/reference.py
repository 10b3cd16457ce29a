"""A naive reference implementation of attention. It shares no code with the kernels or the CPU backend."""

import torch
from torch import Tensor


def compute_reference_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    dtype: torch.dtype = torch.float64,
    offset: int = 0,
    scale: float | None = None,
    causal: bool = False,
    window_left: int | None = None,
    window_right: int | None = None,
    softcap: float | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    mask: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `out` and `lse` of one sequence, computed in `dtype`. q is [Hq, Lq, D]; k and v are [Hk, Lk, head_dim]."""
    (head_count, q_len, head_dim), (kv_head_count, kv_len, v_head_dim) = q.shape, v.shape
    grouped_q = q.to(dtype).reshape(kv_head_count, head_count // kv_head_count * q_len, head_dim)
    scores = (grouped_q @ k.to(dtype).mT).view(head_count, q_len, kv_len)
    scores = scores * (k_scale * (head_dim**-0.5 if scale is None else scale))
    distance = torch.arange(kv_len, device=q.device) - torch.arange(q_len, device=q.device)[:, None] - offset
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - (alibi_slopes.double()[:, None, None] * distance.abs()).to(dtype)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask.to(dtype)
    if causal:
        scores = scores.masked_fill(distance > 0, -torch.inf)
    if window_left is not None:
        scores = scores.masked_fill(distance < -window_left, -torch.inf)
    if window_right is not None:
        scores = scores.masked_fill(distance > window_right, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(dtype)[:, None, None].expand(-1, q_len, 1)], 2)
    lse = scores.logsumexp(2)
    probabilities = scores.softmax(2)[..., :kv_len].masked_fill(lse[..., None] == -torch.inf, 0)
    out = probabilities.reshape(kv_head_count, grouped_q.shape[1], kv_len) @ v.to(dtype)
    return out.view(head_count, q_len, v_head_dim) * v_scale, lse
