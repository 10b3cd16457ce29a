"""The OpenAPI schema of the routes that parse their own bodies, generated from the models that validate them."""

from collections.abc import Collection, Mapping
from typing import Any

from pydantic import BaseModel, Field, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import models_json_schema

from tilewire.api.body_formats import TimeoutOptions
from tilewire.errors import ServiceError
from tilewire.jobs.parse import KVCacheOptions, ResidentTensor, StepTensor, ViewOptions, get_extra_fields
from tilewire.jobs.pipeline import PipelineRequest
from tilewire.jobs.state import ResidentName
from tilewire.pool.routing import DEFAULT_SPACE
from tilewire.wire import json_format, safetensors_format
from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.fields import FrozenModel
from tilewire_kernels.specs.operation import Operation

_REFERENCE = "#/components/schemas/{model}"
_BINARY = {"schema": {"type": "string", "format": "binary"}}
_referenced_models: dict[type[BaseModel], None] = {}

SPACE_HEADER = {
    "name": "Tilewire-Space",
    "in": "header",
    "description": "The namespace of resident state.",
    "schema": {"type": "string", "default": DEFAULT_SPACE},
}
IDEMPOTENCY_HEADER = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "A write that is sent again with the same key is applied only once.",
    "schema": {"type": "string", "minLength": 1, "maxLength": 255},
}


class InlineTensor(ViewOptions, json_format.JsonTensor):
    """A tensor whose data is in the JSON."""


class BodyTensor(ViewOptions):
    """A tensor of the safetensors file whose metadata holds this request."""

    body: str


TensorInput = InlineTensor | ResidentTensor | BodyTensor | list[Any]


class OutputTensor(FrozenModel):
    dtype: DType
    shape: list[int]
    data: list[float | bool | str]
    """Flat and row-major. Values that are not finite are "NaN", "Infinity" and "-Infinity"."""


class TensorInfo(FrozenModel):
    name: str
    dtype: DType
    shape: list[int]
    bytes: int
    ttl_s: float | None
    """Seconds until it expires, if it does."""


class Outputs(FrozenModel):
    outputs: dict[str, OutputTensor]
    stored: list[TensorInfo] | None = None
    """The tensors that `store_as` stored."""


class Error(FrozenModel):
    error: str
    """The field, the value received, and what would work."""
    code: str


ERRORS: dict[int | str, dict[str, Any]] = {
    error.status: {"model": Error, "description": error.__doc__} for error in ServiceError.__subclasses__()
}


def get_schema_definitions() -> dict[str, Any]:
    _, schema = models_json_schema([(model, "validation") for model in _referenced_models], ref_template=_REFERENCE)
    return schema["$defs"]  # type: ignore[no-any-return]


def describe_json_content(*models: type[BaseModel]) -> dict[str, Any]:
    """Return the `content` of a body that is one of these models as JSON, and add them to the definitions."""
    _referenced_models.update(dict.fromkeys(models))
    schemas = [{"$ref": _REFERENCE.format(model=model.__name__)} for model in models]
    return {json_format.MEDIA_TYPE: {"schema": {"anyOf": schemas} if len(schemas) > 1 else schemas[0]}}


def describe_json_or_safetensors(*models: type[BaseModel]) -> dict[str, Any]:
    return describe_json_content(*models) | {safetensors_format.MEDIA_TYPE: _BINARY}


def describe_route(
    name: str,
    description: str,
    tag: str,
    query: Mapping[str, FieldInfo],
    response_content: dict[str, Any],
    body: dict[str, Any] | None,
) -> dict[str, Any]:
    """Return the `add_endpoint` arguments of a route that parses its own request."""
    parameters = [
        {"name": option, "in": "query", "description": field.description, "schema": {"type": "string"}}
        for option, field in query.items()
    ]
    return {
        "name": name,
        "operation_id": name,
        "description": description,
        "tags": [tag],
        "responses": {200: {"description": "Success.", "content": response_content}, **ERRORS},
        "parameters": [*parameters, SPACE_HEADER, IDEMPOTENCY_HEADER],
        "body": body,
    }


def describe_operation(operation: Operation[Any]) -> dict[str, Any]:
    model = _create_arguments_model(operation, "Request", TensorInput, TimeoutOptions)
    return _describe_compute_route(operation.name, operation.summary, model, operation.inputs)


def describe_pipeline() -> dict[str, Any]:
    operations: dict[str, Any] = {
        # Under an alias, since a model has a method called `copy`.
        f"{name}_": (_create_arguments_model(operation, "Step", TensorInput | StepTensor), Field(None, alias=name))
        for name, operation in OPERATIONS.items()
    }
    step: Any = create_model(
        "PipelineStep",
        __base__=FrozenModel,
        __doc__="Exactly one operation, with its inputs and options.",
        name=(ResidentName | None, Field(None, description="The name that later steps and `outputs` use.")),
        **operations,
    )
    model = create_model(
        "PipelineRequest",
        __base__=(PipelineRequest, KVCacheOptions, TimeoutOptions),
        steps=(list[step], Field(min_length=1)),
    )
    summary = "Run several operations in one round trip. All are validated first, and intermediates stay on the device."
    return _describe_compute_route("pipeline", summary, model, ["steps"])


def _describe_compute_route(
    name: str, summary: str, model: type[BaseModel], body_fields: Collection[str]
) -> dict[str, Any]:
    query = {option: field for option, field in model.model_fields.items() if option not in body_fields}
    return describe_route(
        name, summary, "operations", query, describe_json_or_safetensors(Outputs), describe_json_or_safetensors(model)
    )


def _create_arguments_model(
    operation: Operation[Any], suffix: str, tensor: Any, *bases: type[BaseModel]
) -> type[BaseModel]:
    takes_cache = KVCacheOptions in get_extra_fields(operation)  # With a cache, k and v are optional.
    inputs: dict[str, Any] = {
        name: (
            tensor | float | bool if name in operation.options.model_fields else tensor,
            Field(... if required and not (takes_cache and name in "kv") else None, description=description),
        )
        for name, (description, required, _) in operation.inputs.items()
    }
    bases = (operation.options, *get_extra_fields(operation), *bases)
    return create_model(f"{operation.name.title()}{suffix}", __base__=bases, **inputs)
