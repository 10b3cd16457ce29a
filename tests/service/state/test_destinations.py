"""References, `store_as`, `out` and `mode`."""

import json

import numpy as np
import pytest
from safetensors.numpy import save

from tests.service.state.support import assert_close, get_error_message, make_normal
from tilewire import Ref, errors


def test_a_request_follows_a_name_to_whatever_it_holds_now(client):
    for shape in (2, 3), (5, 4), (2, 3):
        client.put_tensor("x", x := make_normal(shape, *shape))
        assert_close(client.reduce(Ref("x")[::-1].permute(1, 0), dims=1), x.sum(0))


def test_store_as_keeps_some_outputs_and_returns_the_rest(client, http):
    client.put_tensor("x", np.array([[1.0, 5.0, 3.0]]))
    response = http.post(
        "/v1/reduce", json={"x": {"ref": "x"}, "op": "topk", "k": 2, "dims": 1, "store_as": {"out": "x"}}
    )
    assert response.json() == {
        "outputs": {"indices": {"dtype": "int64", "shape": [1, 2], "data": [1, 2]}},
        "stored": [{"name": "x", "dtype": "float64", "shape": [1, 2], "bytes": 16, "ttl_s": None}],
    }
    assert client.get_tensor("x").tolist() == [[5, 3]]


def test_destinations_can_go_in_the_query(client, http):
    file = save({"x": np.ones((2, 3), np.float32)})
    http.post("/v1/reduce?dims=1&store_as=sums", content=file).raise_for_status()
    http.post("/v1/reduce?dims=1&out=sums&mode=ADD", content=file).raise_for_status()
    first = json.dumps({"ref": "sums", "view": {"slice": [[0, 1]]}})
    http.post("/v1/reduce", params={"out": first, "keepdim": 0, "dims": 1}, content=save({"x": np.ones((1, 9))}))
    assert client.get_tensor("sums").tolist() == [9, 6]


def test_destinations_may_be_typed_in_any_letter_case_but_tensor_names_are_case_sensitive(client, http):
    http.post("/v1/copy", json={"x": [1, 2], "Store_As": {"Out": "Kept"}}).raise_for_status()
    for out in {"Ref": "Kept"}, {"OUT": {"Ref": "Kept", "View": []}}:
        http.post("/v1/copy", json={"x": [1, 2], "Out": out, "mode": "add"}).raise_for_status()
    assert client.get_tensor("Kept").tolist() == [3, 6]


def test_out_casts_transposes_and_adds_within_its_view_alone(client):
    a, b, before = make_normal(0, 5, 7), make_normal(1, 7, 3), make_normal(2, 4, 12, dtype=np.float64)
    client.put_tensor("c", before)
    client.matmul(a, b, out=Ref("c")[1:, 10:0:-2].permute(1, 0), mode="add")
    before[1:, 10:0:-2] += (a @ b).T
    assert_close(client.get_tensor("c"), before)


def test_out_may_overlap_an_input(client):
    client.put_tensor("x", x := make_normal(0, 300, 300))
    client.copy(Ref("x").permute(1, 0), out=Ref("x"))
    client.copy(Ref("x")[:-1], out=Ref("x")[1:], mode="add")
    expected = x.T.copy()
    expected[1:] += x.T[:-1]
    np.testing.assert_array_equal(client.get_tensor("x"), expected)


def test_two_outputs_can_interleave_in_one_tensor(client):
    x = make_normal(0, 6, 50)
    client.put_zeros("stats", [6, 2], "float32")
    columns = {op: Ref("stats")[:, i : i + 1] for i, op in enumerate(["mean", "var"])}
    client.reduce(x, ["mean", "var"], 1, keepdim=True, out=columns)
    assert_close(client.get_tensor("stats"), np.stack([x.mean(1), x.var(1, ddof=1)], 1))


def make_view_of_y(*steps):
    return {"ref": "y", "view": list(steps)}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"out": make_view_of_y({"slice": [[0, 1]]})}, "the result has shape [2, 3]"),
        ({"out": make_view_of_y({"slice": [[0, 1]]}, {"broadcast": [2, 3]})}, "overlaps itself"),
        ({"out": make_view_of_y({"permute": [1, 0]}, {"reshape": [2, 3]})}, "strides cannot express"),
        ({"out": make_view_of_y({"strided": {"shape": [2, 3], "strides": [3, 1], "offset": 1}})}, "the tensor has 6"),
        ({"out": make_view_of_y(), "out_dtype": "int8"}, "leave out_dtype out"),
        ({"out": make_view_of_y(), "store_as": "z"}, "give one of them"),
        ({"out": {"view": []}}, "out.ref: is required"),
        ({"out": [[1, 2]]}, "out: got"),
        ({"out": {"lse": make_view_of_y()}}, "this call gives out"),
        ({"store_as": "y", "mode": "add"}, "give `out`"),
        ({"store_as": 5}, "store_as: got 5"),
        ({"store_as": ""}, "store_as: got ''"),
        ({"ttl_s": 5}, "nothing to expire"),
        ({"stor_as": "y"}, "store_as"),
        ({"op": ["min", "max"], "store_as": "y"}, "mapping from output name"),
        ({"op": ["min", "max"], "store_as": {"min": "y", "max": "y"}}, "give each its own"),
        (
            {
                "op": ["min", "max"],
                "out": {"min": make_view_of_y(), "max": make_view_of_y({"slice": [[None, None, -1]]})},
            },
            "overlapping",
        ),
    ],
)
def test_an_invalid_destination_names_the_cause_and_writes_nothing(client, http, fields, cause):
    client.put_zeros("y", [2, 3], "float32")
    response = http.post("/v1/reduce", json={"x": np.ones((2, 3, 1)).tolist(), "dims": [2], **fields})
    assert cause in get_error_message(response, 422)
    assert len(client.list_tensors()["tensors"]) == 1
    assert not client.get_tensor("y").any()


def test_a_response_too_large_for_json_stops_the_write(client, http):
    x = {"data": [[1]], "view": {"broadcast": [1 << 19, 1]}}
    response = http.post("/v1/reduce", json={"x": x, "dims": 1, "op": ["min", "max"], "store_as": {"min": "y"}})
    assert "too many for JSON" in get_error_message(response, 413)
    assert client.list_tensors() == {"tensors": []}


def test_resident_indices_are_checked_again_once_they_change(client):
    x = np.arange(6.0)
    client.put_tensor("offsets", np.array([0, 2, 6]))
    assert client.reduce(x, segments=Ref("offsets")).tolist() == [1, 14]
    with pytest.raises(errors.Invalid, match="segments: got 6"):
        client.reduce(x[:5], segments=Ref("offsets"))
    client.copy(np.array([9]), out=Ref("offsets")[1:2])
    with pytest.raises(errors.Invalid, match="segments: got 9"):
        client.reduce(x, segments=Ref("offsets"))
