"""The intermediate representation: a program is a sequence of steps, with no shapes and no data."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol
from weakref import WeakValueDictionary

from tilewire_kernels.errors import SpecError
from tilewire_kernels.specs.layout import Shape
from tilewire_kernels.specs.operation import Options
from tilewire_kernels.specs.views import ViewStep


class ProgramInput(NamedTuple):
    """A tensor that each call supplies."""

    input_index: int


class TensorRef(NamedTuple):
    """A resident tensor."""

    name: str


class StepOutput(NamedTuple):
    """An output of an earlier step."""

    step_index: int
    output: str | None = None
    """None selects the step's first output."""


class TensorValue(Protocol):
    """A tensor passed by value. `build_program` replaces it with a `ProgramInput`."""

    @property
    def shape(self) -> Shape: ...


class Operand(NamedTuple):
    source: ProgramInput | TensorRef | StepOutput | TensorValue
    view: tuple[ViewStep, ...] = ()


@dataclass(frozen=True)
class Step:
    operation: str
    inputs: Mapping[str, Operand]
    options: Options
    store_as: Mapping[str | None, str] = field(default_factory=dict)
    """Maps an output to the name of a new resident tensor. The key None selects the only output, here and in `out`."""
    out: Mapping[str | None, Operand] = field(default_factory=dict)
    """Maps an output to the view of a resident tensor that it is written into."""
    ttl_s: float | None = None
    """The time to live of the tensors that the step stores and of the caches that it appends to."""
    layer: int | None = None
    """The layer of the KV cache that an attention step uses."""
    label: str = ""
    """The prefix of the step's field names in error messages. Empty outside a pipeline."""


@dataclass(frozen=True, eq=False)
class Program:
    """Instances come from `build_program`, which interns them, so they compare and hash by identity."""

    steps: tuple[Step, ...]
    outputs: Mapping[str, StepOutput] | None
    """The results by name. None selects the outputs of the last step that do not go to resident tensors."""

    @cached_property
    def resident_names(self) -> tuple[str, ...]:
        """The tensors that must be resident before the program runs."""
        required: dict[str, None] = {}
        stored: set[str] = set()
        for step in self.steps:
            sources = [source for source, _ in (*step.inputs.values(), *step.out.values())]
            required |= {ref.name: None for ref in sources if isinstance(ref, TensorRef) and ref.name not in stored}
            stored.update(step.store_as.values())
        return tuple(required)


_programs: WeakValueDictionary[Hashable, Program] = WeakValueDictionary()


def build_program(steps: Sequence[Step], outputs: Mapping[str, StepOutput] | None) -> tuple[Program, list[TensorValue]]:
    """Return the program and the values of its inputs. Steps that differ only in those values give the same object."""
    values: dict[int, tuple[ProgramInput, TensorValue]] = {}

    def replace_value(operand: Operand) -> Operand:
        source = operand.source
        if isinstance(source, ProgramInput | TensorRef | StepOutput):
            return operand
        return Operand(values.setdefault(id(source), (ProgramInput(len(values)), source))[0], operand.view)

    steps = [replace(step, inputs={name: replace_value(x) for name, x in step.inputs.items()}) for step in steps]
    key = tuple(_make_hashable(value) for step in steps for value in vars(step).values()), _make_hashable(outputs)
    return _programs.setdefault(key, Program(tuple(steps), outputs)), [value for _, value in values.values()]


def _make_hashable(value: object) -> object:
    return tuple(value.items()) if isinstance(value, Mapping) else value


@contextmanager
def prefix_errors(label: str) -> Iterator[None]:
    """Prefix the field of any `SpecError` with a step's `label`."""
    try:
        yield
    except SpecError as error:
        raise prefix_error(label, error) from None


def prefix_error(label: str, error: SpecError) -> SpecError:
    return SpecError(f"{label}.{error.field}", error.problem) if label else error
