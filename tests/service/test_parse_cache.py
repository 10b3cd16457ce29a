"""Requests that differ only in their binary tensors, `cache` and `position` are parsed only once."""

import json
import os
import secrets
import signal
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.numpy import load, save

from tilewire import Client, Pipeline, errors
from tilewire.pool.bounded_cache import BoundedCache

ZERO = np.zeros((1, 1, 1, 4), np.float32)
LONG_LIST = [0.125] * 15_000
"""As JSON, it is long enough that the JSON subprocess parses the request."""


@pytest.fixture
def space():
    return secrets.token_hex(8)


@pytest.fixture
def client(service, space):
    with Client(service.url, space=space, timeout_s=20) as client:
        yield client


@contextmanager
def suspend_long_json_parsing(service):
    """In this block, a long request completes only if it is not parsed."""
    (pid,) = service.list_pids("tilewire.api.json_subprocess")
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def create_long_pipeline():
    steps = Pipeline()
    steps.reduce(LONG_LIST)
    return steps


def test_a_long_pipeline_is_parsed_once(service, client):
    x, steps = np.ones(3, np.float32), create_long_pipeline()
    steps.reduce(x)
    assert client.pipeline(steps) == 3
    with suspend_long_json_parsing(service):
        x *= 2
        assert client.pipeline(steps) == 6


def test_a_pipeline_is_not_parsed_again_for_another_cache_or_position(service, client):
    """All scores are zero, so each result is the mean of the cache's values."""
    value, steps = ZERO + 1, create_long_pipeline()
    steps.attention(ZERO, ZERO, value)
    client.pipeline(steps, cache="first", position=0)
    with suspend_long_json_parsing(service):
        for index in range(5000):  # More than the parse cache has entries.
            with pytest.raises(errors.NotFound):
                client.attention(ZERO, cache=f"missing{index}", position=index)
        value += 2
        assert client.pipeline(steps, cache="first", position=1).max() == pytest.approx(2)
        assert client.pipeline(steps, cache="a/b é", position=0).max() == pytest.approx(3)
    assert [client.get_cache(name)["length"] for name in ("first", "a/b é")] == [2, 1]


def test_a_pipeline_that_is_rebuilt_for_each_position_is_parsed_once(service, client):
    def run_decode_step(position):
        steps = create_long_pipeline()
        outputs = [steps.attention(ZERO, ZERO, ZERO + n * position, cache=f"c{n}", position=position) for n in (2, 4)]
        return [output.max() for output in client.pipeline(steps, *outputs)]

    assert run_decode_step(0) == [0, 0]
    with suspend_long_json_parsing(service):
        for position in 1, 2, 3:
            assert run_decode_step(position) == pytest.approx([position, 2 * position])


def test_a_step_keeps_its_own_cache_and_position(service, space, client):
    client.attention(ZERO, ZERO, ZERO + 6, cache="a", position=0)
    append = {name: ZERO.tolist() for name in "qkv"}
    steps = [{"attention": append | {"cache": "a"}}, {"attention": append | {"cache": "b", "position": 0}}]
    steps.append({"attention": {"q": ZERO.tolist(), "cache": "a"}})
    for position in 1, 2:
        response = service.http.post(
            f"/v1/pipeline?position={position}", json={"steps": steps}, headers={"Tilewire-Space": space}
        )
        assert response.json()["outputs"]["out"]["data"] == pytest.approx([6 / (position + 1)] * 4)
    assert [client.get_cache(name)["length"] for name in "ab"] == [3, 1]


def test_a_cache_or_position_that_applies_to_no_step_is_rejected(client):
    steps = Pipeline()
    steps.attention(ZERO, ZERO, ZERO)
    with pytest.raises(errors.Invalid, match="position: applies to the attention steps that append"):
        client.pipeline(steps, position=0)
    steps.attention(ZERO, ZERO, ZERO, cache="c", position=0)
    with pytest.raises(errors.Invalid, match="cache: applies to the attention steps that have a `layer`"):
        client.pipeline(steps, cache="other")
    with pytest.raises(errors.Invalid, match="position: is given both to the call and to its steps"):
        client.pipeline(steps, position=1)


@pytest.mark.parametrize(
    ("query", "fields", "expected"),
    [
        ("position=0&cache=a", {}, None),
        ("cache=a&position=0&cache=a", {}, None),
        ("cache=a&position=0", {"cache": "a", "position": 0}, None),
        ("cache=%5B%22a%22%5D", {"position": 0}, None),
        ("cache=a&position=1", {"position": 0}, "position: is given twice, as 0 and '1'"),
        ("cache=a&position=0", {"cache": "b"}, "cache: is given twice, as 'b' and ['a']"),
        ("cache=a&position=0,0", {}, "position: got 2 for 1 caches"),
        ("cache=a,a&position=0", {}, "names a cache twice"),
        ("cache=__metadata__&position=0", {}, "__metadata__"),
        ("cache=a", {}, "position: is required"),
    ],
)
def test_cache_fields_in_the_query_are_validated_on_every_request(service, space, query, fields, expected):
    body = save({"q": ZERO, "k": ZERO, "v": ZERO + 1}, {"request": json.dumps(fields)})
    for text in "cache=a&position=0", query, query:
        response = service.http.post(f"/v1/attention?{text}", content=body, headers={"Tilewire-Space": space})
    if expected:
        assert (response.status_code, expected in response.json()["error"]) == (422, True), response.text
    else:
        assert load(response.content)["out"].tolist() == (ZERO + 1).tolist()


def test_a_cached_request_follows_a_resident_tensor_that_changes_shape(client):
    for x in np.ones(3, np.float32), np.arange(4).reshape(2, 2), np.ones(3, np.float32):
        client.put_tensor("x", x)
        np.testing.assert_array_equal(client.get_tensor("x"), x, strict=True)


def test_the_cache_evicts_the_least_recently_used_entries_by_count_and_by_bytes():
    cache = BoundedCache(max_entries=3, max_bytes=10)
    for key in "abc":
        cache.put(key, key.upper(), nbytes=2)
    cache.get("a")
    assert cache.put("d", "D", nbytes=2) == "B"
    cache.put("d", "E", nbytes=8)
    assert [cache.get(key) for key in "abcd"] == ["A", None, None, "E"]
