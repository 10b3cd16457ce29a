"""Parses a pipeline request into steps."""

from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator, Field

from tilewire.jobs.parse import Sources, get_step_index, normalize_keys, parse_step, validate_model
from tilewire.jobs.state import NameField, ResidentName
from tilewire.jobs.types import CacheUse
from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.program.ir import Step, StepOutput, prefix_errors
from tilewire_kernels.specs.fields import FrozenModel

_Names = BeforeValidator(lambda given: [name.strip() for name in given.split(",")] if isinstance(given, str) else given)


class PipelineRequest(FrozenModel):
    steps: list[dict[str, Any]] = Field(min_length=1)
    outputs: Annotated[list[ResidentName], _Names] | None = None
    """The response's tensors: `s` for a step's first output, or `s.lse`. The default is the last step's outputs."""


class ParsedPipeline(NamedTuple):
    steps: tuple[Step, ...]
    outputs: dict[str, StepOutput] | None
    uses: dict[int, CacheUse]


def parse_pipeline(fields: Mapping[str, Any], body: Sources) -> ParsedPipeline:
    request = validate_model(PipelineRequest, fields)
    steps: list[Step] = []
    step_indices: dict[str, int] = {}
    uses = {}
    for step_index, given in enumerate(map(normalize_keys, request.steps)):
        field_path = f"steps.{step_index}"
        name = validate_model(NameField, {"name": given["name"]}, field_path).name if "name" in given else None
        if name in step_indices:
            raise SpecError(
                f"{field_path}.name", f"got {name!r:.80}, as in step {step_indices[name]}; step names must be unique"
            )
        operation, arguments = _split_step(field_path, given)
        label = f"steps.{name or step_index!s:.80}.{operation}"
        with prefix_errors(label):
            step, use = parse_step(OPERATIONS[operation], arguments, body, step_indices, label)
        steps.append(step)
        if use:
            uses[step_index] = use
        if name:
            step_indices[name] = step_index
    outputs = None if request.outputs is None else {name: _parse_output(name, step_indices) for name in request.outputs}
    return ParsedPipeline(tuple(steps), outputs, uses)


def _split_step(field_path: str, given: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Return a step's operation, and its inputs and options."""
    keys = [key for key in given if key != "name"]
    if len(keys) != 1 or (operation := keys[0]) not in OPERATIONS:
        raise SpecError(field_path, f"got {keys!s:.80}; a step has a `name` and one of {', '.join(OPERATIONS)}")
    if not isinstance(arguments := given[operation], dict):
        raise SpecError(f"{field_path}.{operation}", f"got {arguments!r:.80}; give an object of inputs and options")
    return operation, normalize_keys(arguments)


def _parse_output(name: str, step_indices: Mapping[str, int]) -> StepOutput:
    step, _, output = name.rpartition(".")
    if name not in step_indices and step in step_indices:
        return StepOutput(step_indices[step], output)
    return StepOutput(get_step_index("outputs", name, step_indices))
