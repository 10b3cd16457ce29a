"""The operations as functions of torch tensors, with the option names of the HTTP API.

Each runs on the device of its first input and takes any strides. Differentiating through one raises. Each takes the
epilogue's options: `out_dtype`; `out`, a tensor to write into, or a dict of them by output name; and `mode="add"`.
The result is one tensor, or a named tuple where there are several outputs.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tilewire_kernels.runtime.devices import open_backend
from tilewire_kernels.runtime.dispatch import CallCache

_open_backend_once = cache(open_backend)
# A non-tensor argument has no torch device, so it goes to the CPU backend, where validation reports the error.
_CALLS = CallCache(lambda x: _open_backend_once(x.device if isinstance(x, Tensor) else torch.device("cpu")))


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """softmax(scale · q kᵀ) v, fused, for q [B, Hq, Lq, D], k [B, Hk, Lk, D] and v [B, Hk, Lk, Dv]."""
    return _CALLS.call("attention", {"q": q, "k": k, "v": v, **options})


def merge(parts: Tensor, lse: Tensor, **options: Any) -> Any:
    """Combine attention over S key shards, parts [S, ..., Dv] and lse [S, ...], into one `out` and `lse`."""
    return _CALLS.call("merge", {"parts": parts, "lse": lse, **options})


def reduce(
    x: Tensor, op: str | Sequence[str] | None = None, dims: int | Sequence[int] | None = None, **options: Any
) -> Any:
    """Reduce `dims`, or all dimensions, by `op` (sum by default) or by each of a list of ops."""
    return _CALLS.call("reduce", {"x": x, "op": op, "dims": dims, **options})


def copy(x: Tensor, **options: Any) -> Any:
    """Return a contiguous copy of `x`, with its dimensions in the order `permute`. Bit-exact unless it casts."""
    return _CALLS.call("copy", {"x": x, **options})


def matmul(a: Tensor, b: Tensor, **options: Any) -> Any:
    """a [..., M, K] times b [..., K, N], plus `bias`. With `b_scales`, b holds int4 weights."""
    return _CALLS.call("matmul", {"a": a, "b": b, **options})


def elementwise(
    a: Tensor | float, b: Tensor | float | None = None, c: Tensor | float | None = None, *, op: str, **options: Any
) -> Any:
    """Apply `op` to each element. The operands broadcast, and dtypes follow PyTorch's promotion rules."""
    return _CALLS.call("elementwise", {"a": a, "b": b, "c": c, "op": op, **options})


def gather(x: Tensor, indices: Tensor | Sequence[Any] | int, dim: int | None = None, **options: Any) -> Any:
    """Select the slices `indices` along `dim` (default: 0), as `numpy.take` does."""
    return _CALLS.call("gather", {"x": x, "indices": indices, "dim": dim, **options})


def concat(a: Tensor, b: Tensor, dim: int | None = None, **options: Any) -> Any:
    """Join `a` and `b` along `dim` (default: 0)."""
    return _CALLS.call("concat", {"a": a, "b": b, "dim": dim, **options})


def rope(x: Tensor, cos: Tensor, sin: Tensor, **options: Any) -> Any:
    """Apply rotary position embedding to the first R columns of x [..., L, D], for `cos` and `sin` [..., L, R]."""
    return _CALLS.call("rope", {"x": x, "cos": cos, "sin": sin, **options})


def norm(x: Tensor, op: str | None = None, **options: Any) -> Any:
    """Normalize the last dimension by `op`: rms (default), layer or l2. With `residual`, return `out` and `sum`."""
    return _CALLS.call("norm", {"x": x, "op": op, **options})


def softmax(x: Tensor, dim: int | None = None, **options: Any) -> Any:
    """Return the softmax along `dim` (default: -1), or its logarithm with `log`."""
    return _CALLS.call("softmax", {"x": x, "dim": dim, **options})


def sample(logits: Tensor, **options: Any) -> Any:
    """Draw one token per row of logits [B, V]. `temperature`, `top_k`, `top_p` and `seed` are numbers or [B]."""
    for name in ("temperature", "top_p"):  # Integer inputs are converted by the dispatcher.
        if isinstance(options.get(name), int | float | list | tuple) and isinstance(logits, Tensor):
            options[name] = torch.tensor(options[name], dtype=torch.float32, device=logits.device)
    return _CALLS.call("sample", {"logits": logits, **options})
