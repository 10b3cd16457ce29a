"""The checks and benchmarks of softmax."""

from collections.abc import Iterator
from functools import partial

import torch

from tilewire_kernels.bench.case import (
    BenchmarkCase,
    BenchmarkInstance,
    compile_static,
    compute_relative_error,
    make_random_tensor,
)
from tilewire_kernels.ops.norm.cases import TOLERANCES
from tilewire_kernels.specs.layout import Shape


def list_checks(device: torch.device) -> Iterator[BenchmarkCase]:
    yield _make_case(device, (19, 72), torch.bfloat16, False)


def list_benchmarks(device: torch.device) -> Iterator[BenchmarkCase]:
    element_count = 1 << (22 if device.type == "cpu" else 27)
    for row_length, dtype, log in (
        (128, torch.bfloat16, False),
        (1024, torch.float32, False),
        (4096, torch.bfloat16, False),
        (50257, torch.float32, True),
        (128256, torch.bfloat16, True),
    ):
        yield _make_case(device, (element_count // row_length, row_length), dtype, log)


def _make_case(device: torch.device, shape: Shape, dtype: torch.dtype, log: bool) -> BenchmarkCase:
    name = f"{'log ' * log}{shape[0]} x {shape[1]} {str(dtype).removeprefix('torch.')}"
    return BenchmarkCase("softmax", name, partial(_build_softmax, device, shape, dtype, log))


def _build_softmax(device: torch.device, shape: Shape, dtype: torch.dtype, log: bool) -> BenchmarkInstance:
    x, function = make_random_tensor(shape, dtype, device), torch.log_softmax if log else torch.softmax
    return BenchmarkInstance(
        run_tilewire=lambda run: run("softmax", x=x, log=log),
        error=lambda result: compute_relative_error(result, function(x.double(), -1)),
        tolerance=TOLERANCES[dtype],
        baselines={
            "eager": partial(function, x, -1),
            "compiled": partial(compile_static(lambda logits: function(logits, -1)), x),
        },
        nbytes=2 * x.nbytes,
    )
