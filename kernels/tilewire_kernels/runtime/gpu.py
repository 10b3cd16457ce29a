"""The GPU backend: plans a call once, then launches it through the extension on torch's stream and memory."""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewire_kernels.planning.call import CallSignature, plan_call
from tilewire_kernels.planning.planner import Destination, Plan
from tilewire_kernels.planning.target import Target
from tilewire_kernels.runtime.arrays import TORCH_DTYPES, StridedView
from tilewire_kernels.runtime.backend import Backend, CompiledCall, StridedViews, find_overwritten_inputs
from tilewire_kernels.runtime.blas import BlasCall, find_blas_call, find_int4_call
from tilewire_kernels.runtime.linker import LaunchSequence
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.layout import ALIGNMENT, Layout
from tilewire_kernels.specs.operation import Layouts, Operation, Options

if TYPE_CHECKING:
    from tilewire_kernels._launcher import Device

_MAX_CACHED_PLANS = 4096


class GpuBackend(Backend):
    def __init__(
        self,
        target: Target,
        device: torch.device,
        link: Callable[[Plan], LaunchSequence],
        get_stream: Callable[[], int],
        driver: "Device | None" = None,
    ) -> None:
        self.name = target.hardware.vendor
        self.device = device
        self.target = target
        self._link = link
        self.get_stream = get_stream
        self.driver = driver
        """The extension's handle, for capturing graphs."""
        self.shared_scratch: Tensor | None = None
        """Scratch memory for every call that it fits. Set it only if all calls run on one stream."""
        self._prepare = lru_cache(_MAX_CACHED_PLANS)(self._plan_and_link)

    def with_target(self, target: Target) -> "GpuBackend":
        """Return a backend for the same GPU with other tuning."""
        return GpuBackend(target, self.device, self._link, self.get_stream, self.driver)

    def bind(
        self,
        operation: Operation[Any],
        inputs: StridedViews,
        options: Options,
        outputs: StridedViews,
        destinations: Collection[str] = (),
    ) -> Callable[[], object]:
        input_layouts, input_addresses = _split_addresses(inputs)
        output_layouts, output_addresses = _split_addresses(outputs)
        add = options.mode == "add"
        targets = tuple((name, Destination(layout, add and name in destinations)) for name, layout in output_layouts)
        call = CallSignature(
            operation.name, input_layouts, options, targets, find_overwritten_inputs(inputs, outputs, destinations)
        )
        prepared = self._prepare(call)
        if isinstance(prepared, BlasCall):
            return partial(prepared.run, *(view.to_tensor_view()[0] for view in (*inputs.values(), *outputs.values())))
        return lambda: prepared(self.get_stream(), *input_addresses, *output_addresses)

    def compile_call(
        self, operation: Operation[Any], inputs: StridedViews, options: Options, outputs: Layouts
    ) -> CompiledCall:
        destinations = tuple((name, Destination(layout)) for name, layout in outputs.items())
        return self._compile_signature(
            CallSignature(operation.name, _split_addresses(inputs)[0], options, destinations)
        )

    def _compile_signature(self, signature: CallSignature) -> CompiledCall:
        launch_sequence = self._prepare(signature)
        if isinstance(launch_sequence, BlasCall):
            return lambda tensors: [launch_sequence.run(*tensors)]
        allocators = [self._make_allocator(out.layout) for _, out in signature.outputs]
        stream, address_of = self.get_stream, Tensor.data_ptr

        def run_general(tensors: Sequence[Tensor]) -> list[Tensor]:
            results = [allocate() for allocate in allocators]
            launch_sequence(stream(), *map(address_of, tensors), *map(address_of, results))
            return results

        def run_unary(tensors: Sequence[Tensor]) -> tuple[Tensor]:
            result = allocators[0]()
            launch_sequence(stream(), tensors[0].data_ptr(), result.data_ptr())
            return (result,)

        # The most common small call skips the loops, which are a tenth of its time.
        return run_unary if len(signature.inputs) == len(allocators) == 1 else run_general

    def _make_allocator(self, layout: Layout) -> Callable[[], Tensor]:
        dtype = TORCH_DTYPES[layout.dtype]
        if self.device.type == "cuda" and torch.cuda.device_count() == 1:
            # What `torch.compile`'s code calls: 1 µs against 3, but it can allocate on the current device only.
            empty_strided = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
            return partial(empty_strided, layout.shape, layout.strides, dtype)
        return partial(torch.empty, layout.shape, dtype=dtype, device=self.device)

    def _plan_and_link(self, call: CallSignature) -> LaunchSequence | BlasCall:
        if self.device.type == "cuda":
            blas_call = find_blas_call(call, self.target) or find_int4_call(call, self.target, self._compile_signature)
            if blas_call:
                return blas_call
        plan = plan_call(call, self.target)
        launch_sequence = self._link(plan)
        if not plan.scratch_bytes:
            return launch_sequence
        if self.shared_scratch is not None and plan.scratch_bytes <= self.shared_scratch.nbytes:
            address = self.shared_scratch.data_ptr()
            return lambda *stream_and_addresses: launch_sequence(*stream_and_addresses, address)
        allocate = self._make_allocator(Layout.dense(DType.UINT8, [plan.scratch_bytes]))

        def launch_with_scratch(*stream_and_addresses: int) -> None:
            # Freed on return, which is safe: torch reuses a block only in the order of the stream that took it.
            scratch = allocate()
            launch_sequence(*stream_and_addresses, scratch.data_ptr())

        return launch_with_scratch


def _split_addresses(views: StridedViews) -> tuple[tuple[tuple[str, Layout], ...], list[int]]:
    """Split each array into an address and a layout whose offset is under 16 bytes, so that more calls share a plan."""
    layouts, addresses = [], []
    for name, view in views.items():
        layout, address = view.layout, _get_first_address(view)
        offset = address % ALIGNMENT // layout.dtype.itemsize
        layouts.append((name, layout if offset == layout.offset else layout._replace(offset=offset)))
        addresses.append(address)
    return tuple(layouts), addresses


def _get_first_address(view: StridedView) -> int:
    return view.memory.data_ptr() + view.layout.offset * view.layout.dtype.itemsize
