import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load, save

from tests.service.harness import wait_until
from tests.service.state.support import QUOTA_BYTES, fill_quota, get_error_message, make_normal, read_resident_bytes
from tilewire import Ref, errors
from tilewire.wire.tensors import NUMPY_DTYPES


@pytest.mark.parametrize("shape", [(), (0, 3), (5, 7)])
def test_every_dtype_comes_back_bit_for_bit(client, shape):
    for dtype in NUMPY_DTYPES.values():
        random = np.random.default_rng(0).integers(2 if dtype.kind == "b" else 256, size=(*shape, dtype.itemsize))
        tensor = random.astype(np.uint8).view(dtype).reshape(shape)
        assert client.put_tensor("x", tensor)["bytes"] == tensor.nbytes
        back = client.get_tensor("x")
        assert (back.dtype, back.shape, back.tobytes()) == (dtype, shape, tensor.tobytes())


def test_store_read_list_and_free_over_plain_http(http):
    metadata = {"name": "a/b c", "dtype": "float16", "shape": [2, 2], "bytes": 8, "ttl_s": None}
    assert http.put("/v1/tensors/a/b c", json={"dtype": "FP16", "data": [[1, 2], [3, 4]]}).json() == metadata
    assert http.get("/v1/tensors").json() == {"tensors": [metadata]}
    as_json = http.get("/v1/tensors/a%2Fb%20c").json()
    assert as_json == {"dtype": "float16", "shape": [2, 2], "data": [1, 2, 3, 4]}
    as_file = http.get("/v1/tensors/a/b c", headers={"Accept": "application/x-safetensors"}).content
    assert load(as_file)["a/b c"].tolist() == [[1, 2], [3, 4]]
    for index, body in enumerate([{"json": as_json}, {"content": as_file}, {"json": [[1, 2], [3, 4]]}]):
        http.put(f"/v1/tensors/{index}", **body).raise_for_status()
        assert http.get(f"/v1/tensors/{index}").json()["data"] == [1, 2, 3, 4]
    assert http.delete("/v1/tensors/0").json() == {"deleted": "0"}
    for response in (
        http.get("/v1/tensors/0"),
        http.delete("/v1/tensors/0"),
        http.post("/v1/copy", json={"x": {"ref": "0"}}),
    ):
        assert "no tensor '0'" in get_error_message(response, 404)


@pytest.mark.parametrize(
    ("target", "body", "cause"),
    [
        ("x", {"json": {}}, "give `data`, or `shape`"),
        ("x", {"json": {"shape": [2], "data": [1]}}, "takes 2 values"),
        ("x", {"json": {"shape": [2], "data": None}}, "null"),
        ("x", {"json": {"shape": [-1]}}, "negative"),
        ("x", {"json": {"shape": [2], "dta": [1, 2]}}, "dta"),
        ("x", {"content": save({"a": np.ones(1), "b": np.ones(1)})}, "one at a time"),
        ("x?ttl=5", {"content": save({"a": np.ones(1)})}, "ttl_s"),
        ("x", {"json": {"shape": [2], "values": [1, 2]}}, "it takes data, shape, dtype"),
        ("x?ttl_s=0", {"json": [1]}, "ttl_s"),
        ("x?ttl_s=1", {"json": {"data": [1], "ttl_s": 2}}, "twice"),
        ("a%09b", {"json": [1]}, "printable"),
        ("a" * 257, {"json": [1]}, "256"),
        ("__metadata__", {"json": [1]}, "another name"),
    ],
)
def test_an_invalid_store_names_the_cause_and_keeps_what_was_there(http, target, body, cause):
    http.put("/v1/tensors/x", json=[7])
    assert cause in get_error_message(http.put(f"/v1/tensors/{target}", **body), 422)
    assert http.get("/v1/tensors/x").json()["data"] == [7]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bare_list_may_be_saved_as_windows_does(http, encoding):
    http.put("/v1/tensors/x", content="\r\n[[1, 2]]\r\n".encode(encoding)).raise_for_status()
    assert http.get("/v1/tensors/x").json() == {"dtype": "float32", "shape": [1, 2], "data": [1, 2]}


def test_zeros_are_zeros_even_in_memory_that_held_something_else(client):
    for _ in range(3):
        client.put_tensor("old", np.full(50_000, 7, np.int32))
        client.delete_tensor("old")
        client.put_zeros("new", [50_000], "int32")
        assert not client.get_tensor("new").any()
        client.delete_tensor("new")


def test_a_tensor_fills_in_pieces(client):
    whole = make_normal(0, 10, 6)
    client.put_zeros("x", whole.shape, "float32")
    for index in range(4):
        client.copy(whole[3 * index : 3 * index + 3], out=Ref("x").partition([4, 1], index))
    np.testing.assert_array_equal(client.get_tensor("x"), whole)


def test_a_response_larger_than_its_request_arrives_whole(client, http):
    tensor = make_normal(0, 1 << 20)
    client.put_tensor("x", tensor)
    np.testing.assert_array_equal(client.get_tensor("x"), tensor)
    assert "application/x-safetensors" in get_error_message(http.get("/v1/tensors/x"), 413)


def test_only_what_was_asked_to_expire_does(stateful_service, client):
    before = read_resident_bytes(stateful_service)
    assert 0 < client.put_tensor("brief", [1.0], ttl_s=0.2)["ttl_s"] <= 0.2
    client.copy([1.0], store_as="brief result", ttl_s=0.2)
    client.put_tensor("replaced", [1.0], ttl_s=0.2)
    client.put_tensor("replaced", [2.0])
    client.put_tensor("long", [1.0], ttl_s=1000)
    time.sleep(0.2)
    wait_until(lambda: read_resident_bytes(stateful_service) == before + 8)  # With no request to prompt it.
    assert [tensor["name"] for tensor in client.list_tensors()["tensors"]] == ["long", "replaced"]


def test_at_the_quota_a_store_is_rejected_and_nothing_else_is_touched(stateful_service, client):
    client.put_tensor("x", np.arange(4.0), ttl_s=1000)
    fill_quota(stateful_service, client)
    for attempt in (
        lambda: client.put_tensor("y", np.ones(1, np.uint8)),
        lambda: client.put_tensor("x", np.ones(5)),
        lambda: client.put_zeros("x", [1 << 50], "float32"),
        lambda: client.copy(Ref("x"), store_as="y"),
    ):
        with pytest.raises(errors.OutOfMemory, match="--max-resident-bytes"):
            attempt()
    assert [(t["name"], bool(t["ttl_s"])) for t in client.list_tensors()["tensors"]] == [("filler", False), ("x", True)]
    assert client.reduce(Ref("x")) == 6
    client.copy(Ref("x")[::-1], store_as="x")
    assert client.get_tensor("x").tolist() == [3, 2, 1, 0]
    assert read_resident_bytes(stateful_service) == QUOTA_BYTES


def test_a_tensor_in_use_outlives_its_deletion(client):
    def read_extremes():
        try:
            return tuple(map(float, client.reduce(Ref("x").broadcast(8, 1 << 20), ["min", "max"])))
        except errors.NotFound:
            return 0, 0

    with ThreadPoolExecutor(4) as threads:
        for value in range(1, 9):
            client.put_tensor("x", np.full(1 << 20, value, np.float32))
            reads = [threads.submit(read_extremes) for _ in range(3)]
            client.delete_tensor("x")
            client.put_tensor("reuses the memory", np.full(1 << 20, -1, np.float32))
            assert {each.result() for each in reads} <= {(value, value), (0, 0)}


def test_by_default_there_is_a_quota_too(service):
    assert 0 < service.list_workers()[0]["max_resident_bytes"] < 1 << 45
    assert "--max-resident-bytes" in get_error_message(
        service.http.put("/v1/tensors/x", json={"shape": [1 << 45]}), 507
    )


def test_spaces_keep_names_apart(client, space):
    client.put_tensor("x", [1.0])
    other = client.in_space(space + "-other")
    assert other.list_tensors() == {"tensors": []}
    with pytest.raises(errors.NotFound, match="-other"):
        other.reduce(Ref("x"))
