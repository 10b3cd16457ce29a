"""The CPU backend for a worker that shares its cores with the HTTP processes."""

from collections.abc import Callable, Collection
from typing import Any

import torch

from tilewire_kernels.runtime.backend import StridedViews
from tilewire_kernels.runtime.cpu import CpuBackend
from tilewire_kernels.specs.operation import Operation, Options

_MAX_SERIAL_ELEMENTS = 1 << 20
_MAX_SERIAL_FLOPS = 1 << 23
"""A call within both bounds finishes on one thread before a second has woken."""


class HostBackend(CpuBackend):
    """The rounding of a sum depends on the thread count, so that count depends only on the call's shapes."""

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        torch.set_num_threads(thread_count)

    def bind(
        self,
        operation: Operation[Any],
        inputs: StridedViews,
        options: Options,
        outputs: StridedViews,
        destinations: Collection[str] = (),
    ) -> Callable[[], object]:
        run_call = super().bind(operation, inputs, options, outputs, destinations)
        layouts = {name: view.layout for name, view in inputs.items()}
        is_large = any(view.layout.numel > _MAX_SERIAL_ELEMENTS for view in (*inputs.values(), *outputs.values()))
        if is_large or operation.count_flops(layouts, options) > _MAX_SERIAL_FLOPS:
            return run_call

        def run_serially() -> None:
            torch.set_num_threads(1)
            try:
                run_call()
            finally:
                torch.set_num_threads(self._thread_count)

        return run_serially
