"""The routes under /v2."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Response

from tilewire.api.body_formats import encode_bare_json
from tilewire.api.dispatcher import JobDispatcher
from tilewire.api.endpoint import Endpoint, ParsedRequest, Request
from tilewire.api.parse_state import parse_names
from tilewire.api.router import add_endpoint
from tilewire.api.schemas import ERRORS, IDEMPOTENCY_HEADER, SPACE_HEADER, describe_json_content
from tilewire.jobs.parse import validate_model
from tilewire.jobs.regions import DescribeRegions, RegisterRegion, UnregisterRegion
from tilewire.jobs.types import Job
from tilewire.v2 import models
from tilewire.v2.encode import MODEL_VERSION, mask_request_id
from tilewire.v2.parse_request import LENGTH_HEADER, get_head_length, get_tensor_start, parse_inference_request
from tilewire.v2.schemas import InferenceRequest, Registration
from tilewire.version import VERSION
from tilewire.wire import json_format
from tilewire_kernels.ops import OPERATIONS

_TAGS: list[Any] = ["inference protocol"]
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "parameters", "statistics"]
_LENGTH_HEADER = {
    "name": LENGTH_HEADER,
    "in": "header",
    "description": "The size of the JSON, if binary tensors follow it.",
    "schema": {"type": "integer"},
}


def add_inference_routes(router: APIRouter, dispatcher: JobDispatcher) -> None:
    _add_infer_routes(router)
    _add_server_routes(router, dispatcher)
    _add_model_routes(router, dispatcher)
    _add_shared_memory_routes(router)


def _add_infer_routes(router: APIRouter) -> None:
    for name, operation in OPERATIONS.items():
        parse = partial(parse_inference_request, name)
        endpoint = Endpoint(name, parse, get_head_length, get_tensor_start, mask_request_id)
        add_endpoint(
            router,
            "POST",
            f"/v2/models/{name}/infer",
            endpoint,
            name=f"infer {name}",
            description=operation.summary,
            tags=_TAGS,
            responses=ERRORS,
            parameters=[_LENGTH_HEADER, SPACE_HEADER, IDEMPOTENCY_HEADER],
            body=describe_json_content(InferenceRequest),
        )
        versioned_path = f"/v2/models/{name}/versions/{MODEL_VERSION}/infer"
        add_endpoint(router, "POST", versioned_path, endpoint, include_in_schema=False)
    # Reached only with an unknown model or version, for which `find_model` raises.
    for path in "/v2/models/{model}/infer", "/v2/models/{model}/versions/{version}/infer":
        router.add_api_route(path, models.find_model, methods=["POST"], response_model=None, include_in_schema=False)


def _add_server_routes(router: APIRouter, dispatcher: JobDispatcher) -> None:
    @router.get("/v2", tags=_TAGS, name="server_metadata")
    async def get_server_metadata() -> dict[str, Any]:
        optional = ["system_shared_memory"] if dispatcher.settings.allow_shared_memory else []
        return {"name": models.PLATFORM, "version": VERSION, "extensions": _EXTENSIONS + optional}

    @router.get("/v2/health/live", tags=_TAGS, name="server_live")
    async def check_server_live() -> dict[str, bool]:
        return {"live": True}

    @router.get("/v2/health/ready", tags=_TAGS, name="server_ready", responses={503: ERRORS[503]})
    async def check_server_ready() -> dict[str, bool]:
        dispatcher.pool.check_ready()
        return {"live": True, "ready": True}

    @router.get("/v2/models", tags=_TAGS, name="model_names")
    async def list_models() -> dict[str, list[str]]:
        return {"models": list(OPERATIONS)}

    @router.post("/v2/repository/index", tags=_TAGS, name="model_index")
    async def get_model_index() -> list[dict[str, str]]:
        state = "READY" if dispatcher.pool.is_ready else "UNAVAILABLE"
        return [{"name": name, "version": MODEL_VERSION, "state": state} for name in OPERATIONS]

    @router.get("/v2/models/stats", tags=_TAGS, name="all_statistics")
    async def get_all_statistics() -> dict[str, Any]:
        return models.collect_statistics(dispatcher.registry, OPERATIONS)


def _add_model_routes(router: APIRouter, dispatcher: JobDispatcher) -> None:
    async def get_model_statistics(operation: models.Model) -> dict[str, Any]:
        return models.collect_statistics(dispatcher.registry, [operation.name])

    async def get_model_ready(operation: models.Model) -> dict[str, Any]:
        dispatcher.pool.check_ready()
        return {"name": operation.name, "ready": True}

    for suffix, handler in [
        ("", models.get_model_metadata),
        ("/config", models.get_model_config),
        ("/stats", get_model_statistics),
        ("/ready", get_model_ready),
    ]:
        name = handler.__name__.removeprefix("get_")
        router.add_api_route(
            "/v2/models/{model}" + suffix, handler, name=name, tags=_TAGS, responses={404: ERRORS[404]}
        )
        router.add_api_route("/v2/models/{model}/versions/{version}" + suffix, handler, include_in_schema=False)


def _add_shared_memory_routes(router: APIRouter) -> None:
    """The regions of system shared memory are held by the worker of the request's space."""
    unregister, describe = partial(_parse_region_name, UnregisterRegion), partial(_parse_region_name, DescribeRegions)
    routes: list[tuple[str, str, str, Callable[[Request], ParsedRequest], object]] = [
        (
            "register_region",
            "POST",
            "region/{name:path}/register",
            _parse_registration,
            describe_json_content(Registration),
        ),
        ("unregister_region", "POST", "region/{name:path}/unregister", unregister, None),
        ("unregister_all_regions", "POST", "unregister", unregister, None),
        ("describe_region", "GET", "region/{name:path}/status", describe, None),
        ("describe_all_regions", "GET", "status", describe, None),
    ]
    for name, method, path, parse, body in routes:
        full_path, endpoint = f"/v2/systemsharedmemory/{path}", Endpoint("other", parse, get_head_length)
        add_endpoint(router, method, full_path, endpoint, [SPACE_HEADER], body, name=name, tags=_TAGS, responses=ERRORS)
    # There are never any CUDA regions, but perf_analyzer and NVIDIA's examples unregister both kinds together.
    router.add_route("/v2/cudasharedmemory/unregister", lambda request: Response(), ["POST"], include_in_schema=False)


def _parse_registration(request: Request) -> ParsedRequest:
    fields = validate_model(Registration, json_format.loads_object(request.head))
    job = RegisterRegion(parse_names(request)[0], fields.key, fields.offset, fields.byte_size)
    return ParsedRequest(job, encode_bare_json)


def _parse_region_name(create_job: Callable[[str | None], Job], request: Request) -> ParsedRequest:
    return ParsedRequest(create_job(next(iter(request.path_parameters), None)), encode_bare_json)
