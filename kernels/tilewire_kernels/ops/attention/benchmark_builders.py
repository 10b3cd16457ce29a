"""Builds attention benchmarks: random inputs, a check against float64, and PyTorch baselines."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from tilewire_kernels.bench.case import BenchmarkInstance, compile_static, compute_relative_error, make_random_tensor
from tilewire_kernels.functional import attention
from tilewire_kernels.ops.attention.arguments import PAGE_TOKENS
from tilewire_kernels.ops.attention.options import AttentionOptions
from tilewire_kernels.ops.attention.paged.format import PageFormat
from tilewire_kernels.ops.attention.paged.operation import attend_pages
from tilewire_kernels.ops.attention.paged.page_table import SequencePages
from tilewire_kernels.ops.attention.reference import compute_reference_attention
from tilewire_kernels.runtime.arrays import DTYPES, StridedView
from tilewire_kernels.runtime.dispatch import Dispatcher
from tilewire_kernels.runtime.gpu import GpuBackend

Baselines = dict[str, Callable[[], Any]]
# About twice the error of rounding the probabilities and the output.
_TOLERANCES = {torch.bfloat16: 6e-3, torch.float16: 8e-4, torch.float32: 3e-6}
_ROWS_CHECKED = 48


class Shape(NamedTuple):
    batch: int
    head_count: int
    kv_head_count: int
    q_len: int
    kv_len: int
    head_dim: int
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        lengths = str(self.kv_len) if self.q_len == self.kv_len else f"{self.q_len} on {self.kv_len}"
        return f"{self.batch} x {self.head_count}/{self.kv_head_count} x {lengths} x {self.head_dim}"

    def make_inputs(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        q = make_random_tensor((self.batch, self.head_count, self.q_len, self.head_dim), self.dtype, device)
        k, v = (
            make_random_tensor((self.batch, self.kv_head_count, self.kv_len, self.head_dim), self.dtype, device)
            for _ in "kv"
        )
        return q, k, v

    def count_flops(self, score_count: int) -> int:
        return 4 * self.head_count * self.head_dim * score_count


def build_prefill(device: torch.device, shape: Shape, causal: bool, portable: bool = False) -> BenchmarkInstance:
    q, k, v = shape.make_inputs(device)
    baselines = _make_sdpa_baselines(q, k, v, is_causal=causal)
    if portable:
        baselines.pop("cuDNN", None)
    return BenchmarkInstance(
        run_tilewire=lambda run: (_disable_gluon(run) if portable else run)("attention", q=q, k=k, v=v, causal=causal),
        error=lambda out: _compute_error(out[-1], q[-1], k[-1], v[-1], causal=causal),
        tolerance=_TOLERANCES[shape.dtype],
        baselines=baselines,
        flops=shape.count_flops(
            shape.batch * (shape.kv_len * (shape.kv_len + 1) // 2 if causal else shape.q_len * shape.kv_len)
        ),
    )


def build_masked(device: torch.device, shape: Shape, mask_shape: tuple[int, ...], added: bool) -> BenchmarkInstance:
    q, k, v = shape.make_inputs(device)
    mask = make_random_tensor(mask_shape, shape.dtype, device)
    mask = mask if added else mask > -1
    last = mask.expand(shape.batch, shape.head_count, shape.q_len, shape.kv_len)[-1]
    return BenchmarkInstance(
        run_tilewire=lambda run: run("attention", q=q, k=k, v=v, mask=mask),
        error=lambda out: _compute_error(out[-1], q[-1], k[-1], v[-1], mask=last),
        tolerance=_TOLERANCES[shape.dtype],
        baselines=_make_sdpa_baselines(q, k, v, attn_mask=mask),
        flops=shape.count_flops(shape.batch * shape.q_len * shape.kv_len),
    )


def build_feature_prefill(
    device: torch.device, shape: Shape, window: int = 0, softcap: float = 0, alibi: bool = False
) -> BenchmarkInstance:
    """Build a causal prefill with a window, a softcap or ALiBi."""
    q, k, v = shape.make_inputs(device)
    slopes = torch.exp2(-8 * torch.arange(1, shape.head_count + 1, device=device) / shape.head_count) if alibi else None
    window_size = window or shape.kv_len
    options: dict[str, Any] = {
        "causal": True,
        "window_left": window_size - 1,
        "softcap": softcap,
        "alibi_slopes": slopes,
    }

    def is_attended(_: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (i >= j) & (i - j < window) if window else i >= j

    def modify_score(score: Tensor, _: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        score = softcap * torch.tanh(score / softcap) if softcap else score
        return score if slopes is None else score + slopes[head] * (j - i)

    return BenchmarkInstance(
        run_tilewire=lambda run: run("attention", q=q, k=k, v=v, **options),
        error=lambda out: _compute_error(out[-1], q[-1], k[-1], v[-1], **options),
        tolerance=_TOLERANCES[shape.dtype],
        baselines=_make_flex_baseline(q, k, v, is_attended, modify_score),
        flops=shape.count_flops(shape.batch * (window_size * shape.kv_len - window_size * (window_size - 1) // 2)),
    )


def build_packed_prefill(device: torch.device, shape: Shape, lengths: Sequence[int], causal: bool) -> BenchmarkInstance:
    """Build a prefill of packed sequences. `shape` is that of their concatenation."""
    q, k, v = shape.make_inputs(device)
    tokens = {name: tensor[0].transpose(0, 1).contiguous() for name, tensor in zip("qkv", (q, k, v), strict=True)}
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    sequence_ids, last = torch.repeat_interleave(offsets.diff()), slice(-lengths[-1], None)

    def is_attended(_: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (sequence_ids[i] == sequence_ids[j]) & (i >= j) if causal else sequence_ids[i] == sequence_ids[j]

    return BenchmarkInstance(
        run_tilewire=lambda run: run("attention", **tokens, cu_seqlens_q=offsets, cu_seqlens_k=offsets, causal=causal),
        error=lambda out: _compute_error(out[last].transpose(0, 1), *(x[0, :, last] for x in (q, k, v)), causal=causal),
        tolerance=_TOLERANCES[shape.dtype],
        baselines=_make_flex_baseline(q, k, v, is_attended, None),
        flops=shape.count_flops(sum(n * (n + 1) // 2 if causal else n * n for n in lengths)),
    )


def build_decode(device: torch.device, shape: Shape, paged: bool = False) -> BenchmarkInstance:
    q, k, v = shape.make_inputs(device)
    return BenchmarkInstance(
        run_tilewire=_make_paged_runner(q, k, v) if paged else lambda run: run("attention", q=q, k=k, v=v),
        error=lambda out: _compute_error(out[-1], q[-1], k[-1], v[-1]),
        tolerance=_TOLERANCES[shape.dtype],
        baselines=_make_sdpa_baselines(q, k, v),
        nbytes=k.nbytes + v.nbytes,
    )


def build_ragged_decode(device: torch.device, shape: Shape, lengths: Sequence[int]) -> BenchmarkInstance:
    q, k, v = shape.make_inputs(device)
    kv_len = torch.tensor(lengths, dtype=torch.int32, device=device)
    valid = (torch.arange(shape.kv_len, device=device) < kv_len[:, None])[:, None, None]
    # Backends that support a mask but not GQA can take a group's query heads as the rows of one head.
    packed_q = q.view(shape.batch, shape.kv_head_count, -1, shape.head_dim)
    baselines = _make_sdpa_baselines(q, k, v, attn_mask=valid)
    baselines |= {
        f"{name}, folded": call for name, call in _make_sdpa_baselines(packed_q, k, v, attn_mask=valid).items()
    }
    return BenchmarkInstance(
        run_tilewire=lambda run: run("attention", q=q, k=k, v=v, kv_len=kv_len),
        error=lambda out: _compute_error(out[-1], q[-1], k[-1, :, : lengths[-1]], v[-1, :, : lengths[-1]]),
        tolerance=_TOLERANCES[shape.dtype],
        baselines=baselines,
        nbytes=(k.nbytes + v.nbytes) * sum(lengths) // (shape.batch * shape.kv_len),
    )


def build_float8_decode(device: torch.device, shape: Shape) -> BenchmarkInstance:
    """The baseline is Tilewire's own kernel, on the same K and V in the dtype of q."""
    q, k, v = shape.make_inputs(device)
    k8, v8 = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    return BenchmarkInstance(
        run_tilewire=lambda run: run("attention", q=q, k=k8, v=v8),
        error=lambda out: _compute_error(out[-1], q[-1], k8[-1], v8[-1]),
        tolerance=_TOLERANCES[shape.dtype],
        baselines={"our 16-bit": partial(attention, q, k, v)},
        nbytes=k8.nbytes + v8.nbytes,
    )


def _compute_error(out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, **options: Any) -> float:
    """Return the error of one sequence's first and last rows. The float64 scores of all rows would not fit."""
    count = min(_ROWS_CHECKED, q.shape[1])
    errors = []
    for start in {0, q.shape[1] - count}:
        rows = slice(start, start + count)
        expected, _ = compute_reference_attention(
            q[:, rows], k, v, offset=start, mask=None if mask is None else mask[:, rows], **options
        )
        errors.append(compute_relative_error(out[:, rows], expected))
    return float(torch.tensor(errors).max())


def _make_sdpa_baselines(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Baselines:
    def call_sdpa(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1], **options)

    backends: Mapping[str, SDPBackend] = {"PyTorch": SDPBackend.FLASH_ATTENTION}
    if q.is_cuda:
        backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
        if "attn_mask" in options or q.dtype == torch.float32:
            backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "memory-efficient": SDPBackend.EFFICIENT_ATTENTION}
    return {name: partial(call_sdpa, backend) for name, backend in backends.items()}


def _make_flex_baseline(
    q: Tensor, k: Tensor, v: Tensor, is_attended: Callable[..., Tensor], modify_score: Any
) -> Baselines:
    @cache
    def compile_baseline() -> Callable[[], Any]:
        blocks = create_block_mask(is_attended, None, None, q.shape[2], k.shape[2], q.device)
        return partial(
            compile_static(flex_attention), q, k, v, modify_score, blocks, enable_gqa=q.shape[1] != k.shape[1]
        )

    return {"FlexAttention": lambda: compile_baseline()()}


@cache
def _disable_gluon(run: Dispatcher) -> Dispatcher:
    assert isinstance(run.backend, GpuBackend)
    return Dispatcher(run.backend.with_target(run.backend.target.with_tuning({"attention.schedule": {"gluon": False}})))


def _make_paged_runner(q: Tensor, k: Tensor, v: Tensor) -> Callable[[Dispatcher], Tensor]:
    """Return a function that attends over `k` and `v` in a paged cache, which its first call fills."""
    batch_size, kv_head_count, kv_len, head_dim = k.shape
    format = PageFormat(kv_head_count, head_dim, head_dim, DTYPES[k.dtype])
    memory = torch.empty((batch_size, -(-kv_len // PAGE_TOKENS), format.page_bytes), dtype=torch.uint8, device=q.device)
    options, queries = AttentionOptions(), StridedView.from_tensor(q)

    def run_paged(run: Dispatcher, position: int, **appended: StridedView) -> Tensor:
        addresses = memory.data_ptr() + format.page_bytes * np.arange(memory.shape[:2].numel()).reshape(batch_size, -1)
        sequences = [SequencePages(array("q", row.tobytes()), position, kv_len) for row in addresses]
        out = StridedView.empty(queries.layout, q.device)
        attend_pages(run.backend, format, sequences, {"q": queries, **appended}, options, {"out": out})
        return out.memory

    @cache
    def fill_pages(run: Dispatcher) -> None:
        run_paged(run, 0, k=StridedView.from_tensor(k), v=StridedView.from_tensor(v))

    def run_step(run: Dispatcher) -> Tensor:
        fill_pages(run)
        return run_paged(run, kv_len)

    return run_step
