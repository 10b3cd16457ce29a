"""Routing. The FastAPI app's route list is the only route table."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any
from urllib.parse import unquote_to_bytes

from fastapi import APIRouter
from fastapi.routing import APIRoute

from tilewire.api.endpoint import Endpoint

_MAX_CACHED_PATH_BYTES = 1 << 10

RouteMatch = tuple[str, Endpoint | None, tuple[str, ...]]
"""(decoded path, endpoint, path parameters). Without an endpoint, FastAPI handles the request."""


class _EndpointRoute(APIRoute):
    """A route that FastAPI describes in the OpenAPI schema but never calls, since ASGI would copy the tensors."""

    job_endpoint: Endpoint


def add_endpoint(
    router: APIRouter,
    method: str,
    path: str,
    endpoint: Endpoint,
    parameters: Sequence[object] = (),
    body: object = None,
    **route_options: Any,
) -> None:
    """For OpenAPI, `parameters` describes the query and headers, and `body` the content of the request.

    `route_options` are the arguments of FastAPI's `APIRoute` that describe the rest of the route.
    """
    path_parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)", path)
    ]
    extra = {"parameters": [*path_parameters, *parameters]} | (
        {"requestBody": {"required": True, "content": body}} if body else {}
    )
    route = _EndpointRoute(path, lambda: None, methods=[method], openapi_extra=extra, **route_options)
    route.job_endpoint = endpoint
    router.routes.append(route)


class Router:
    def __init__(self, routes: Sequence[object]) -> None:
        self._routes = [route for route in routes if isinstance(route, _EndpointRoute)]
        self._match_cached = lru_cache(1024)(self._match_uncached)

    def match_route(self, method: bytes, path: bytes) -> RouteMatch:
        return (self._match_cached if len(path) <= _MAX_CACHED_PATH_BYTES else self._match_uncached)(method, path)

    def _match_uncached(self, method: bytes, raw_path: bytes) -> RouteMatch:
        """A route without parameters matches in any letter case, and with extra slashes at either end."""
        path = unquote_to_bytes(raw_path).decode(errors="replace")
        normalized_path, route_method = f"/{path.strip('/').lower()}", "GET" if method == b"HEAD" else method.decode()
        routes = [route for route in self._routes if route_method in (route.methods or ())]
        for route in routes:
            if route.path == normalized_path and not route.param_convertors:
                return route.path, route.job_endpoint, ()
        for route in routes:
            if match := route.path_regex.match(path):
                return path, route.job_endpoint, match.groups()
        return path, None, ()
