"""Applies the service's limits to a program: in the HTTP process if it needs no resident state, and in the worker."""

from tilewire.errors import Invalid, TooLarge
from tilewire.jobs.types import ComputeJob
from tilewire.settings import Limits
from tilewire_kernels.errors import SpecError
from tilewire_kernels.program.ir import Program, prefix_errors
from tilewire_kernels.program.shape_inference import infer_shapes
from tilewire_kernels.program.typed import Cost, Signature, TypedProgram
from tilewire_kernels.specs.operation import Layouts


def check_job(job: ComputeJob, limits: Limits) -> TypedProgram:
    """Validate a job that uses no resident state."""
    program, _, input_layouts = job.lowered
    typed = check_program(program, Signature(input_layouts), limits)
    check_response_size(typed.outputs, limits, job.as_text)
    return typed


def check_program(program: Program, signature: Signature, limits: Limits) -> TypedProgram:
    if len(program.steps) > limits.max_steps:
        raise Invalid(f"steps: got {len(program.steps)}; {limits.format_limit_hint('max_steps')}")
    for step in program.steps:
        for name, (_, view) in (*step.inputs.items(), *(("out", operand) for operand in step.out.values())):
            if len(view) > limits.max_steps:
                with prefix_errors(step.label):
                    raise SpecError(f"{name}.view", f"has {len(view)} steps; {limits.format_limit_hint('max_steps')}")
    typed = infer_shapes(program, signature)
    check_cost(typed.cost, limits)
    return typed


def check_cost(cost: Cost, limits: Limits) -> None:
    """With broadcast views, a request of a few bytes can ask for days of computation."""
    if cost.element_count > limits.max_elements:
        hint = limits.format_limit_hint("max_elements")
        raise Invalid(f"the request reads and writes {cost.element_count} elements; {hint}")
    if (total := cost.flops + cost.overhead) > limits.max_flops:
        hint = limits.format_limit_hint("max_flops")
        raise Invalid(f"the request takes as long as {total} arithmetic operations; {hint}")


def check_response_size(outputs: Layouts, limits: Limits, as_text: bool) -> None:
    nbytes = sum([layout.nbytes for layout in outputs.values()])
    if nbytes > limits.max_output_bytes:
        raise TooLarge(f"the response would hold {nbytes} bytes; {limits.format_limit_hint('max_output_bytes')}")
    if as_text and nbytes > limits.max_json_bytes:
        raise TooLarge(
            f"the response has {nbytes} bytes of tensors, too many for JSON, so request a binary one "
            f"(Accept: application/x-safetensors); {limits.format_limit_hint('max_json_bytes')}"
        )
