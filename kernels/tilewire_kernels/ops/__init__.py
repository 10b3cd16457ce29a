"""The operations. Each directory here is one operation, and has the same modules.

spec.py       `OPERATION`: inputs, options and validation. Imports neither torch nor Triton.
cpu.py        `compute_outputs`: the result from PyTorch's operations.
plan.py       `plan_launches`: the GPU launches of one call. `list_variants`: every variant that a plan can use.
kernels/      The Triton source, which only the compiler and the interpreter import.
tuning.toml   Tile sizes and compiler options for each architecture.
cases.py      `list_checks` and `list_benchmarks`, for `tilewire check` and `tilewire bench`.
"""

from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from tilewire_kernels.specs.operation import Operation


@cache
def import_op_module(operation: str, name: str) -> ModuleType:
    """Import one module of an operation, such as its `plan`."""
    return import_module(f"{__name__}.{operation}.{name}")


OPERATIONS: dict[str, Operation[Any]] = {
    spec.parent.name: import_op_module(spec.parent.name, "spec").OPERATION
    for spec in sorted(Path(__file__).parent.glob("*/spec.py"))
}
