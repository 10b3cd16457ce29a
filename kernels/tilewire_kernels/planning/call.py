"""Plans a call: assigns a slot to each buffer, and copies inputs that alias an output to scratch memory."""

from typing import Any, NamedTuple

from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops import import_op_module
from tilewire_kernels.ops.copy.plan import plan_dense_copy
from tilewire_kernels.planning.planner import Destination, Plan, Planner
from tilewire_kernels.planning.target import Target
from tilewire_kernels.specs.layout import Layout


class CallSignature(NamedTuple):
    """A validated call without its tensor data. A plan depends only on this and the target."""

    operation: str
    inputs: tuple[tuple[str, Layout], ...]
    options: Any
    outputs: tuple[tuple[str, Destination], ...]
    overwritten: tuple[str, ...] = ()
    """The names of the inputs that alias an output."""


def plan_call(call: CallSignature, target: Target) -> Plan:
    inputs = {name: layout._replace(slot=slot) for slot, (name, layout) in enumerate(call.inputs)}
    outputs = {
        name: Destination(out.layout._replace(slot=slot), out.add)
        for slot, (name, out) in enumerate(call.outputs, len(inputs))
    }
    planner = Planner(target, scratch_slot=len(inputs) + len(outputs))
    if any(out.layout.numel for out in outputs.values()):
        inputs |= {name: _copy_to_scratch(planner, inputs[name]) for name in call.overwritten}
        try:
            import_op_module(call.operation, "plan").plan_launches(planner, inputs, call.options, outputs)
        except OverflowError as error:
            raise SpecError("request", f"needs more blocks than a GPU launches ({error}); send it in parts") from None
    return planner.build_plan()


def _copy_to_scratch(planner: Planner, tensor: Layout) -> Layout:
    """Copy `tensor` to scratch memory and return the copy. Broadcast dimensions keep stride 0."""
    compact = tensor.with_dims([(size if stride else min(size, 1), stride) for size, stride in tensor.get_dims()])
    return plan_dense_copy(planner, compact).broadcast(tensor.shape)
