"""The interface of the CPU and GPU backends."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.runtime.arrays import StridedView
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import Layouts, Operation, Options

StridedViews = Mapping[str, StridedView]
CompiledCall = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""Runs one fixed call on new input tensors of the same layouts, and returns new outputs."""


class Backend(ABC):
    name: str
    """One of "cpu", "cuda" and "rocm"."""
    device: torch.device

    @abstractmethod
    def bind(
        self,
        operation: Operation[Any],
        inputs: StridedViews,
        options: Options,
        outputs: StridedViews,
        destinations: Collection[str] = (),
    ) -> Callable[[], object]:
        """Return a function that runs a validated call on this memory. On a GPU it queues on torch's current stream.

        The caller keeps the memory alive. `destinations` names the outputs that the user gave as `out`: only those
        follow `mode` and may overlap an input.
        """

    @abstractmethod
    def compile_call(
        self, operation: Operation[Any], inputs: StridedViews, options: Options, outputs: Layouts
    ) -> CompiledCall:
        """Do once all the work of a validated call that depends only on its layouts."""

    def run(
        self,
        operation: Operation[Any],
        inputs: StridedViews,
        options: Options,
        outputs: StridedViews,
        destinations: Collection[str] = (),
    ) -> None:
        self.bind(operation, inputs, options, outputs, destinations)()

    def copy_dense(self, view: StridedView) -> StridedView:
        copied = StridedView.empty(Layout.dense(view.layout.dtype, view.layout.shape), self.device)
        self.run(OPERATIONS["copy"], {"x": view}, OPERATIONS["copy"].options(), {"out": copied})
        return copied

    def apply_view(self, memory: Tensor, stages: Sequence[Layout]) -> StridedView:
        """Follow the stages that `resolve_view` returned, copying between them."""
        view = StridedView(memory, stages[0])
        for layout in stages[1:]:
            view = StridedView(self.copy_dense(view).memory, layout)
        return view


def find_overwritten_inputs(
    inputs: StridedViews, outputs: StridedViews, destinations: Collection[str]
) -> tuple[str, ...]:
    if not destinations:
        return ()
    return tuple(name for name, view in inputs.items() if any(view.overlaps(outputs[out]) for out in destinations))
