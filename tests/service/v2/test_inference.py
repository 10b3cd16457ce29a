"""Inference requests and their framing."""

import gzip
import json
import random
import zlib

import ml_dtypes
import numpy as np
import pytest

from tests.service.harness import FUZZ_SCALE
from tests.service.v2.inference import (
    LENGTH_HEADER,
    build_binary_request,
    describe_binary_input,
    describe_json_input,
    describe_region_slice,
    parse_outputs,
)

X = np.arange(6, dtype=np.float32).reshape(2, 3)
COPY, REDUCE, ATTENTION = (f"/v2/models/{model}/infer" for model in ("copy", "reduce", "attention"))


def test_text_and_binary_mix_in_both_directions(service):
    mask, q = np.array([True, False, True]), np.ones((1, 3), np.float32)
    keys, values = np.zeros((3, 3), np.float32), np.arange(6, dtype=np.float32).reshape(3, 2)
    message = {
        # The three bytes of the mask leave the tensors after it misaligned.
        "inputs": [
            describe_binary_input("mask", mask),
            describe_json_input("q", q),
            describe_binary_input("k", keys),
            describe_binary_input("v", values),
        ],
        "outputs": [{"name": "lse", "parameters": {"binary_data": False}}, {"name": "out"}],
        "parameters": {"binary_data_output": True},
    }
    response = service.http.post(ATTENTION, **build_binary_request(message, mask, keys, values))
    actual = parse_outputs(response)
    np.testing.assert_allclose(actual["out"], [[2, 3]], rtol=1e-6)
    np.testing.assert_allclose(actual["lse"], [np.log(2)], rtol=1e-6)
    assert len(response.content) - int(response.headers[LENGTH_HEADER]) == actual["out"].nbytes


def test_only_the_requested_outputs_are_returned(service):
    message = {
        "inputs": [describe_json_input("x", X)],
        "outputs": [{"name": "indices"}],
        "parameters": {"op": "topk", "k": 1},
    }
    actual = parse_outputs(service.http.post(f"{REDUCE}?dims=1", json=message))
    assert {name: array.tolist() for name, array in actual.items()} == {"indices": [[2], [2]]}


@pytest.mark.parametrize("requested", [["lse"], ["out"], ["lse", "out"], ["out", "lse"]], ids="-".join)
def test_a_decode_step_returns_only_the_requested_outputs_and_its_own_values(service, requested):
    zero, parameters = np.zeros((1, 1), np.float32), {"cache": "asked", "position": 0, "return_lse": True}
    message = {"inputs": [describe_binary_input(name, zero) for name in "qkv"], "parameters": parameters}
    message["outputs"] = [{"name": name, "parameters": {"binary_data": True}} for name in requested]
    for value in range(3):
        actual = parse_outputs(
            service.http.post(ATTENTION, **build_binary_request(message, zero + 1, zero + value, zero + value))
        )
        assert list(actual) == requested
        assert [array.item() for array in actual.values()] == pytest.approx([value] * len(requested))
    unknown = build_binary_request(message | {"outputs": [{"name": "scores"}]}, zero, zero, zero)
    assert "got output 'scores'" in service.http.post(ATTENTION, **unknown).text


@pytest.mark.parametrize("binary", [True, False])
def test_float8_is_sent_as_uint8_with_a_dtype_parameter(service, binary):
    bits = X.astype(ml_dtypes.float8_e5m2).view(np.uint8)
    entry = (describe_binary_input if binary else describe_json_input)("x", bits, dtype="float8_e5m2")
    message = {"inputs": [entry], "parameters": {"out_dtype": "e4m3", "binary_data_output": binary}}
    response = service.http.post(COPY, **build_binary_request(message, *[bits][:binary]))
    assert np.array_equal(parse_outputs(response)["out"].view(ml_dtypes.float8_e4m3fn), X)
    assert b'"dtype":"float8_e4m3fn"' in response.content


def test_views_and_resident_state_are_parameters(service):
    def run_inference(path, inputs, **parameters):
        message = {"inputs": inputs, "parameters": parameters}
        return parse_outputs(service.http.post(path, json=message, headers={"Tilewire-Space": "v2-state"}))

    assert run_inference(COPY, [describe_json_input("x", X, view='[{"permute": [1, 0]}]')], store_as="kept") == {}
    assert np.array_equal(run_inference(COPY, [], x='{"ref": "kept"}')["out"], X.T)
    for position in range(2):
        token = [describe_json_input(name, X[position : position + 1] * (name == "v")) for name in "qkv"]
        out = run_inference(ATTENTION, token, cache="chat", position=position)["out"]
    np.testing.assert_allclose(out, X.mean(0, keepdims=True), rtol=1e-6)


@pytest.mark.parametrize("binary", [True, False])
def test_each_response_has_its_own_id_and_values(service, binary):
    for index, request_id in enumerate(["first", "other", "00000", 'a"b', "é", "", "first"]):
        message = {
            "id": request_id,
            "inputs": [describe_binary_input("x", X)],
            "parameters": {"binary_data_output": binary},
        }
        response = service.http.post(COPY, **build_binary_request(message, X + index))
        assert np.array_equal(parse_outputs(response)["out"], X + index)
        assert json.loads(response.content[: -X.nbytes] if binary else response.content)["id"] == request_id


def test_a_long_json_request(service):
    x = np.arange(50_000, dtype=np.int32)
    response = service.http.post(COPY, json={"id": "long", "inputs": [describe_json_input("x", x)]})
    assert np.array_equal(parse_outputs(response)["out"], x)
    assert response.json()["id"] == "long"


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_compressed_requests_are_bounded(low_limit_service, encoding, compress):
    def post_compressed(x):
        request = build_binary_request({"inputs": [describe_binary_input("x", x)]}, x)
        headers = request["headers"] | {"Content-Encoding": encoding}
        return low_limit_service.http.post(REDUCE, content=compress(request["content"], 1), headers=headers)

    assert parse_outputs(post_compressed(np.ones(1 << 20, np.uint8)))["out"] == 1 << 20
    response = post_compressed(np.ones(33 << 20, np.uint8))
    assert response.status_code == 413
    assert "max_body_bytes" in response.json()["error"]


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"inputs": [describe_binary_input("x", X[0])]}, 400, "but the body has"),
        (
            {"inputs": [describe_binary_input("x", X) | {"shape": [5]}]},
            422,
            "x.binary_data_size: got 24; float32 of shape [5]",
        ),
        ({"inputs": [describe_binary_input("x", X) | {"shape": [-2, -3]}]}, 422, "x.shape: got shape [-2, -3]"),
        (
            {"inputs": [describe_binary_input("x", X) | {"datatype": "BYTES"}]},
            422,
            "got 'BYTES'; the datatypes are FP64",
        ),
        ({"inputs": [describe_binary_input("x", X) | {"data": [1]}]}, 422, "x: got more than one of data"),
        ({"inputs": [describe_binary_input("x", X, dtype="int32")]}, 422, "x.dtype: got int32 for float32 data"),
        ({"inputs": [describe_binary_input("y", X)]}, 422, "y: reduce has no such input; it takes x"),
        ({"inputs": [describe_binary_input("x", X), describe_json_input("x", X)]}, 422, "inputs: got 'x' twice"),
        ({"outputs": [{"name": "sum"}]}, 422, "got output 'sum'; that step has the outputs out"),
        ({"outputs": [{"name": "out", "parameters": {"classification": 3}}]}, 422, "classification"),
        ({"outputs": [{"name": "out", "parameters": {"shared_memory_region": "r"}}]}, 422, "give both"),
        ({"outputs": [{"name": "out", "parameters": describe_region_slice("r", 4)}]}, 403, "--allow-shared-memory"),
        ({"parameters": {"axis": 1}}, 422, "axis: reduce has no such option"),
        ({"parameters": {"x": "1,2"}}, 422, "x: is given twice"),
        ({"parameters": {"timeout": 1}}, 504, "never ran"),
        ({"model_name": "copy"}, 422, "the URL names reduce"),
    ],
)
def test_errors_name_the_invalid_input(service, change, status, message):
    response = service.http.post(
        REDUCE, **build_binary_request({"inputs": [describe_binary_input("x", X)]} | change, X)
    )
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    assert message in response.json()["error"]


@pytest.mark.parametrize("length", [None, "0", "-1", "ten", "7", "9999", "9" * 5000])
def test_errors_name_an_invalid_header_length(service, length):
    body = build_binary_request({"inputs": [describe_binary_input("x", X)]}, X)["content"]
    response = service.http.post(COPY, content=body, headers={LENGTH_HEADER: length} if length else {})
    assert response.status_code == 400
    assert LENGTH_HEADER in response.json()["error"]


EDGE_VALUES = [None, True, -1, 0, 1, 3, 2**63, 10**30, 0.5, float("nan"), "", "x", "out", "{", "[1]", "\ud800", "\0"]
EDGE_VALUES += [[], [[]], [1, [2]], [2**40, 2**40], [0] * 9, {}, {"ref": "x"}, {"body": "x"}, "FP16", "BOOL"]
KEYS = [
    "data",
    "dtype",
    "view",
    "id",
    "x",
    "out",
    "store_as",
    "timeout",
    "binary_data",
    "\ud800",
    *describe_region_slice("", 0),
]


def mutate_value(value, rng):
    """Replace, remove or add one value, at any depth."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(EDGE_VALUES)
    if isinstance(value, list):
        index = rng.randrange(len(value))
        return [
            *value[:index],
            *rng.choice([[], [mutate_value(value[index], rng)], [value[index]] * 2]),
            *value[index + 1 :],
        ]
    key = rng.choice(KEYS if rng.random() < 0.25 else list(value))
    return value | {key: mutate_value(value.get(key), rng)}


def test_no_corrupted_request_gets_a_500(shared_memory_service):
    rng, segments, statuses = random.Random(0), np.array([0, 1, 3]), set()
    message = {
        "id": "fuzz",
        "inputs": [describe_binary_input("x", X), describe_json_input("segments", segments)],
        "outputs": [{"name": "out", "parameters": {"binary_data": True}}],
        "parameters": {"op": "max", "dims": "1"},
    }
    for _ in range(1000 * FUZZ_SCALE):
        if rng.random() < 0.8:
            request = build_binary_request(mutate_value(message, rng), X)
        else:
            request = build_binary_request(message, X)
            body, cut = request["content"], rng.randrange(len(request["content"]))
            request["content"] = body[:cut] + rng.randbytes(rng.randrange(3)) + body[cut + rng.randrange(3) :]
            request["headers"][LENGTH_HEADER] = str(
                int(request["headers"][LENGTH_HEADER]) + rng.choice([0, 0, -1, 1, 30])
            )
        response = shared_memory_service.http.post(REDUCE, **request)
        statuses.add(response.status_code)
        assert response.status_code < 500 or response.status_code == 504, request
        assert response.status_code == 200 or json.loads(response.content)["error"]
    assert {200, 400, 422} <= statuses
