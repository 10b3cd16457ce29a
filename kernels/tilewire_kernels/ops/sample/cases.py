"""The checks and benchmarks of sample."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tilewire_kernels.bench.case import BenchmarkCase, BenchmarkInstance, compile_static, make_random_tensor
from tilewire_kernels.runtime.cpu import CpuBackend
from tilewire_kernels.runtime.dispatch import Dispatcher
from tilewire_kernels.specs.layout import Shape

_SETTINGS = {
    "greedy": {"temperature": 0.0},
    "temperature": {"temperature": 0.8},
    "top-k and top-p": {"temperature": 0.8, "top_k": 50, "top_p": 0.9},
}


def list_checks(device: torch.device) -> Iterator[BenchmarkCase]:
    yield _make_case(device, (2, 4104), "temperature")
    yield _make_case(device, (1, 136), "top-k and top-p")


def list_benchmarks(device: torch.device) -> Iterator[BenchmarkCase]:
    for row_count in (1, 32):
        yield from (_make_case(device, (row_count, 128256), setting) for setting in _SETTINGS)


def _make_case(device: torch.device, shape: Shape, setting: str) -> BenchmarkCase:
    name = f"{setting} {shape[0]} x {shape[1]}"
    return BenchmarkCase("sample", name, partial(_build_sample, device, shape, _SETTINGS[setting]))


def _sample_eagerly(logits: Tensor, temperature: float, top_k: float = 0, top_p: float = 1) -> Tensor:
    if not temperature:
        return logits.argmax(1)
    if not top_k:
        return (logits.float() / temperature).softmax(1).multinomial(1)[:, 0]
    values, indices = logits.topk(int(top_k))
    probabilities = (values.float() / temperature).softmax(1)
    return indices.gather(1, (probabilities * (probabilities.cumsum(1) - probabilities < top_p)).multinomial(1))[:, 0]


def _build_sample(device: torch.device, shape: Shape, settings: dict[str, float]) -> BenchmarkInstance:
    logits = 3 * make_random_tensor(shape, torch.bfloat16, device)
    inputs = {"logits": logits, "seed": torch.arange(shape[0], device=device)}
    inputs |= {name: torch.tensor(value, device=device) for name, value in settings.items()}

    def compute_mismatch_rate(tokens: Tensor) -> float:
        """The reference is the CPU backend in float64, which sorts where the kernel bisects."""
        host_inputs = {name: tensor.cpu() for name, tensor in inputs.items()} | {"logits": logits.cpu().double()}
        return float((tokens.cpu() != Dispatcher(CpuBackend())("sample", **host_inputs)).double().mean())

    return BenchmarkInstance(
        run_tilewire=lambda run: run("sample", **inputs),
        error=compute_mismatch_rate,
        tolerance=0.04,  # In one row of 32, rounding may move a boundary between tokens past the random number.
        baselines={
            "eager": partial(_sample_eagerly, logits, **settings),
            "compiled": partial(compile_static(_sample_eagerly), logits, **settings),
        },
        nbytes=logits.nbytes,
    )
