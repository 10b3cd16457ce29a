"""Elementwise, gather, concat and rope through a real service."""

import math

import numpy as np
import pytest

from tests.service.v2.inference import describe_json_input, parse_outputs
from tilewire import Inline, Pipeline, Ref
from tilewire.errors import Invalid


def test_a_number_is_weakly_typed_and_part_of_the_cached_program(client):
    x = np.array([3, 4], np.int16)
    for number, expected in (1, x + 1), (1.0, np.float32(x + 1)), (True, x + 1), (np.int64(2), x + 2):
        np.testing.assert_array_equal(client.elementwise(x, number, op="add"), expected, strict=True)
    assert client.elementwise(10, x, op="sub").tolist() == [7, 6]
    assert client.elementwise(x, 10, op="sub").tolist() == [-7, -6]
    assert [client.elementwise(x, zero, op="div")[0] for zero in (0.0, -0.0)] == [math.inf, -math.inf]
    assert client.elementwise(np.ones(1), 0.1, op="mul").tolist() == [0.1]
    assert client.elementwise(x > 3, 0.0, -math.inf, op="where").tolist() == [-math.inf, 0]
    pipeline = Pipeline()
    square = pipeline.elementwise(x, x, op="mul")
    assert client.pipeline(pipeline, pipeline.elementwise(1, square[::-1], op="sub")).tolist() == [-15, -8]


@pytest.mark.parametrize(("query", "fields"), [("", {"b": 2}), ("?b=2", {})])
def test_a_number_in_json_or_in_the_query(service, query, fields):
    request = {"a": {"dtype": "int8", "data": [3]}, "op": "mul", **fields}
    response = service.http.post(f"/v1/elementwise{query}", json=request)
    assert response.json()["outputs"]["out"] == {"dtype": "int8", "shape": [1], "data": [6]}
    request = {"inputs": [describe_json_input("a", np.int32([3]))], "parameters": {"op": "mul", **fields}}
    out = parse_outputs(service.http.post(f"/v2/models/elementwise/infer{query}", json=request))["out"]
    np.testing.assert_array_equal(out, np.int32([6]), strict=True)


def test_gather_validates_the_indices_that_the_host_can_see_and_clamps_the_others(client):
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    client.copy(np.array([0, 3]), store_as="indices")
    for indices in [0, 3], Ref("indices"):
        with pytest.raises(Invalid, match="indices: got 3; dimension 0 of x takes -3 to 2"):
            client.gather(x, indices)
    pipeline = Pipeline()
    rows = pipeline.gather(x, pipeline.elementwise(Ref("indices"), 1 << 40, op="mul"))
    assert client.pipeline(pipeline, rows).tolist() == [[0, 1], [4, 5]]


def test_a_pipeline_over_reversed_views(client):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    pipeline = Pipeline()
    joined = pipeline.concat(pipeline.gather(Inline(x)[::-1], [0]), Inline(x)[:1, ::-1])
    rotated = pipeline.rope(joined, [0, 0], [1, 1])
    assert client.pipeline(pipeline, rotated).tolist() == [[-9, 8, 10, 11], [-2, 3, 1, 0]]
