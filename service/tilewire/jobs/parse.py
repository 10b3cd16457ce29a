"""Parses a request's inputs and options, from any body format, into a step."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from tilewire.jobs.state import ResidentName, TtlOptions
from tilewire.jobs.types import CacheUse, InlineTensor
from tilewire.wire.json_format import NON_FINITE, decode_tensor, merge_unique_pairs
from tilewire.wire.tensors import HostTensor
from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops.elementwise.operands import NumberOrTensor
from tilewire_kernels.program.ir import Operand, Step, StepOutput, TensorRef
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.fields import CoerceToList, FrozenModel, Integer
from tilewire_kernels.specs.operation import Operation
from tilewire_kernels.specs.views import ViewStep

Sources = Mapping[str, InlineTensor]
"""The tensors that `{"body": name}` can refer to."""
StepIndices = Mapping[str, int]
"""The indices of the steps that `{"step": name}` can refer to."""

_MAX_CACHES = 4096
_OneOrMore = BeforeValidator(lambda given: [given] if isinstance(given, str | dict) else given)


class ViewOptions(FrozenModel):
    view: Annotated[tuple[ViewStep, ...], _OneOrMore] = ()
    """Steps that select and arrange elements, applied in order."""


class ResidentTensor(ViewOptions):
    """A tensor that the service holds."""

    ref: ResidentName


class StepTensor(ViewOptions):
    """An output of an earlier step of the pipeline."""

    step: str
    output: str | None = None
    """The step's first output by default."""


class OutputOptions(TtlOptions):
    """Destinations for an operation's outputs other than the response."""

    store_as: ResidentName | dict[str, ResidentName] | None = None
    """Store the result as a resident tensor under this name. With several outputs, a map from output to name."""
    out: ResidentTensor | dict[str, ResidentTensor] | None = None
    """Write the result into this resident tensor, or a view of it. With several outputs, a map from output."""


class KVCacheOptions(FrozenModel):
    cache: Annotated[tuple[ResidentName, ...], _OneOrMore, Field(min_length=1, max_length=_MAX_CACHES)] | None = None
    """Append k and v, if given, to this cache, and attend to all of it. A list has one for each sequence."""
    position: Annotated[tuple[Annotated[Integer, Field(ge=0)], ...], CoerceToList] | None = None
    """How many of the cache's tokens to keep before appending: one number, or one for each cache."""


class LayerOption(FrozenModel):
    layer: Annotated[Integer, Field(ge=0)] | None = None
    """The layer of the cache to use. It is required if the cache has more than one."""


class _StoredName(FrozenModel):
    store_as: ResidentName


CACHE_FIELDS = tuple(KVCacheOptions.model_fields)


def validate_model[ModelT: BaseModel](model: type[ModelT], given: Any, field: str = "") -> ModelT:
    """Parse `given`, the value of `field`, or raise an error that names the invalid part."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        cause = SpecError.from_validation(error)
        first, problem = error.errors()[0], cause.problem
        if first["type"] == "extra_forbidden" and len(first["loc"]) == 1:
            problem = f"got a field that is not among {', '.join(model.model_fields)}"
        inner = f"{cause.field:.80}" if first["loc"] else ""
        raise SpecError(".".join(filter(None, [field, inner])) or cause.field, problem) from None


def normalize_name(name: str) -> str:
    """Return the canonical name of an input or option, in whatever case and with whatever separator it was typed."""
    return name.strip().lower().replace("-", "_")


def normalize_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
    return merge_unique_pairs([(normalize_name(name), value) for name, value in fields.items()])


def get_extra_fields(operation: Operation[Any]) -> tuple[type[FrozenModel], ...]:
    """Return the models of the fields that the service adds to the operation's own inputs and options."""
    return (OutputOptions, KVCacheOptions, LayerOption) if operation.name == "attention" else (OutputOptions,)


def parse_step(
    operation: Operation[Any],
    fields: Mapping[str, Any],
    body: Sources,
    step_indices: StepIndices | None = None,
    label: str = "",
) -> tuple[Step, CacheUse | None]:
    """Return the step, and its `cache` and `position`. A field may also be a tensor of the body itself."""
    numbers = {
        name: number
        for name, declared in operation.inputs.items()
        if isinstance(declared, NumberOrTensor) and (number := _find_number(fields.get(name))) is not None
    }
    inputs = {
        name: _parse_operand(
            name, fields[name], body, step_indices, DType.INT64 if declared.is_index else DType.FLOAT32
        )
        for name, declared in operation.inputs.items()
        if name in fields and name not in numbers
    }
    rest = {name: value for name, value in fields.items() if name not in inputs} | numbers
    _check_field_names(operation, rest)
    store_as, out = _split_by_output(rest.pop("store_as", None)), _split_by_output(rest.pop("out", None))
    ttl_s = validate_model(TtlOptions, {"ttl_s": rest.pop("ttl_s")}).ttl_s if "ttl_s" in rest else None
    layer = validate_model(LayerOption, {"layer": rest.pop("layer")}).layer if "layer" in rest else None
    cache_fields = {name: rest.pop(name) for name in CACHE_FIELDS if name in rest}
    step = Step(
        operation.name,
        inputs,
        operation.parse_options(rest),
        {output: validate_model(_StoredName, {"store_as": name}).store_as for output, name in store_as.items()},
        {output: _parse_target(output, given) for output, given in out.items()},
        ttl_s,
        layer,
        label,
    )
    cache_options = validate_model(KVCacheOptions, cache_fields)
    return step, check_cache_use(cache_options.cache, cache_options.position, step)


def check_cache_use(names: tuple[str, ...] | None, positions: tuple[int, ...] | None, step: Step) -> CacheUse | None:
    if names is None:
        if positions is not None:
            raise SpecError("position", "was given without `cache`; name the cache that it is a position in")
        return None
    if positions is not None and len(positions) != len(names):
        if len(positions) != 1:
            raise SpecError("position", f"got {len(positions)} for {len(names)} caches; give one, or one for each")
        positions *= len(names)
    if ("k" in step.inputs) != ("v" in step.inputs):
        raise SpecError("v" if "k" in step.inputs else "k", "is missing; give k and v to append, or neither to read")
    if "k" in step.inputs:
        if positions is None:
            raise SpecError("position", "is required to append: how many of the cache's tokens to keep, 0 at first")
        if len(set(names)) < len(names):
            raise SpecError("cache", "names a cache twice; each sequence appends to its own, so fork it first")
    return names, positions


def _check_field_names(operation: Operation[Any], options: Mapping[str, Any]) -> None:
    known = [name for model in (operation.options, *get_extra_fields(operation)) for name in model.model_fields]
    for name, value in options.items():
        if isinstance(value, InlineTensor):
            problem = f"has no such input; it takes {', '.join(operation.inputs)}"
        elif name not in known:
            problem = f"has no such option; it takes {', '.join([*operation.inputs, *known])}, and timeout_s"
        else:
            continue
        raise SpecError(f"{name:.80}", f"{operation.name} {problem}")


def _split_by_output(given: Any) -> dict[str | None, Any]:
    if isinstance(given, dict) and (named := normalize_keys(given)).keys().isdisjoint(ResidentTensor.model_fields):
        return dict(named.items())
    return {} if given is None else {None: given}


def _parse_target(output: str | None, given: Any) -> Operand:
    field = "out" if output is None else f"out.{output:.80}"
    given = {"ref": given} if isinstance(given, str) else given
    target = validate_model(ResidentTensor, normalize_keys(given) if isinstance(given, dict) else given, field)
    return Operand(TensorRef(target.ref), target.view)


def _find_number(given: Any) -> float | None:
    """Return the value of a number that has no dtype, given bare or as `{"data": number}`."""
    if isinstance(given, dict) and given.keys() == {"data"}:
        given = given["data"]
    if isinstance(given, str):
        return NON_FINITE.get(given.strip().lower())
    return given if isinstance(given, int | float) else None


def _parse_operand(field: str, given: Any, body: Sources, step_indices: StepIndices | None, default: DType) -> Operand:
    if isinstance(given, InlineTensor):
        return Operand(given)
    if isinstance(given, str) and given.strip().lower() not in NON_FINITE:
        alternatives = '{"ref": name} (in Python, Ref) for a resident one, or {"step": name} for a step\'s output'
        raise SpecError(field, f"got the text {given!r:.80}; give a tensor, {alternatives}")
    given = normalize_keys(given) if isinstance(given, dict) else {"data": given}
    if "ref" in given:
        resident = validate_model(ResidentTensor, given, field)
        return Operand(TensorRef(resident.ref), resident.view)
    if "step" in given:
        result = validate_model(StepTensor, given, field)
        if step_indices is None:
            raise SpecError(f"{field}.step", "was given outside a pipeline; post the steps to /v1/pipeline")
        return Operand(
            StepOutput(get_step_index(f"{field}.step", result.step, step_indices), result.output), result.view
        )
    rest = dict(given)
    view = validate_model(ViewOptions, {"view": rest.pop("view")}, field).view if "view" in rest else ()
    match rest:
        case {"body": str(name), **others} if not others:
            if name not in body:
                raise SpecError(f"{field}.body", f"got {name!r:.80}; the body's tensors are {list(body)!s:.200}")
            return Operand(body[name], view)
        case {"body": _}:
            raise SpecError(field, f"got {rest!r:.80}; `body` is a name, and stands alone or with `view`")
    tensor = decode_tensor(field, rest, default)
    if field == "mask" and rest.get("dtype") is None and tensor.dtype.is_float and _is_zeros_and_ones(tensor):
        raise SpecError(field, "got only 0 and 1; write true (attend) and false, or give a float dtype to add them")
    return Operand(tensor, view)


def _is_zeros_and_ones(tensor: HostTensor) -> bool:
    """Most libraries read such a mask as boolean. Added to the scores, it would hide nothing."""
    values = tensor.numpy()
    return bool(values.any() and (values == (values != 0)).all())


def get_step_index(field: str, name: str, step_indices: StepIndices) -> int:
    if name not in step_indices:
        raise SpecError(field, f"got {name!r:.80}; the steps before this are {list(step_indices)!s:.200}")
    return step_indices[name]
