"""Several operations that run in one request."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewire.client.operands import Step
from tilewire.client.operations import Operations


class SerializedPipeline(NamedTuple):
    """A pipeline's steps as JSON. It is reused between calls, since serializing takes longer than sending."""

    step_count: int
    steps_json: str
    tensors: Sequence[tuple[str, Any, object]]
    writes: bool
    position: Any


class Pipeline(Operations[Step]):
    """Each method adds a step, and returns a handle that later steps take as an input. `Client.pipeline` runs them.

    A pipeline can run many times, and its input tensors are read each time.
    """

    def __init__(self) -> None:
        self.steps: list[tuple[str, str, dict[str, Any]]] = []  # (name, operation, fields)
        self.serialized: SerializedPipeline | None = None

    def _apply_operation(self, operation: str, fields: dict[str, Any]) -> Step:
        name = f"{operation}{len(self.steps)}"
        self.steps.append((name, operation, fields))
        return Step(self, name)
