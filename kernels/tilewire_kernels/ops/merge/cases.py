"""The checks and benchmarks of merge."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tilewire_kernels.bench.case import (
    BenchmarkCase,
    BenchmarkInstance,
    compile_static,
    compute_relative_error,
    make_random_tensor,
)
from tilewire_kernels.specs.layout import Shape


def list_checks(device: torch.device) -> Iterator[BenchmarkCase]:
    yield BenchmarkCase("merge", "three shards", partial(_build_merge, device, (3, 2, 21, 72)))


def list_benchmarks(device: torch.device) -> Iterator[BenchmarkCase]:
    for shape in ((2, 32, 8192, 128), (8, 32, 2048, 128)):
        shape = shape if device.type != "cpu" else (shape[0], 2, *shape[2:])
        yield BenchmarkCase("merge", " x ".join(map(str, shape)), partial(_build_merge, device, shape))


def _merge_eagerly(parts: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    return (lse.softmax(0)[..., None] * parts).sum(0).to(parts.dtype), lse.logsumexp(0)


def _build_merge(device: torch.device, shape: Shape) -> BenchmarkInstance:
    parts, lse = (
        make_random_tensor(shape, torch.bfloat16, device),
        make_random_tensor(shape[:-1], torch.float32, device),
    )
    return BenchmarkInstance(
        run_tilewire=lambda run: run("merge", parts=parts, lse=lse),
        error=lambda results: sum(map(compute_relative_error, results, _merge_eagerly(parts.double(), lse.double()))),
        tolerance=3e-3,
        baselines={
            "eager": partial(_merge_eagerly, parts, lse),
            "compiled": partial(compile_static(_merge_eagerly), parts, lse),
        },
        nbytes=(parts.nbytes + lse.nbytes) * (shape[0] + 1) // shape[0],
    )
