"""Calls an operation on torch tensors. Each call signature is validated and compiled once, and then cached."""

from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.ops.elementwise.operands import NumberOrTensor, format_number
from tilewire_kernels.runtime.arrays import StridedView
from tilewire_kernels.runtime.backend import Backend, CompiledCall
from tilewire_kernels.specs.checks import check_disjoint
from tilewire_kernels.specs.layout import ALIGNMENT
from tilewire_kernels.specs.operation import Layouts, Operation, Options

_MAX_CACHED_CALLS = 4096
Packer = Callable[[Sequence[Tensor]], Any]


class CallCache:
    """Compiles each call signature once, for the backend that `get_backend` returns for the first argument."""

    def __init__(self, get_backend: Callable[[Any], Backend]) -> None:
        self._get_backend = get_backend
        self._compiled_calls: dict[tuple[Any, ...], tuple[CompiledCall, Packer]] = {}

    def call(self, operation: str, arguments: Mapping[str, Any]) -> Any:
        """Return the only output, or a named tuple of outputs. An argument that is None is treated as omitted."""
        key_parts: list[Any] = [operation]
        tensors, may_differentiate = [], forward_ad._current_level >= 0
        for name, value in arguments.items():
            if value is None:
                continue
            if isinstance(value, Tensor):
                tensors.append(value)
                may_differentiate = may_differentiate or value.requires_grad
                misalignment = value.data_ptr() % ALIGNMENT
                key_parts += name, value.dtype, value.shape, value.stride(), value.device, misalignment, value.is_neg()
            else:
                key_parts += name, tuple(value) if type(value) is list else value
        try:
            compiled_call, pack_outputs = self._compiled_calls[tuple(key_parts)]
        except (KeyError, TypeError):
            compiled_call = None
        if compiled_call is None:
            present = {name: value for name, value in arguments.items() if value is not None}
            if (rewritten := _normalize_arguments(OPERATIONS[operation], present)) is not None:
                return self.call(operation, rewritten)
            backend = self._get_backend(next((x for x in arguments.values() if not isinstance(x, str)), None))
            compiled_call, pack_outputs = _compile_call(backend, OPERATIONS[operation], present)
            if len(self._compiled_calls) >= _MAX_CACHED_CALLS:
                self._compiled_calls.clear()
            with suppress(TypeError):  # An option such as a NumPy array is unhashable.
                self._compiled_calls[tuple(key_parts)] = compiled_call, pack_outputs
        if may_differentiate:
            return pack_outputs(_call_without_derivative(operation, compiled_call, tensors))
        return pack_outputs(compiled_call(tensors))


class Dispatcher(CallCache):
    """Runs every call on one backend."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(lambda first_input: backend)
        self.backend = backend

    def __call__(self, operation: str, /, **arguments: Any) -> Any:
        return self.call(operation, arguments)


def _compile_call(
    backend: Backend, operation: Operation[Any], arguments: Mapping[str, Any]
) -> tuple[CompiledCall, Packer]:
    """Validate and compile a call. The compiled call takes the tensors in `arguments`, in order."""
    names = [name for name in arguments if name in operation.inputs or name.partition(".")[0] == "out"]
    numbers = [name for name in names if name in operation.options.model_fields and isinstance(arguments[name], str)]
    names = [name for name in names if name not in numbers]
    option_values = {name: value for name, value in arguments.items() if name not in names}
    for name, value in option_values.items():
        if isinstance(value, Tensor) and name in operation.options.model_fields:
            raise SpecError(name, "got a tensor; give plain Python values for this option")
    options, device = operation.parse_options(option_values), backend.device

    indices = [name for name in names if name in operation.inputs and operation.inputs[name].is_index]
    host_indices = {name: names.index(name) for name in indices if arguments[name].is_cpu}
    views = {
        name: _make_view(device, name, arguments[name].to(device) if name in host_indices else arguments[name])
        for name in names
    }
    inputs = {name: view for name, view in views.items() if name in operation.inputs}
    layouts = {name: view.layout for name, view in inputs.items()}
    out = {name.removeprefix("out."): view.layout for name, view in views.items() if name not in inputs}
    outputs = operation.check(layouts, options, out)
    if out:
        compiled_call = _compile_call_with_out(
            backend, operation, options, {name: views[name].layout for name in names}, outputs
        )
    else:
        compiled_call = backend.compile_call(operation, inputs, options, outputs)

    def call_with_index_check(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        values = {name: tensors[index].long().numpy() for name, index in host_indices.items()}
        operation.check_indices(layouts, options, values)
        return compiled_call([tensor.to(device) if tensor.device != device else tensor for tensor in tensors])

    return call_with_index_check if host_indices else compiled_call, _get_packer(tuple(outputs))


def _compile_call_with_out(
    backend: Backend, operation: Operation[Any], options: Options, layouts: Layouts, outputs: Layouts
) -> CompiledCall:
    """Whether `out` overlaps another tensor depends on addresses, so every call checks it again."""
    out = {name.removeprefix("out."): name for name in layouts if name not in operation.inputs}

    def call_with_out(tensors: Sequence[Tensor]) -> list[Tensor]:
        views = dict(zip(layouts, map(StridedView, tensors, layouts.values()), strict=True))
        if len(out) > 1:
            check_disjoint({name: (views[key].memory.data_ptr(), layouts[key]) for name, key in out.items()})
        results = {
            name: views.pop(out[name]) if name in out else StridedView.empty(layout, backend.device)
            for name, layout in outputs.items()
        }
        # Kernels bypass the version counters that tell autograd when a saved tensor has been overwritten.
        torch.autograd.graph.increment_version([results[name].memory for name in out])
        backend.run(operation, views, options, results, out)
        return [view.memory for view in results.values()]

    return call_with_out


def _make_view(device: torch.device, field: str, value: Any) -> StridedView:
    if not isinstance(value, Tensor):
        raise SpecError(field, f"got {type(value).__name__}; give a torch tensor")
    if value.device != device:
        raise SpecError(field, f"is on {value.device}; move it to {device}, with the first input")
    if value.is_neg():
        raise SpecError(field, "got a lazily negated view, such as `x.conj().imag`; give one whose `is_neg()` is false")
    return StridedView.from_tensor(value, field)


def _normalize_arguments(operation: Operation[Any], arguments: Mapping[str, Any]) -> dict[str, Any] | None:
    """Convert index lists and lazily negated inputs to plain tensors, and a mapping `out` to arguments `out.<output>`.

    An input that is a number becomes text, which is passed as an option. Return None if nothing changes.
    """
    for name, value in arguments.items():
        if name in operation.inputs and isinstance(value, Tensor) and value.is_neg():
            return {**arguments, name: value.resolve_neg()}  # Kernels read memory, which lacks the sign.
        if isinstance(operation.inputs.get(name), NumberOrTensor) and (text := format_number(value)):
            return {**arguments, name: text}
        if name == "out" and isinstance(value, Mapping):
            for output, tensor in value.items():
                if not isinstance(tensor, Tensor):
                    raise SpecError(f"out.{output}", f"got {type(tensor).__name__}; give a torch tensor")
            return {**arguments, "out": None, **{f"out.{output}": tensor for output, tensor in value.items()}}
        if name in operation.inputs and operation.inputs[name].is_index and not isinstance(value, Tensor):
            try:
                return {**arguments, name: torch.as_tensor(value, device="cpu")}
            except (TypeError, ValueError, RuntimeError):
                raise SpecError(name, f"got {value!r:.80}; give a tensor or a list of 64-bit integers") from None
    return None


@cache
def _get_packer(names: tuple[str, ...]) -> Packer:
    if len(names) == 1:
        return itemgetter(0)
    return namedtuple("Outputs", names)._make  # type: ignore[attr-defined, no-any-return]


class _NoDerivative(torch.autograd.Function):
    """Records `output` as computed in place from `inputs`, by an autograd node that raises.

    The kernels have no derivatives.
    """

    @staticmethod
    def forward(ctx: Any, operation: str, output: Tensor, *inputs: Tensor) -> Tensor:
        ctx.operation = operation
        ctx.mark_dirty(output)
        return output

    @staticmethod
    def backward(ctx: Any, *grad_inputs: Any) -> Any:
        raise RuntimeError(
            f"tilewire_kernels.{ctx.operation} has no derivative; use a PyTorch operation to differentiate, "
            "or treat the result as a constant by detaching it or by making the call under torch.no_grad()"
        )

    jvp = backward


def _call_without_derivative(operation: str, call: CompiledCall, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """Run `call`, and make backward through its outputs raise. Forward-mode AD raises during this call."""
    if not torch.is_grad_enabled() and forward_ad._current_level < 0:
        return call(tensors)
    with torch.no_grad(), forward_ad._set_fwd_grad_enabled(False):
        outputs = [x if any(x is tensor for tensor in tensors) else x.detach() for x in call(tensors)]
    inputs = [x for x in tensors if all(x is not output for output in outputs)]
    for output in outputs:
        # Autograd rejects in-place writes to some views and to leaves, so record the write on a non-leaf base.
        base = output if output._base is None else output._base
        if base.is_leaf and base.requires_grad and torch.is_grad_enabled():
            inputs.append(base.requires_grad_(False).detach().requires_grad_())
        _NoDerivative.apply(operation, base, *inputs)
    return outputs
