"""A request that exceeds a limit is rejected, with the name of the limit, before it costs memory or time."""

import gzip
import json
import threading
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from tests.service.harness import read_memory_bytes
from tests.service.raw import RawSocketClient, build_request_head
from tests.service.uninitialized_output_cases import collect_values_with_unchecked_indices

MIB = 1 << 20


def make_broadcast(*shape):
    return {"data": 1, "view": [{"broadcast": shape}]}


@pytest.mark.parametrize(
    ("route", "body", "status", "expected_text"),
    [
        ("copy", {"x": [0] * MIB}, 413, "--max-json-bytes"),
        ("copy", {"x": make_broadcast(MIB)}, 413, "Accept: application/x-safetensors"),
        ("copy", {"x": make_broadcast(16 * MIB)}, 413, "--max-output-bytes"),
        ("copy", {"x": make_broadcast(1 << 50)}, 422, "--max-elements"),
        ("reduce", {"x": make_broadcast(1 << 36)}, 422, "--max-elements"),
        ("matmul", {"a": make_broadcast(1 << 14, 1 << 15), "b": make_broadcast(1 << 15, 1 << 14)}, 422, "--max-flops"),
        ("attention", dict.fromkeys("qkv", make_broadcast(1 << 18, 1)), 422, "--max-flops"),
        ("copy", {"x": {"data": [1], "view": [{"reshape": [1]}] * 65}}, 422, "--max-steps"),
        ("copy", {"x": {"data": [1], "shape": [1] * 9}}, 422, "rank can be 0 to 8"),
        ("copy", {"x": {"data": [], "shape": [(1 << 62) + 1, 1024]}}, 422, "at most 2^56"),
        ("reduce", {"x": [1], "dims": ["a"] * 140_000}, 422, "at most 131072 fields"),
        ("pipeline", {"steps": [{}] * 140_000}, 422, "at most 131072 fields"),
        ("pipeline", "{" + '"":1,' * 140_000, 422, "at most 131072 fields"),  # Rejected without parsing.
        ("copy", '{"x": [' + '{"a":' * 980 + "1" + "}" * 980 + "]}", 422, "nest at most 32"),
        ("copy", '{"x": ' + "[" * 40 + "]" * 40 + "}", 422, "nest at most 32"),
        ("copy", '{"x": ' + "[" * 200_000, 422, "nest at most 32"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_an_error_names_the_limit(low_limit_service, route, body, status, expected_text):
    response = low_limit_service.http.post(f"/v1/{route}", content=body if isinstance(body, str) else json.dumps(body))
    assert (response.status_code, expected_text in response.json()["error"]) == (status, True), response.text


def test_narrow_heads_count_for_as_much_with_a_cache_that_exists(low_limit_service):
    low_limit_service.http.put(
        "/v1/caches/narrow", json={"kv_heads": 1, "head_dim": 1, "dtype": "float32"}
    ).raise_for_status()
    body = save({name: np.zeros((1 << 18, 1), "f4") for name in "qkv"})
    response = low_limit_service.http.post("/v1/attention?cache=narrow&position=0", content=body)
    assert (response.status_code, "--max-flops" in response.text) == (422, True)


@pytest.mark.parametrize(("step_count", "sequence_count"), [(64, 1 << 18), (1, 1 << 23)])
def test_many_tiny_sequences_count_for_their_overhead(service, step_count, sequence_count):
    kv_len = {"dtype": "int32", **make_broadcast(sequence_count)}
    step = {"attention": dict.fromkeys("qkv", make_broadcast(sequence_count, 1, 1, 1)) | {"kv_len": kv_len}}
    steps = [{name: fields | {"store_as": "never stored"} for name, fields in step.items()}] * step_count
    response = service.http.post("/v1/pipeline", json={"steps": steps})
    assert (response.status_code, "--max-flops" in response.text) == (422, True)


@pytest.mark.parametrize("computed", [False, True])
def test_one_long_packed_sequence_counts_for_its_length(service, computed):
    total, sequence_count = 1 << 18, 1024
    offsets = {"dtype": "int32", "data": [0] + [total] * sequence_count}
    given = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], {"step": "offsets"} if computed else offsets)
    attention = dict.fromkeys("qkv", make_broadcast(total, 1, 1)) | given | {"store_as": "never stored"}
    steps = [{"name": "offsets", "copy": {"x": offsets}}, {"attention": attention}]
    response = service.http.post("/v1/pipeline", json={"steps": steps})
    assert (response.status_code, "--max-flops" in response.text) == (422, True)


def test_a_body_is_held_to_the_limit_whether_declared_chunked_or_compressed(low_limit_service):
    with RawSocketClient(low_limit_service, build_request_head("/v1/copy", 1 << 60)) as client:
        assert "--max-body-bytes" in client.read_response().error
    chunked = low_limit_service.http.post("/v1/copy", content=(bytes(MIB) for _ in range(40)))
    compressed = low_limit_service.http.post(
        "/v1/copy", content=gzip.compress(bytes(40 * MIB), 1), headers={"Content-Encoding": "gzip"}
    )
    for response in (chunked, compressed):
        assert (response.status_code, "--max-body-bytes" in response.text) == (413, True)


def test_info_lists_the_limits(low_limit_service):
    limits = low_limit_service.http.get("/v1/info").json()["limits"]
    assert (limits["max_body_bytes"], limits["max_queued_requests"], limits["max_rank"]) == (32 * MIB, 4, 8)


@pytest.mark.parametrize("kv_len", [[3], [-1], {"data": [1, 3], "view": [{"slice": [[1, 2]]}]}])
def test_an_index_out_of_range_is_rejected(service, kv_len):
    ones = np.ones((1, 1, 2, 4)).tolist()
    response = service.http.post("/v1/attention", json={"q": ones, "k": ones, "v": ones, "kv_len": kv_len})
    assert (response.status_code, response.json()["error"].startswith("kv_len")) == (422, True)


def test_index_values_are_checked_again_when_only_the_data_differs(service):
    ones = np.ones((1, 1, 2, 4), "f4")
    bodies = [save({"q": ones, "k": ones, "v": ones, "kv_len": np.array([n], "i4")}) for n in (2, 1 << 30)]
    assert [service.http.post("/v1/attention", content=body).status_code for body in bodies] == [200, 422]


def test_no_output_is_left_as_it_was_or_read_from_outside(service):
    assert collect_values_with_unchecked_indices(service) <= set(range(9))


def test_a_large_request_is_never_copied_outside_the_arena(service):
    x = np.ones(32 * MIB, "f4")
    pids = service.list_pids("tilewire.api") + service.list_pids("tilewire.worker")
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = [read_memory_bytes(pid, "VmHWM") for pid in pids]
    assert service.http.post("/v1/copy", content=save({"x": x})).status_code == 200
    assert all(
        read_memory_bytes(pid, "VmHWM") - start < 1.1 * 2 * x.nbytes for pid, start in zip(pids, before, strict=True)
    )


def test_others_are_served_while_a_million_numbers_are_parsed(service):
    body = json.dumps({"x": list(range(1_000_000)), "out_dtype": "int32"}).encode()
    with RawSocketClient(service, build_request_head("/v1/copy", len(body)) + body) as slow:
        responses = []
        waiting = threading.Thread(target=lambda: responses.append(slow.read_response()))
        waiting.start()
        served = 0
        while waiting.is_alive():
            served += service.http.post("/v1/copy", json={"x": [1]}).is_success
    assert json.loads(responses[0].body)["outputs"]["out"]["data"] == list(range(1_000_000))
    # Work in the event loop would let in two or three.
    assert served > 20
