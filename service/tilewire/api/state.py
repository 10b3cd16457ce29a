"""The routes for resident tensors and KV caches, and their part of the OpenAPI schema."""

from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import APIRouter

from tilewire.api import parse_state
from tilewire.api.body_formats import TimeoutOptions, get_head_length
from tilewire.api.endpoint import Endpoint, ParsedRequest, Request
from tilewire.api.router import add_endpoint
from tilewire.api.schemas import (
    OutputTensor,
    TensorInfo,
    describe_json_content,
    describe_json_or_safetensors,
    describe_route,
)
from tilewire.jobs.state import DeleteResource, DescribeCache, ForkSource, ListNames, NewCache
from tilewire.wire.json_format import JsonTensor
from tilewire_kernels.specs.dtypes import DType
from tilewire_kernels.specs.fields import FrozenModel


class CacheInfo(FrozenModel):
    """`length` is in tokens. `bytes` includes pages shared with forks. `ttl_s` is the time left until it expires."""

    name: str
    length: int
    bytes: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    layers: int = 1
    dtype: DType
    k_scale: float | None = None
    v_scale: float | None = None
    ttl_s: float | None


class TensorList(FrozenModel):
    tensors: list[TensorInfo]


class CacheList(FrozenModel):
    caches: list[CacheInfo]


class Deleted(FrozenModel):
    deleted: str


def add_state_routes(router: APIRouter) -> None:
    def add_route(
        route: str,
        parse: Callable[[Request], ParsedRequest],
        name: str,
        description: str,
        response_content: dict[str, Any],
        request_content: dict[str, Any] | None = None,
    ) -> None:
        method, path = route.split()
        tag, options = path.split("/")[2], parse_state.StoreOptions if request_content else TimeoutOptions
        schema = describe_route(name, description, tag, options.model_fields, response_content, request_content)
        add_endpoint(router, method, path, Endpoint(tag, parse, get_head_length), **schema)

    add_route(
        "PUT /v1/tensors/{name:path}",
        parse_state.parse_put_tensor,
        "put_tensor",
        "Store a tensor on the device, replacing any of that name. A shape without data gives zeros.",
        describe_json_content(TensorInfo),
        describe_json_or_safetensors(JsonTensor, parse_state.ZeroTensor),
    )
    add_route(
        "GET /v1/tensors/{name:path}",
        parse_state.parse_get_tensor,
        "get_tensor",
        "Read a tensor: as JSON, or with an Accept header as a safetensors file that holds it under its name.",
        describe_json_or_safetensors(OutputTensor),
    )
    add_route(
        "PUT /v1/caches/{name:path}",
        parse_state.parse_put_cache,
        "put_cache",
        "Create one sequence's paged KV cache, empty or as a fork of another, replacing any of that name.",
        describe_json_content(CacheInfo),
        describe_json_content(NewCache, ForkSource),
    )
    add_route(
        "GET /v1/caches/{name:path}",
        partial(parse_state.parse_bodyless_request, DescribeCache),
        "get_cache",
        "Describe a cache.",
        describe_json_content(CacheInfo),
    )
    for kind, list_model in (("tensor", TensorList), ("cache", CacheList)):
        add_route(
            f"DELETE /v1/{kind}s/{{name:path}}",
            partial(parse_state.parse_bodyless_request, partial(DeleteResource, kind)),  # type: ignore[arg-type]
            f"delete_{kind}",
            f"Free a {kind}.",
            describe_json_content(Deleted),
        )
        add_route(
            f"GET /v1/{kind}s",
            partial(parse_state.parse_bodyless_request, partial(ListNames, kind)),  # type: ignore[arg-type]
            f"list_{kind}s",
            f"List the {kind}s of the space.",
            describe_json_content(list_model),
        )
