"""The checks and benchmarks of norm."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tilewire_kernels.bench.case import (
    BenchmarkCase,
    BenchmarkInstance,
    compile_static,
    compute_relative_error,
    make_random_tensor,
)
from tilewire_kernels.specs.layout import Shape

TOLERANCES = {torch.bfloat16: 3e-3, torch.float16: 4e-4, torch.float32: 1e-6, torch.float64: 1e-14}


def list_checks(device: torch.device) -> Iterator[BenchmarkCase]:
    for op, shape, dtype, has_residual in (
        ("rms", (5, 384), torch.bfloat16, True),
        ("layer", (2, 2101), torch.float32, True),
    ):
        yield _make_case(device, op, shape, dtype, has_residual)


def list_benchmarks(device: torch.device) -> Iterator[BenchmarkCase]:
    element_count = 1 << (22 if device.type == "cpu" else 27)
    for op, row_length, dtype, has_residual in (
        ("rms", 128, torch.bfloat16, False),
        ("rms", 4096, torch.bfloat16, False),
        ("rms", 8192, torch.bfloat16, True),
        ("layer", 768, torch.float16, True),
        ("layer", 1024, torch.float32, False),
        ("l2", 384, torch.float32, False),
    ):
        yield _make_case(device, op, (element_count // row_length, row_length), dtype, has_residual)


def _make_case(device: torch.device, op: str, shape: Shape, dtype: torch.dtype, has_residual: bool) -> BenchmarkCase:
    name = f"{op} {shape[0]} x {shape[1]} {str(dtype).removeprefix('torch.')}{' with residual' * has_residual}"
    return BenchmarkCase("norm", name, partial(_build_norm, device, op, shape, dtype, has_residual))


def _normalize_eagerly(op: str, x: Tensor, weight: Tensor, residual: Tensor | None = None) -> tuple[Tensor, ...]:
    total = x if residual is None else x + residual
    if op == "l2":
        out = functional.normalize(total, dim=-1, eps=1e-5) * weight
    elif op == "rms":
        out = functional.rms_norm(total, weight.shape, weight, eps=1e-5)
    else:
        out = functional.layer_norm(total, weight.shape, weight, eps=1e-5)
    return (out,) if residual is None else (out, total)


def _build_norm(
    device: torch.device, op: str, shape: Shape, dtype: torch.dtype, has_residual: bool
) -> BenchmarkInstance:
    shapes = {"x": shape, "weight": shape[1:]} | ({"residual": shape} if has_residual else {})
    inputs = {name: make_random_tensor(input_shape, dtype, device) for name, input_shape in shapes.items()}

    def compute_error(results: Tensor | tuple[Tensor, ...]) -> float:
        expected = _normalize_eagerly(op, *(tensor.double() for tensor in inputs.values()))
        errors = list(map(compute_relative_error, results if isinstance(results, tuple) else (results,), expected))
        return sum(errors) / len(errors)

    return BenchmarkInstance(
        run_tilewire=lambda run: run("norm", **inputs, op=op, eps=1e-5),
        error=compute_error,
        tolerance=TOLERANCES[dtype],
        baselines={
            "eager": partial(_normalize_eagerly, op, *inputs.values()),
            "compiled": partial(compile_static(_normalize_eagerly), op, *inputs.values()),
        },
        nbytes=inputs["x"].nbytes * (4 if has_residual else 2),
    )
