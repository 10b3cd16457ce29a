"""The checks and benchmarks of gather."""

from collections.abc import Iterator
from functools import partial

import torch

from tilewire_kernels.bench.case import BenchmarkCase, BenchmarkInstance, compile_static, make_random_tensor


def list_checks(device: torch.device) -> Iterator[BenchmarkCase]:
    yield BenchmarkCase("gather", "rows", partial(_build_gather, device, (50, 72), 0, 61))
    yield BenchmarkCase("gather", "columns", partial(_build_gather, device, (9, 37), 1, 61))


def list_benchmarks(device: torch.device) -> Iterator[BenchmarkCase]:
    scale = 32 if device.type == "cpu" else 1
    for rows, columns in (128256, 4096), (1 << 22, 128):
        shape, index_count = (rows // scale, columns), (1 << 27) // columns // scale
        name = f"{index_count} rows of {shape[0]} x {columns}"
        yield BenchmarkCase("gather", name, partial(_build_gather, device, shape, 0, index_count))


def _build_gather(device: torch.device, shape: tuple[int, int], dim: int, index_count: int) -> BenchmarkInstance:
    x, indices = make_random_tensor(shape, torch.bfloat16, device), torch.randint(shape[dim], [index_count]).to(device)
    return BenchmarkInstance(
        run_tilewire=lambda run: run("gather", x=x, indices=indices, dim=dim),
        error=lambda result: float((result != x.index_select(dim, indices)).sum()),
        tolerance=0,
        baselines={
            "eager": partial(x.index_select, dim, indices),
            "compiled": partial(compile_static(lambda x, indices: x.index_select(dim, indices)), x, indices),
        },
        nbytes=2 * x.nbytes // shape[dim] * index_count + indices.nbytes,
    )
