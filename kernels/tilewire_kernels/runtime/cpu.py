"""The CPU backend: each operation's `compute_outputs`, followed by the epilogue."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from tilewire_kernels.ops import import_op_module
from tilewire_kernels.runtime.arrays import TORCH_DTYPES, StridedView
from tilewire_kernels.runtime.backend import Backend, CompiledCall, StridedViews, find_overwritten_inputs
from tilewire_kernels.runtime.cpu_epilogue import flip_tensor, store_output
from tilewire_kernels.specs.layout import Layout
from tilewire_kernels.specs.operation import Layouts, Operation, Options


class CpuBackend(Backend):
    name = "cpu"
    device = torch.device("cpu")

    def bind(
        self,
        operation: Operation[Any],
        inputs: StridedViews,
        options: Options,
        outputs: StridedViews,
        destinations: Collection[str] = (),
    ) -> Callable[[], object]:
        if not any(out.layout.numel for out in outputs.values()):
            return lambda: None
        layouts = {name: out.layout for name, out in outputs.items()}
        overwritten = find_overwritten_inputs(inputs, outputs, destinations)
        sources, targets = (
            [(name, *view.to_tensor_view()) for name, view in views.items()] for views in (inputs, outputs)
        )

        def run_call() -> None:
            tensors = {name: flip_tensor(tensor, axes) for name, tensor, axes in sources}
            for name in overwritten:
                tensors[name] = tensors[name].clone()
            results = _compute_outputs(operation.name, tensors, options, layouts)
            for name, tensor, axes in targets:
                store_output(tensor, flip_tensor(results[name], axes), options.mode == "add" and name in destinations)

        return run_call

    def compile_call(
        self, operation: Operation[Any], inputs: StridedViews, options: Options, outputs: Layouts
    ) -> CompiledCall:
        if not any(layout.numel for layout in outputs.values()):
            return lambda tensors: [StridedView.empty(layout, self.device).memory for layout in outputs.values()]
        names = list(inputs)

        def run_call(tensors: Sequence[Tensor]) -> list[Tensor]:
            results = _compute_outputs(operation.name, dict(zip(names, tensors, strict=True)), options, outputs)
            return [self._to_owned_tensor(results[name], layout, tensors) for name, layout in outputs.items()]

        return run_call

    def _to_owned_tensor(self, result: Tensor, layout: Layout, inputs: Sequence[Tensor]) -> Tensor:
        """Return the result as a dense tensor that shares no memory with an input. Often it already is one."""
        is_view = result.untyped_storage().data_ptr() in [tensor.untyped_storage().data_ptr() for tensor in inputs]
        if result.dtype == TORCH_DTYPES[layout.dtype] and result.is_contiguous() and not is_view:
            return result
        owned = StridedView.empty(layout, self.device).memory
        store_output(owned, result)
        return owned


def _compute_outputs(
    operation: str, inputs: Mapping[str, Tensor], options: Options, outputs: Layouts
) -> Mapping[str, Tensor]:
    """Autocast would round float32 products to 16 bits. Like the GPU kernels, this records no gradients."""
    compute_outputs = import_op_module(operation, "cpu").compute_outputs
    detached = {name: tensor.detach() if tensor.requires_grad else tensor for name, tensor in inputs.items()}
    with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else nullcontext():
        return compute_outputs(detached, options, outputs)  # type: ignore[no-any-return]
