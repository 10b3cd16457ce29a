import uuid

import httpx
import pytest

import tilewire
from tests.service.harness import Service, make_fault_environment
from tests.service.state.support import QUOTA_BYTES


@pytest.fixture(scope="session", params=["cpu", pytest.param("auto", marks=pytest.mark.gpu, id="gpu")])
def stateful_service(request):
    """One service for each backend. Every test has a space of its own there, and leaves nothing behind."""
    flags = (
        "--device",
        request.param,
        "--http-workers",
        2,
        "--workers",
        1,
        "--max-resident-bytes",
        QUOTA_BYTES,
        "--max-json-bytes",
        1 << 20,
        "--use-graphs",
    )
    with Service(*flags, env=make_fault_environment()) as service:
        yield service


@pytest.fixture
def space():
    return uuid.uuid4().hex


@pytest.fixture
def client(stateful_service, space):
    with tilewire.Client(stateful_service.url, space=space, retries=0) as client:
        yield client
        for tensor in client.list_tensors()["tensors"]:
            client.delete_tensor(tensor["name"])
        for cache in client.list_caches()["caches"]:
            client.delete_cache(cache["name"])


@pytest.fixture
def http(stateful_service, space, client):
    """Plain HTTP, in the same space as `client`."""
    with httpx.Client(
        base_url=stateful_service.url, headers={"Tilewire-Space": space}, timeout=60, trust_env=False
    ) as http:
        yield http
