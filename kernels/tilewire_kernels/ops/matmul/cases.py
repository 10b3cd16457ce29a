"""Matmul's checks and benchmarks."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tilewire_kernels.bench.case import BenchmarkCase, BenchmarkInstance, compute_relative_error, make_random_tensor
from tilewire_kernels.ops.matmul import segment_max
from tilewire_kernels.runtime.arrays import StridedView
from tilewire_kernels.runtime.dispatch import Dispatcher

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
_CHECKED_ROW_COUNT = 64
_LAYER_COUNT = 8


def list_checks(device: torch.device) -> Iterator[BenchmarkCase]:
    # A bias of another dtype forces the dense kernel instead of cuBLAS or hipBLASLt.
    for dtype, bias_dtype in (BF16, F32), (F16, F32), (F32, F64), (F64, F32), (BF16, BF16):
        yield make_dense_case("matmul", device, dtype, 70, 136, 200, bias_dtype)
    yield make_dense_case("matmul", device, F16, 33, 65, 47, F32)
    for rows, k, group_size in (5, 512, 128), (40, 512, 32), (300, 512, 64), (5, 192, 128):
        yield _make_int4_case("matmul", device, rows, 272, k, group_size)
    yield _make_segment_max_case(device)


def list_benchmarks(device: torch.device) -> Iterator[BenchmarkCase]:
    scale, dtype = (4, F32) if device.type == "cpu" else (1, BF16)
    for rows in 1, 4, 16:
        yield _make_int4_case("matmul/int4", device, rows, 8192 // scale, 8192 // scale, 128)
    if device.type != "cpu":
        for rows in 1, 4, 16:
            yield _make_layers_case("matmul/int4-layers", _make_int4_case("matmul/int4", device, rows, 8192, 8192, 128))
    for rows, n, k, group_size in (
        (16, 28672, 8192, 128),
        (8, 4096, 14336, 32),
        (32, 8192, 8192, 128),
        (64, 8192, 8192, 128),
        (2048, 8192, 8192, 128),
    ):
        yield _make_int4_case("matmul/int4-other", device, rows, n // scale, k // scale, group_size)
    shapes = (8192, 8192, 8192), (2000, 11008, 4096), (512, 2048, 2048), (32, 8192, 8192), (128, 2_000_000, 128)
    groups = {"matmul/plain": None, "matmul/bias": dtype} | ({} if dtype == F32 else {"matmul/kernel": F32})
    for group, (m, n, k) in product(groups, shapes):
        yield make_dense_case(group, device, dtype, m // scale, n // scale, k // scale, groups[group])
    for m, n, k in () if device.type == "cpu" else ((4096, 50257, 768), (509, 6879, 12193), (61, 5146, 16301)):
        yield make_dense_case("matmul/unaligned", device, dtype, m, n, k, dtype)


def make_dense_case(
    group: str, device: torch.device, dtype: torch.dtype, m: int, n: int, k: int, bias_dtype: torch.dtype | None
) -> BenchmarkCase:
    def prepare_instance() -> BenchmarkInstance:
        a, weights = make_random_tensor((m, k), dtype, device), make_random_tensor((n, k), dtype, device)
        bias = make_random_tensor((n,), bias_dtype, device) if bias_dtype else None
        baseline_bias = None if bias is None else bias.to(dtype)
        baselines = {"PyTorch": lambda: torch.nn.functional.linear(a, weights, baseline_bias)}
        if bias is not None and bias_dtype != dtype and device.type != "cpu":
            baselines["unrounded bias"] = lambda: torch.add(torch.mm(a, weights.T, F32), bias, out=a.new_empty(m, n))
        return BenchmarkInstance(
            run_tilewire=lambda run: run("matmul", a=a, b=weights.T, bias=bias),
            error=_make_error_function(a, weights.T, bias),
            tolerance=max(torch.finfo(dtype).eps, 1e-5 if dtype == F32 else 1e-13),
            baselines=baselines,
            flops=2 * m * n * k,
        )

    name = f"{m}x{k} by {k}x{n} {dtype}" + (f" plus {bias_dtype}" if bias_dtype else "")
    return BenchmarkCase(group, name.replace("torch.", ""), prepare_instance)


def _make_int4_case(group: str, device: torch.device, m: int, n: int, k: int, group_size: int) -> BenchmarkCase:
    def prepare_instance() -> BenchmarkInstance:
        a = make_random_tensor((m, k), BF16, device)
        nibbles = torch.randint(0, 16, (k, n), dtype=torch.uint8, device=device)
        scales = (torch.rand(-(-k // group_size), n, device=device) + 0.5).to(BF16)
        packed = nibbles[0::2] | nibbles[1::2] << 4
        weights = _dequantize_int4(packed, scales, group_size)
        baselines: dict[str, Callable[[], Tensor]] = {}
        if device.type == "cpu":
            baselines["PyTorch"] = lambda: (a.float() @ _dequantize_int4(packed, scales, group_size)).to(BF16)
        elif group != "matmul":
            baselines["bf16"] = partial(torch.nn.functional.linear, a, weights.T.contiguous().to(BF16))
            baselines["PyTorch int4"] = _prepare_pytorch_int4(a, nibbles, scales, group_size)
        return BenchmarkInstance(
            run_tilewire=lambda run: run("matmul", a=a, b=packed, b_scales=scales, group_size=group_size),
            error=_make_error_function(a, weights, None),
            tolerance=torch.finfo(BF16).eps,
            baselines=baselines,
            nbytes=packed.nbytes + scales.nbytes + a.nbytes + m * n * BF16.itemsize,
        )

    return BenchmarkCase(group, f"{m}x{k} by int4 {k}x{n}, groups of {group_size}", prepare_instance)


def _make_segment_max_case(device: torch.device) -> BenchmarkCase:
    def prepare_instance() -> BenchmarkInstance:
        a, b = (make_random_tensor(shape, torch.bfloat16, device) for shape in [(120, 96), (96, 20)])
        offsets = [0, 1, 17, 70, 75, 120]
        inputs = {
            "a": StridedView.from_tensor(a),
            "b": StridedView.from_tensor(b),
            "segments": StridedView.from_tensor(torch.tensor(offsets, device=device)),
        }
        reference = torch.stack([rows.amax(0) for rows in (a.double() @ b.double()).tensor_split(offsets[1:-1])])

        def run_tilewire(run: Dispatcher) -> Tensor:
            out = torch.empty_like(reference, dtype=a.dtype)
            run.backend.run(
                segment_max.OPERATION, inputs, segment_max.OPERATION.options(), {"out": StridedView.from_tensor(out)}
            )
            return out

        return BenchmarkInstance(
            run_tilewire, lambda result: compute_relative_error(result, reference), torch.finfo(a.dtype).eps
        )

    return BenchmarkCase("matmul", "120x96 by 96x20 bfloat16, the maxima of 5 segments", prepare_instance)


def _make_layers_case(group: str, case: BenchmarkCase) -> BenchmarkCase:
    """Run consecutive matmuls with different weights, as a model does, so that launch latencies overlap."""

    def prepare_instance() -> BenchmarkInstance:
        layers = [case.prepare() for _ in range(_LAYER_COUNT)]

        def run_baseline(baseline: str) -> list[Tensor]:
            return [layer.baselines[baseline]() for layer in layers]

        return BenchmarkInstance(
            run_tilewire=lambda run: [layer.run_tilewire(run) for layer in layers],
            error=lambda results: float(np.max([layer.error(r) for layer, r in zip(layers, results, strict=True)])),
            tolerance=layers[0].tolerance,
            baselines={baseline: partial(run_baseline, baseline) for baseline in layers[0].baselines},
            nbytes=sum(layer.nbytes for layer in layers),
        )

    return BenchmarkCase(group, f"{_LAYER_COUNT} times {case.name}", prepare_instance)


def _dequantize_int4(packed: Tensor, scales: Tensor, group_size: int) -> Tensor:
    nibbles = torch.stack([packed & 0xF, packed >> 4], dim=1).flatten(0, 1)
    groups = torch.nn.functional.pad(nibbles, (0, 0, 0, -len(nibbles) % group_size)).view(len(scales), group_size, -1)
    return ((groups.float() - 8) * scales[:, None]).flatten(0, 1)[: len(nibbles)]


def _prepare_pytorch_int4(a: Tensor, nibbles: Tensor, scales: Tensor, group_size: int) -> Callable[[], Tensor]:
    """Return a call of PyTorch's int4 kernel, on weights repacked beforehand into its private layout."""
    repacked = torch._convert_weight_to_int4pack((nibbles[0::2] << 4 | nibbles[1::2]).T.contiguous(), 8)
    scales_and_zeros = torch.stack([scales, torch.zeros_like(scales)], dim=2)
    return lambda: torch._weight_int4pack_mm(a, repacked, group_size, scales_and_zeros)


def _make_error_function(a: Tensor, b: Tensor, bias: Tensor | None) -> Callable[[Any], float]:
    rows = slice(None, None, max(len(a) // _CHECKED_ROW_COUNT, 1))
    reference = a[rows].double() @ b.double() + (0 if bias is None else bias.double())
    return lambda result: compute_relative_error(result[rows], reference)
