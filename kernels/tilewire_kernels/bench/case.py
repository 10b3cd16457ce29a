"""The types with which each operation's `cases.py` describes its checks and benchmarks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tilewire_kernels.runtime.dispatch import Dispatcher


@dataclass(frozen=True)
class BenchmarkInstance:
    """A case with its inputs allocated: the Tilewire call, an error metric, and the baseline calls."""

    run_tilewire: Callable[[Dispatcher], Any]
    error: Callable[[Any], float]
    """Returns the error of a Tilewire result against an independent reference."""
    tolerance: float
    baselines: Mapping[str, Callable[[], Any]] = field(default_factory=dict)
    flops: int = 0
    nbytes: int = 0
    """The minimum number of bytes that the operation must read and write."""
    host_bound: bool = False
    """Use wall-clock time instead of GPU time, because host overhead dominates."""


@dataclass(frozen=True)
class BenchmarkCase:
    group: str
    """Cases of one group are summarized together."""
    name: str
    prepare: Callable[[], BenchmarkInstance]
    """Allocates random inputs. They are large, so only one case's inputs exist at a time."""


def make_random_tensor(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if not dtype.is_floating_point:
        return torch.randint(0, 2 if dtype == torch.bool else 128, shape, dtype=dtype, device=device)
    return torch.randn(shape, dtype=dtype if dtype.itemsize > 1 else torch.float16, device=device).to(dtype)


def compute_relative_error(result: Tensor, reference: Tensor) -> float:
    """Return ‖result - reference‖ / ‖reference‖. A NaN in either gives NaN, which fails every tolerance."""
    return float((result.double() - reference).norm() / reference.double().norm())


def compile_static(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` for one shape. The reset keeps the recompilation limit from forcing a fallback to eager."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False)
