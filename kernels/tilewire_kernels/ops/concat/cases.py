"""The checks and benchmarks of concat."""

from collections.abc import Iterator
from functools import partial

import torch

from tilewire_kernels.bench.case import BenchmarkCase, BenchmarkInstance, compile_static, make_random_tensor


def list_checks(device: torch.device) -> Iterator[BenchmarkCase]:
    yield BenchmarkCase("concat", "columns", partial(_build_concat, device, (21, 40), 1))


def list_benchmarks(device: torch.device) -> Iterator[BenchmarkCase]:
    shape = 512 if device.type == "cpu" else 16384, 4096
    for dim in 0, 1:
        name = f"{shape[0]} x {shape[1]} along {dim}"
        yield BenchmarkCase("concat", name, partial(_build_concat, device, shape, dim))


def _build_concat(device: torch.device, shape: tuple[int, int], dim: int) -> BenchmarkInstance:
    a, b = parts = [make_random_tensor(shape, torch.bfloat16, device) for _ in range(2)]
    return BenchmarkInstance(
        run_tilewire=lambda run: run("concat", a=a, b=b, dim=dim),
        error=lambda result: float((result != torch.cat(parts, dim)).sum()),
        tolerance=0,
        baselines={
            "eager": partial(torch.cat, parts, dim),
            "compiled": partial(compile_static(lambda a, b: torch.cat([a, b], dim)), a, b),
        },
        nbytes=4 * a.nbytes,
    )
