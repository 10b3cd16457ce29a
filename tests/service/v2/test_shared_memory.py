"""System shared memory, on the CPU and, where there is one, on a GPU."""

import os
import secrets
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.service.harness import Service, wait_until
from tests.service.v2.conftest import KEY, OTHER_KEY
from tests.service.v2.inference import (
    create_shared_object,
    describe_input,
    describe_json_input,
    describe_region_slice,
    parse_outputs,
)

SIZE = 40 << 20
X = np.arange(1024 * 512, dtype=np.float32).reshape(1024, 512)


class RegionClient:
    """A client with its own space and one shared memory object."""

    def __init__(self, service, key, memory, api_key=KEY, space=None):
        self.service, self.key, self.memory = service, key, memory
        self.space = space or secrets.token_hex(8)
        self.headers = {"Authorization": f"Bearer {api_key}", "Tilewire-Space": self.space}

    def post_message(self, path, message=None):
        return self.service.http.post(f"/v2/{path}", json=message, headers=self.headers)

    def register_region(self, name="r", **changes):
        return self.post_message(
            f"systemsharedmemory/region/{name}/register", {"key": self.key, "byte_size": SIZE} | changes
        )

    def unregister_region(self, name=None):
        return self.post_message(
            f"systemsharedmemory/region/{name}/unregister" if name else "systemsharedmemory/unregister"
        )

    def list_regions(self):
        return self.service.http.get("/v2/systemsharedmemory/status", headers=self.headers).json()

    def run_inference(self, model, x, output_parameters, **parameters):
        requested_outputs = [
            {"name": name, "parameters": parameters_of_output}
            for name, parameters_of_output in output_parameters.items()
        ]
        return self.post_message(
            f"models/{model}/infer", {"inputs": [x], "outputs": requested_outputs, "parameters": parameters}
        )

    def write_array(self, offset, array):
        self.memory[offset : offset + array.nbytes] = array.ravel().view(np.uint8)

    def contains_array(self, offset, array):
        return self.memory[offset : offset + array.nbytes].tobytes() == array.tobytes()


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def region_service(request):
    if request.param == "cpu":
        yield request.getfixturevalue("shared_memory_service")
    else:
        with Service(
            "--device", "auto", "--allow-shared-memory", "--api-key", f"{KEY},{OTHER_KEY}", key=KEY
        ) as running:
            yield running


@pytest.fixture
def client(region_service):
    with create_shared_object(SIZE) as (key, memory):
        region_client = RegionClient(region_service, key, memory)
        yield region_client
        region_client.unregister_region()


def is_error(response, status, message):
    return response.status_code == status and message in response.json()["error"]


@pytest.mark.parametrize(
    ("source", "destination"),
    [(0, X.nbytes), (3, (32 << 20) - 1001), (0, 0), (4096, 0)],
    ids=["apart", "misaligned", "in place", "overlapping"],
)
def test_a_transpose_through_two_regions_of_one_object(client, source, destination):
    assert client.register_region("whole").status_code == 200
    assert client.register_region("part", offset=source, byte_size=X.nbytes).status_code == 200
    client.write_array(source, X)
    following_bytes = client.memory[destination + X.nbytes :][:64].copy()
    x, parameters_of_output = (
        describe_input("x", X, **describe_region_slice("part", X.nbytes)),
        describe_region_slice("whole", X.nbytes + 64, destination),
    )
    (output,) = client.run_inference("copy", x, {"out": parameters_of_output}, permute="1,0").json()["outputs"]
    assert output == {"name": "out", "datatype": "FP32", "shape": list(X.T.shape)}
    assert client.contains_array(destination, X.T)
    assert client.contains_array(destination + X.nbytes, following_bytes)


def test_each_tensor_can_use_a_different_transport(client):
    client.register_region()
    output_parameters = {"max": describe_region_slice("r", 8), "min": {"binary_data": True}, "sum": {}}
    actual = parse_outputs(
        client.run_inference("reduce", describe_json_input("x", X[:2, :3]), output_parameters, op="max,min,sum", dims=1)
    )
    assert {name: array.tolist() for name, array in actual.items()} == {"min": [0, 512], "sum": [3, 1539]}
    assert client.contains_array(0, X[:2, 2])
    assert (
        parse_outputs(
            client.run_inference("reduce", describe_input("x", X[:2, 2], **describe_region_slice("r", 8)), {})
        )["out"]
        == 516
    )


def test_a_rejected_request_writes_nothing(client):
    client.register_region(byte_size=64)
    x = describe_json_input("x", X[1, :4])
    for output_parameters, status, message in [
        (
            {"max": describe_region_slice("r", 4), "min": describe_region_slice("r", 3, 8)},
            422,
            "min.shared_memory_byte_size: got 3; float32 of shape []",
        ),
        (
            {"max": describe_region_slice("r", 4), "min": describe_region_slice("r", 4, 61)},
            422,
            "got 4 bytes from offset 61, but region 'r' has 64",
        ),
        ({"max": describe_region_slice("r", 4), "min": describe_region_slice("r", 4, 2)}, 422, "max and min overlap"),
        (
            {"max": describe_region_slice("r", 4), "min": describe_region_slice("other", 4)},
            404,
            "there is no region 'other'",
        ),
    ]:
        assert is_error(client.run_inference("reduce", x, output_parameters, op="max,min"), status, message)
    assert not client.memory[:128].any()
    assert is_error(
        client.run_inference("copy", describe_input("x", X, **describe_region_slice("r", X.nbytes)), {}),
        422,
        "region 'r' has 64",
    )
    assert is_error(
        client.run_inference("copy", describe_input("x", X, **describe_region_slice("r", 8)), {}),
        422,
        f"takes {X.nbytes}",
    )


def test_registration(client, tmp_path):
    assert client.register_region("a/b", offset=8, byte_size=16).status_code == 200
    assert client.list_regions() == [{"name": "a/b", "key": client.key, "offset": 8, "byte_size": 16}]
    assert is_error(client.register_region("a/b"), 409, "already registered")
    assert is_error(client.register_region(offset=1), 422, f"has {SIZE} bytes")
    assert is_error(client.register_region(byte_size=0), 422, "byte_size")
    assert is_error(client.register_region(key=f"{client.key}-missing"), 404, "create it first")
    private, link = tmp_path / "private", Path(f"/dev/shm{client.key}-link")
    private.write_bytes(b"text")
    assert is_error(client.register_region(key=f"/../..{private}", byte_size=4), 422, "not a path")
    link.symlink_to(private)
    try:
        assert is_error(client.register_region(key=link.name, byte_size=4), 422, "cannot map")
    finally:
        link.unlink()
    assert client.unregister_region("a/b").status_code == client.unregister_region("a/b").status_code == 200
    assert client.list_regions() == []


def test_each_key_has_its_own_regions(client):
    client.register_region()
    x = describe_input("x", X[0], **describe_region_slice("r", X[0].nbytes))
    for space in client.space, *"abcd":  # Some of these are on the other worker.
        other = RegionClient(client.service, client.key, None, OTHER_KEY, space)
        assert other.list_regions() == []
        assert is_error(other.run_inference("copy", x, {}), 404, "there is no region")
        assert is_error(other.register_region(), 403, "another API key")
        other.unregister_region()
    assert client.run_inference("copy", x, {}).status_code == 200
    client.unregister_region()
    assert other.register_region().status_code == 200
    other.unregister_region()


def test_a_region_in_use_stays_mapped_after_it_is_unregistered(client):
    side = 1024
    a = np.random.default_rng(0).integers(0, 4, (side, side)).astype(np.float32)
    client.write_array(0, a)
    client.register_region()
    inputs = [describe_input(name, a, **describe_region_slice("r", a.nbytes)) for name in "ab"]
    with ThreadPoolExecutor(4) as threads:
        output_parameters = [
            [{"name": "out", "parameters": describe_region_slice("r", a.nbytes, n * a.nbytes)}] for n in range(1, 9)
        ]
        futures = [
            threads.submit(client.post_message, "models/matmul/infer", {"inputs": inputs, "outputs": p})
            for p in output_parameters
        ]
        assert futures[0].result().status_code == 200
        assert client.unregister_region("r").status_code == 200
    product = (a.astype(np.float64) @ a).astype(np.float32)
    for index, response in enumerate((future.result() for future in futures), 1):
        assert response.status_code in (200, 404)
        assert client.contains_array(index * a.nbytes, product if response.status_code == 200 else np.zeros_like(a))
    for worker in client.service.list_workers():
        assert client.key not in Path(f"/proc/{worker['pid']}/maps").read_text()


def test_the_same_request_follows_a_region_that_was_registered_again(shared_memory_service):
    region, x = "/v2/systemsharedmemory/region/anew", np.zeros(4, np.uint8)
    message = {"inputs": [describe_input("x", x, **describe_region_slice("anew", 4))]}
    for value in (1, 2):
        with create_shared_object(4) as (key, memory):
            memory[:] = value
            shared_memory_service.http.post(f"{region}/register", json={"key": key, "byte_size": 4}).raise_for_status()
            assert (
                parse_outputs(shared_memory_service.http.post("/v2/models/copy/infer", json=message))["out"].tolist()
                == [value] * 4
            )
            shared_memory_service.http.post(f"{region}/unregister").raise_for_status()
    assert shared_memory_service.http.post("/v2/models/copy/infer", json=message).status_code == 404


def test_an_object_that_shrank_is_rejected(client):
    client.register_region()
    os.truncate(f"/dev/shm{client.key}", 0)
    assert is_error(
        client.run_inference("reduce", describe_input("x", X, **describe_region_slice("r", X.nbytes)), {}),
        409,
        "has shrunk",
    )


def test_regions_are_limited_and_are_lost_with_their_worker(start_service):
    service = start_service("--allow-shared-memory", "--max-regions", 1)
    with create_shared_object(SIZE) as (key, memory):
        client = RegionClient(service, key, memory)
        client.register_region()
        assert is_error(client.register_region("second"), 507, "--max-regions")
        os.kill(service.list_workers()[0]["pid"], signal.SIGKILL)
        wait_until(lambda: service.list_workers()[0]["restarts"] and service.is_ready())
        x = describe_input("x", X, **describe_region_slice("r", X.nbytes))
        assert is_error(client.run_inference("reduce", x, {}), 410, "was lost with its worker")
        client.register_region()
        assert parse_outputs(client.run_inference("reduce", x, {}))["out"] == 0


def test_shared_memory_is_disabled_by_default(service):
    with create_shared_object(SIZE) as (key, memory):
        assert is_error(RegionClient(service, key, memory).register_region(), 403, "--allow-shared-memory")
    assert "system_shared_memory" not in service.http.get("/v2").json()["extensions"]
