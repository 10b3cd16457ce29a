"""One method for each operation, shared by the clients, which run it, and the pipeline, which records it as a step.

The `TypedDict`s list each operation's optional inputs and options, for type checkers and editors.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

import numpy as np
from numpy.typing import DTypeLike

from tilewire.client.operands import Input, Ref

if TYPE_CHECKING:
    import torch

type AnyDType = DTypeLike | torch.dtype


class Options(TypedDict, total=False):
    out_dtype: "AnyDType | None"
    store_as: str | Mapping[str, str] | None
    out: Ref | Mapping[str, Ref] | None
    mode: Literal["set", "add"] | None
    ttl_s: float | None
    timeout_s: float | None


class AttentionOptions(Options, total=False):
    mask: "Input | None"
    kv_len: "Input | None"
    q_offset: "Input | None"
    cu_seqlens_q: "Input | None"
    cu_seqlens_k: "Input | None"
    alibi_slopes: "Input | None"
    sinks: "Input | None"
    scale: float | None
    causal: bool | None
    window_left: int | None
    window_right: int | None
    align: Literal["start", "end"] | None
    softcap: float | None
    k_scale: float | None
    v_scale: float | None
    layout: Literal["bhsd", "bshd"] | None
    return_lse: bool | None
    cache: str | Sequence[str] | None
    layer: int | None
    position: int | Sequence[int] | None


class ReduceOptions(Options, total=False):
    segments: "Input | None"
    keepdim: bool | None
    correction: float | None
    k: int | None


class CopyOptions(Options, total=False):
    permute: Sequence[int] | None


class MatmulOptions(Options, total=False):
    bias: "Input | None"
    b_scales: "Input | None"
    group_size: int | None


class RopeOptions(Options, total=False):
    interleaved: bool | None


class NormOptions(Options, total=False):
    weight: "Input | None"
    bias: "Input | None"
    residual: "Input | None"
    eps: float | None


class SoftmaxOptions(Options, total=False):
    log: bool | None


class SampleOptions(Options, total=False):
    temperature: "Input | float | None"
    top_k: "Input | int | None"
    top_p: "Input | float | None"
    seed: "Input | int | None"


class Operations[Result](ABC):
    """A result is one tensor, a named tuple of several, or None if all are stored by `store_as` or `out`."""

    @abstractmethod
    def _apply_operation(self, operation: str, fields: dict[str, Any]) -> Result:
        """A field that is None is treated as omitted."""

    def attention(
        self, q: Input, k: "Input | None" = None, v: "Input | None" = None, **options: Unpack[AttentionOptions]
    ) -> Result:
        """softmax(scale · q kᵀ) v for q [B, Hq, Lq, D]. With `cache`, k and v are appended to it, or omitted."""
        return self._apply_operation("attention", {"q": q, "k": k, "v": v, **options})

    def merge(self, parts: Input, lse: Input, **options: Unpack[Options]) -> Result:
        """Combine `out` and `lse` from attention over S key shards: parts [S, ..., Dv] and lse [S, ...]."""
        return self._apply_operation("merge", {"parts": parts, "lse": lse, **options})

    def reduce(
        self,
        x: Input,
        op: str | Sequence[str] | None = None,
        dims: int | Sequence[int] | None = None,
        **options: Unpack[ReduceOptions],
    ) -> Result:
        """Reduce `dims`, or all dimensions, by `op` (default: sum) or by each of a list of ops."""
        return self._apply_operation("reduce", {"x": x, "op": op, "dims": dims, **options})

    def copy(self, x: Input, **options: Unpack[CopyOptions]) -> Result:
        """A dense copy of `x`, with its dimensions in the order `permute`. Bit-exact unless it casts."""
        return self._apply_operation("copy", {"x": x, **options})

    def matmul(self, a: Input, b: Input, **options: Unpack[MatmulOptions]) -> Result:
        """a [..., M, K] times b [..., K, N], plus `bias`. With `b_scales`, b holds int4 weights."""
        return self._apply_operation("matmul", {"a": a, "b": b, **options})

    def elementwise(
        self,
        a: "Input | float",
        b: "Input | float | None" = None,
        c: "Input | float | None" = None,
        *,
        op: str,
        **options: Unpack[Options],
    ) -> Result:
        """Apply `op` to each element. The operands broadcast, and dtypes follow PyTorch's promotion rules."""
        # As in PyTorch, a NumPy scalar is a number, and not a tensor with a dtype.
        operands = {name: x.item() if isinstance(x, np.generic) else x for name, x in {"a": a, "b": b, "c": c}.items()}
        return self._apply_operation("elementwise", {**operands, "op": op, **options})

    def gather(self, x: Input, indices: "Input | int", dim: int | None = None, **options: Unpack[Options]) -> Result:
        """Select the slices `indices` along `dim` (default: 0), as `numpy.take` does."""
        return self._apply_operation("gather", {"x": x, "indices": indices, "dim": dim, **options})

    def concat(self, a: Input, b: Input, dim: int | None = None, **options: Unpack[Options]) -> Result:
        """Join `a` and `b` along `dim` (default: 0)."""
        return self._apply_operation("concat", {"a": a, "b": b, "dim": dim, **options})

    def rope(self, x: Input, cos: Input, sin: Input, **options: Unpack[RopeOptions]) -> Result:
        """Apply rotary position embedding to the first R columns of x [..., L, D], for `cos` and `sin` [..., L, R]."""
        return self._apply_operation("rope", {"x": x, "cos": cos, "sin": sin, **options})

    def norm(self, x: Input, op: Literal["rms", "layer", "l2"] | None = None, **options: Unpack[NormOptions]) -> Result:
        """Normalize the last dimension by `op` (default: rms). With `residual`, the outputs are `out` and `sum`."""
        return self._apply_operation("norm", {"x": x, "op": op, **options})

    def softmax(self, x: Input, dim: int | None = None, **options: Unpack[SoftmaxOptions]) -> Result:
        """The softmax along `dim` (default: -1), or its logarithm with `log`."""
        return self._apply_operation("softmax", {"x": x, "dim": dim, **options})

    def sample(self, logits: Input, **options: Unpack[SampleOptions]) -> Result:
        """Draw one token per row of logits [B, V]. `temperature`, `top_k`, `top_p` and `seed` are numbers or [B]."""
        return self._apply_operation("sample", {"logits": logits, **options})
