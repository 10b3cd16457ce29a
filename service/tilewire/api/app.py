"""The FastAPI app: every route, and the OpenAPI schema."""

from functools import partial
from typing import Any, NoReturn

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.routing import Match

from tilewire.api.body_formats import get_head_length
from tilewire.api.dashboard import add_dashboard
from tilewire.api.dispatcher import JobDispatcher
from tilewire.api.endpoint import Endpoint
from tilewire.api.parse_operation import parse_operation_request, parse_pipeline_request
from tilewire.api.router import add_endpoint
from tilewire.api.schemas import ERRORS, describe_operation, describe_pipeline, get_schema_definitions
from tilewire.api.state import add_state_routes
from tilewire.errors import NotFound, WrongMethod
from tilewire.pool.pool import WorkerConnection
from tilewire.v2.routes import add_inference_routes
from tilewire.version import VERSION
from tilewire.wire.connection import MAX_HEAD_BYTES
from tilewire.wire.json_format import MAX_FIELDS, MAX_NESTING
from tilewire_kernels.ops import OPERATIONS
from tilewire_kernels.specs.layout import MAX_RANK

_FIXED_LIMITS = {
    "max_rank": MAX_RANK,
    "max_json_nesting": MAX_NESTING,
    "max_json_fields": MAX_FIELDS,
    "max_header_bytes": MAX_HEAD_BYTES,
}


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        schema = super().openapi()
        components = schema["components"]
        components["schemas"] = get_schema_definitions() | components["schemas"]
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"key": []}, {}]
        return schema


def create_app(dispatcher: JobDispatcher) -> FastAPI:
    app = _App(
        title="Tilewire",
        summary="Fused attention, reduction and copy kernels on tensors sent over HTTP.",
        version=VERSION,
        redoc_url=None,
        # By default, FastAPI exports telemetry to any collector that an OTEL_* variable names.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers={NotFound.status: _raise_not_found, WrongMethod.status: _raise_wrong_method},
    )
    for name, operation in OPERATIONS.items():
        endpoint = Endpoint(name, partial(parse_operation_request, name), get_head_length)
        add_endpoint(app.router, "POST", f"/v1/{name}", endpoint, **describe_operation(operation))
    endpoint = Endpoint("pipeline", parse_pipeline_request, get_head_length)
    add_endpoint(app.router, "POST", "/v1/pipeline", endpoint, **describe_pipeline())
    add_state_routes(app.router)
    add_inference_routes(app.router, dispatcher)
    _add_status_routes(app.router, dispatcher)
    add_dashboard(app.router, dispatcher.registry)
    app.add_route("/", lambda request: RedirectResponse("docs"), include_in_schema=False)
    return app


def _add_status_routes(router: APIRouter, dispatcher: JobDispatcher) -> None:
    """The health, info and metrics routes. None of them waits for a worker or counts against the queue."""
    pool = dispatcher.pool

    @router.get("/healthz", tags=["status"], name="health")
    async def check_health() -> dict[str, str]:
        """Returns 200 while this process serves HTTP, regardless of the state of the workers."""
        return {"status": "alive"}

    @router.get("/readyz", tags=["status"], name="readiness", responses={503: ERRORS[503]})
    async def check_readiness() -> dict[str, str]:
        """Returns 200 while every worker is ready."""
        pool.check_ready()
        return {"status": "ready"}

    @router.get("/v1/info", tags=["status"], name="info", responses={401: ERRORS[401]})
    async def get_info() -> dict[str, Any]:
        """The version, the limits, and the workers."""
        return {
            "version": VERSION,
            "operations": list(OPERATIONS),
            "limits": pool.limits.model_dump() | _FIXED_LIMITS,
            "http_workers": dispatcher.settings.http_workers,
            "workers": [_describe_worker(connection) for _, connection in sorted(pool.connections.items())],
        }

    @router.get("/metrics", tags=["status"], name="metrics", response_class=Response)
    async def get_metrics() -> Response:
        """Totals over all the service's processes, in Prometheus's text format."""
        return Response(generate_latest(dispatcher.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _describe_worker(connection: WorkerConnection) -> dict[str, Any]:
    worker = connection.worker
    description = {"pid": worker.pid, "device": worker.device, "backend": worker.backend, "state": connection.state}
    return description | {"restarts": connection.restarts, "queued": connection.queue_depth} | worker.details


async def _raise_not_found(request: Request, error: Exception) -> NoReturn:
    path, operations = request.scope["path"], ", ".join(f"/v1/{name}" for name in OPERATIONS)
    raise NotFound(f"there is no route {path!r:.80}; the operations are {operations}, and /docs lists every route")


async def _raise_wrong_method(request: Request, error: Exception) -> NoReturn:
    # Starlette's own error lists the methods of only the first route with this path.
    routes = [route for route in request.app.routes if route.matches(request.scope)[0] == Match.PARTIAL]
    methods = ", ".join(sorted({method for route in routes for method in route.methods}))
    message = f"{request.scope['path']!r:.80} takes {methods}, not {request.method}"
    raise WrongMethod(message).with_header("allow", methods)
