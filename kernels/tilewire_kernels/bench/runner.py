"""Runs benchmark cases: checks Tilewire's result, then times it against the baselines."""

import multiprocessing
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch._inductor.config

from tilewire_kernels.bench import timing
from tilewire_kernels.bench.case import BenchmarkCase, BenchmarkInstance
from tilewire_kernels.ops import OPERATIONS, import_op_module
from tilewire_kernels.runtime.dispatch import Dispatcher


@dataclass(frozen=True)
class Measurement:
    group: str
    name: str
    flops: int
    nbytes: int
    tolerance: float
    errors: dict[str, float]
    """The error under each dispatcher. The tuner has one dispatcher for each config that it compares."""
    seconds: dict[str, float]
    """The median time under each dispatcher."""
    baseline_seconds: dict[str, float]

    @property
    def correct(self) -> bool:
        return all(error <= self.tolerance for error in self.errors.values())


def find_cases(kind: Literal["checks", "benchmarks"], device: torch.device, pattern: str = "") -> list[BenchmarkCase]:
    """Return the cases whose "group name" matches the regular expression `pattern`."""
    cases = (case for name in OPERATIONS for case in getattr(import_op_module(name, "cases"), f"list_{kind}")(device))
    return [case for case in cases if re.search(pattern, f"{case.group} {case.name}", re.IGNORECASE)]


def measure_cases(
    cases: Iterable[BenchmarkCase], dispatchers: Mapping[str, Dispatcher], *, baselines: bool = True
) -> Iterator[Measurement]:
    on_cpu = next(iter(dispatchers.values())).backend.device.type == "cpu"
    for case in cases:
        instance = case.prepare()
        calls = {name: partial(instance.run_tilewire, dispatcher) for name, dispatcher in dispatchers.items()}
        errors = {name: instance.error(call()) for name, call in calls.items()}
        baseline_calls = _filter_supported_baselines(instance) if baselines else {}
        time_round = (
            partial(timing.time_wall_clock, call_count=200)
            if instance.host_bound
            else timing.time_wall_clock
            if on_cpu
            else timing.time_on_device
        )
        seconds = timing.measure_medians({**calls, **baseline_calls}, time_round)
        times = [{name: seconds[name] for name in names} for names in (calls, baseline_calls)]
        yield Measurement(case.group, case.name, instance.flops, instance.nbytes, instance.tolerance, errors, *times)
        del instance, calls, baseline_calls


def _filter_supported_baselines(instance: BenchmarkInstance) -> dict[str, Callable[[], Any]]:
    """Return the baselines that run without error. PyTorch's backends reject some shapes."""
    supported = {}
    for name, call in instance.baselines.items():
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            call()
            supported[name] = call
    return supported


def precompile_baselines(device: torch.device, pattern: str, process_count: int) -> None:
    """Fill `torch.compile`'s disk cache in parallel, because serial compilation takes far longer than the timing."""
    with ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn")) as pool:
        list(
            pool.map(
                partial(_compile_baselines, device, pattern), range(len(find_cases("benchmarks", device, pattern)))
            )
        )


def _compile_baselines(device: torch.device, pattern: str, index: int) -> None:
    torch._inductor.config.compile_threads = 1
    _filter_supported_baselines(find_cases("benchmarks", device, pattern)[index].prepare())
    torch.cuda.empty_cache()
