"""Correctness checks and benchmarks for reduce."""

from collections.abc import Callable, Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tilewire_kernels.bench.case import BenchmarkCase, BenchmarkInstance, compile_static, make_random_tensor
from tilewire_kernels.specs.layout import Shape

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
I32, U8 = torch.int32, torch.uint8
_CPU_SIZE_DIVISOR = 16

_EAGER_FUNCTIONS: dict[str, Callable[[Tensor, Shape], Any]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "prod": lambda x, dims: x.prod(dims[0]),
    "max": torch.amax,
    "min": torch.amin,
    "absmax": lambda x, dims: torch.linalg.vector_norm(x, torch.inf, dims),
    "argmax": lambda x, dims: x.flatten(dims[0], dims[-1]).argmax(dims[0]),
    "argmin": lambda x, dims: x.flatten(dims[0], dims[-1]).argmin(dims[0]),
    "var": torch.var,
    "std": torch.std,
    "l1": lambda x, dims: torch.linalg.vector_norm(x, 1, dims),
    "l2": lambda x, dims: torch.linalg.vector_norm(x, 2, dims),
    "logsumexp": torch.logsumexp,
    "any": torch.any,
    "var,mean": torch.var_mean,
    "max,argmax": lambda x, dims: tuple(x.max(dims[0])),
}
_NUMPY_OPS = ("sum", "mean", "max", "min", "argmax", "argmin", "any")


class ReduceCase(NamedTuple):
    name: str
    op: str
    shape: Shape
    dims: Shape
    dtype: torch.dtype = BF16
    k: int = 0
    segment_length: int = 0


_BENCHMARKS = (
    ReduceCase("rows", "sum", (16384, 16384), (1,)),
    ReduceCase("rows", "var,mean", (65536, 4096), (1,)),
    ReduceCase("rows", "absmax", (262144, 1024), (1,), F16),
    ReduceCase("rows", "l2", (131072, 768), (1,), F32),
    ReduceCase("rows", "max,argmax", (32768, 8192), (1,), F16),
    ReduceCase("rows", "std", (8192, 8192), (1,), F64),
    ReduceCase("rows", "sum", (32768, 16384), (1,), U8),
    ReduceCase("vocabulary", "logsumexp", (4096, 50257), (1,)),
    ReduceCase("vocabulary", "argmax", (4096, 50257), (1,)),
    ReduceCase("vocabulary", "logsumexp", (1024, 128256), (1,), F32),
    ReduceCase("vocabulary", "argmax", (1024, 151936), (1,), F16),
    ReduceCase("unaligned rows", "mean", (200003, 1001), (1,)),
    ReduceCase("unaligned rows", "var", (1000003, 197), (1,), F16),
    ReduceCase("narrow rows", "sum", (1 << 24, 16), (1,)),
    ReduceCase("narrow rows", "l2", (1 << 21, 128), (1,)),
    ReduceCase("narrow rows", "logsumexp", (1 << 22, 64), (1,)),
    ReduceCase("narrow rows", "argmax", (10_000_000, 10), (1,), F32),
    ReduceCase("narrow rows", "sum", (1 << 26, 3), (1,)),
    ReduceCase("narrow rows", "l2", (1 << 25, 3), (1,), F32),
    ReduceCase("everything", "sum", (1 << 28,), (0,)),
    ReduceCase("everything", "var", (100_000_007,), (0,), F32),
    ReduceCase("everything", "argmin", (250_000_001,), (0,), F16),
    ReduceCase("everything", "any", (1 << 29,), (0,), torch.bool),
    ReduceCase("columns", "sum", (16384, 16384), (0,)),
    ReduceCase("columns", "argmax", (16384, 16384), (0,)),
    ReduceCase("columns", "std", (262144, 1024), (0,)),
    ReduceCase("columns", "min", (16384, 8192), (0,), I32),
    ReduceCase("unaligned columns", "max", (16383, 16385), (0,)),
    ReduceCase("unaligned columns", "var", (8191, 12289), (0,), F32),
    ReduceCase("narrow columns", "mean", (1 << 24, 16), (0,)),
    ReduceCase("narrow columns", "var,mean", (1 << 26, 3), (0,)),
    ReduceCase("middle", "sum", (4096, 7, 8191), (1,)),
    ReduceCase("middle", "mean", (512, 512, 768), (1,), F16),
    ReduceCase("middle", "logsumexp", (64, 21, 512, 256), (1,), F32),
    ReduceCase("NCHW", "var,mean", (256, 256, 56, 56), (0, 2, 3)),
    ReduceCase("NCHW", "mean", (2048, 2048, 7, 7), (2, 3)),
    ReduceCase("NCHW", "var", (2048, 512, 13, 13), (0, 2, 3), F16),
    ReduceCase("NHWC", "var,mean", (256, 56, 56, 256), (0, 1, 2)),
    ReduceCase("NHWC", "max", (256, 56, 56, 256), (1, 2)),
    ReduceCase("scattered", "sum", (32, 32, 32, 32, 256), (0, 2, 4)),
    ReduceCase("scattered", "l1", (16, 12, 10, 14, 6, 10, 8, 24), (0, 2, 4, 6), F16),
    ReduceCase("vocabulary", "topk", (1024, 128256), (1,), k=50),
    ReduceCase("one token", "topk", (1, 128256), (1,), F32, k=50),
    ReduceCase("documents", "topk", (16, 100_000), (1,), F32, k=10),
    ReduceCase("documents", "topk", (100_000, 16), (0,), F32, k=100),
    ReduceCase("one long row", "topk", (100_000_000,), (0,), F32, k=1000),
    ReduceCase("experts", "topk", (1 << 20, 128), (1,), k=8),
    ReduceCase("documents", "max", (32, 8_000_000), (1,), segment_length=80),
    ReduceCase("documents", "max", (8_000_000, 32), (0,), segment_length=80),
    ReduceCase("documents", "max", (32, 4_000_001), (1,), F32, segment_length=40),
    ReduceCase("sentences", "mean", (262144, 768), (0,), F16, segment_length=30),
    ReduceCase("vector", "sum", (100_000_000,), (0,), F32, segment_length=1000),
)
_SMALL_BENCHMARKS = (
    ReduceCase("rows", "sum", (64, 256), (1,), F32),
    ReduceCase("everything", "max", (4096,), (0,), F32),
)
_CHECKS = (
    ReduceCase("rows", "sum", (37, 1031), (1,)),
    ReduceCase("rows", "prod", (37, 40), (1,), F32),
    ReduceCase("narrow rows", "logsumexp", (1031, 16), (1,), F16),
    ReduceCase("short rows", "max", (1031, 3), (1,), F32),
    ReduceCase("columns", "argmax", (1031, 64), (0,)),
    ReduceCase("NCHW", "var,mean", (64, 3, 61, 67), (0, 2, 3), F32),
    ReduceCase("everything", "sum", (1_000_003,), (0,), I32),
    ReduceCase("rows", "topk", (3, 20011), (1,), k=5),
    ReduceCase("rows", "topk", (3, 20011), (1,), k=5000),
    ReduceCase("rows", "max", (5, 10007), (1,), segment_length=100),
)


def list_checks(device: torch.device) -> Iterator[BenchmarkCase]:
    yield from (make_case("reduce", device, reduce_case) for reduce_case in _CHECKS)


def list_benchmarks(device: torch.device) -> Iterator[BenchmarkCase]:
    yield from (
        make_case("reduce", device, _shrink_for_cpu(case) if device.type == "cpu" else case) for case in _BENCHMARKS
    )
    yield from (make_case("small reduce", device, case, host_bound=True) for case in _SMALL_BENCHMARKS)


def _shrink_for_cpu(reduce_case: ReduceCase) -> ReduceCase:
    """Divide the first long dimension of a large case by `_CPU_SIZE_DIVISOR`."""
    shape = list(reduce_case.shape)
    if prod(shape) >= 1 << 24:
        axis = next((axis for axis, size in enumerate(shape) if size >= 2 * _CPU_SIZE_DIVISOR), 0)
        shape[axis] = -(-shape[axis] // _CPU_SIZE_DIVISOR)
    return reduce_case._replace(shape=tuple(shape))


def make_case(group: str, device: torch.device, reduce_case: ReduceCase, host_bound: bool = False) -> BenchmarkCase:
    name, op, shape, dims, dtype, k, segment_length = reduce_case
    prepare = partial(_prepare_reduce, host_bound=host_bound)
    if k:
        group, op, prepare = f"{group} topk", f"{op} {k}", partial(_prepare_topk)
    elif segment_length:
        group, op, prepare = f"{group} segments", f"{op} in runs of about {segment_length}", partial(_prepare_segments)
    layout = f"{'x'.join(map(str, shape))} over {','.join(map(str, dims))} {str(dtype).removeprefix('torch.')}"
    return BenchmarkCase(group, f"{name}: {op} {layout}", partial(prepare, device, reduce_case))


def _prepare_reduce(device: torch.device, reduce_case: ReduceCase, host_bound: bool) -> BenchmarkInstance:
    x = make_random_tensor(reduce_case.shape, reduce_case.dtype, device)
    if reduce_case.op == "any":
        x[:-1] = False  # Prevents an early exit.

    def run_eager(x: Tensor) -> Any:
        return _EAGER_FUNCTIONS[reduce_case.op](x, reduce_case.dims)

    references = _as_tuple(run_eager(x.double() if x.is_floating_point() else x))
    count = prod(reduce_case.shape[dim] for dim in reduce_case.dims)
    error = partial(_compute_error, typical_magnitude={"sum": count**0.5, "mean": count**-0.5}.get(reduce_case.op, 0))
    baselines: dict[str, Callable[[], Any]] = {"eager": partial(run_eager, x)}
    if device.type == "cpu" and _rounds_intermediates(reduce_case):
        baselines["eager"] = lambda: run_eager(x.float()).to(x.dtype)
    if device.type == "cpu" and reduce_case.op in _NUMPY_OPS and reduce_case.dtype.itemsize != 2:
        baselines["numpy"] = partial(
            getattr(np, reduce_case.op),
            x.numpy(),
            reduce_case.dims if len(reduce_case.dims) > 1 else reduce_case.dims[0],
        )
    elif device.type != "cpu" and not host_bound:
        baselines["compiled"] = partial(compile_static(run_eager), x)
    return BenchmarkInstance(
        run_tilewire=lambda run: run("reduce", x=x, op=reduce_case.op, dims=reduce_case.dims),
        error=lambda results: float(np.max(list(map(error, _as_tuple(results), references)))),
        tolerance=_get_tolerance(reduce_case.dtype),
        baselines=baselines,
        nbytes=0 if host_bound else x.nbytes + sum(result.nbytes for result in _as_tuple(run_eager(x))),
        host_bound=host_bound,
    )


def _rounds_intermediates(reduce_case: ReduceCase) -> bool:
    """Whether PyTorch's CPU kernel rounds intermediate values to 16 bits, which makes it a less accurate baseline."""
    return reduce_case.dtype in (BF16, F16) and (
        reduce_case.op == "logsumexp" or (reduce_case.op == "sum" and len(reduce_case.shape) == 1)
    )


def _prepare_topk(device: torch.device, reduce_case: ReduceCase) -> BenchmarkInstance:
    x, (dim,), k = make_random_tensor(reduce_case.shape, reduce_case.dtype, device), reduce_case.dims, reduce_case.k
    expected = x.sort(dim=dim, descending=True, stable=True).indices.narrow(dim, 0, k).clone()
    return BenchmarkInstance(
        run_tilewire=lambda run: run("reduce", x=x, op="topk", dims=dim, k=k),
        error=lambda top: float(((top.indices != expected) | (top.out != x.gather(dim, expected))).sum()),
        tolerance=0,
        baselines={"eager": partial(x.topk, k, dim)},
        nbytes=x.nbytes,
    )


def _prepare_segments(device: torch.device, reduce_case: ReduceCase) -> BenchmarkInstance:
    x, (dim,) = make_random_tensor(reduce_case.shape, reduce_case.dtype, device), reduce_case.dims
    size = reduce_case.shape[dim]
    ends = (0.25 + 1.5 * torch.rand(size // reduce_case.segment_length, dtype=F64, device=device)).cumsum(0)
    offsets = torch.cat([ends.new_zeros(1), ends / ends[-1] * size]).round().long()
    repeated = offsets.expand(*reduce_case.shape[:dim], -1).contiguous()

    def run_segment_reduce(x: Tensor) -> Tensor:
        return torch.segment_reduce(x, reduce_case.op, offsets=repeated, axis=dim, unsafe=True)

    def run_scatter_reduce() -> Tensor:
        # `scatter_reduce_` accumulates in the tensor's dtype, so sums need float32.
        values, op = (x, "amax") if reduce_case.op == "max" else (x.float(), reduce_case.op)
        segment_ids = torch.repeat_interleave(offsets.diff(), output_size=size)
        segment_ids = segment_ids.view([-1 if axis == dim else 1 for axis in range(x.ndim)]).expand(x.shape)
        return values.new_empty(reference.shape).scatter_reduce_(dim, segment_ids, values, op, include_self=False).to(x)

    reference = run_segment_reduce(x.double())
    return BenchmarkInstance(
        run_tilewire=lambda run: run("reduce", x=x, op=reduce_case.op, dims=dim, segments=offsets),
        error=lambda result: _compute_error(result, reference),
        tolerance=_get_tolerance(reduce_case.dtype),
        baselines={"segment_reduce": partial(run_segment_reduce, x), "scatter_reduce": run_scatter_reduce},
        nbytes=x.nbytes + reference.numel() * x.element_size(),
    )


def _as_tuple(results: Any) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def _compute_error(result: Tensor, reference: Tensor, typical_magnitude: float = 0) -> float:
    """Return the relative error. The denominator has a floor, since a sum can be far below `typical_magnitude`."""
    if not result.is_floating_point():
        return float((result != reference).sum())
    scale = reference.abs().clamp_min(max(typical_magnitude / 2, torch.finfo(result.dtype).smallest_normal))
    return float((result.double() - reference).norm() / scale.norm())


def _get_tolerance(dtype: torch.dtype) -> float:
    """Allow one rounding of a 16-bit result, or the error of a wider accumulator under cancellation."""
    return torch.finfo(dtype).eps * (0.5 if dtype.itemsize < 4 else 64) if dtype.is_floating_point else 0
