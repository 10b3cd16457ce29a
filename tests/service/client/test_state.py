"""Resident tensors, caches and pipelines, through both clients."""

import numpy as np
import pytest
import torch

from tests.service.v2.stock.cases import assert_close, compute_softmax
from tilewire import Inline, Pipeline, Ref, errors

X = np.arange(12, dtype=np.float32).reshape(3, 4)
SPECIAL_NAME = "layer 0/k,v?#%&=[é]"


def compute_attention(q, k, v):
    return compute_softmax(q.astype(np.float64) @ k.mT / q.shape[-1] ** 0.5, -1) @ v


@pytest.mark.parametrize("name", ["plain", SPECIAL_NAME])
def test_tensor_lifecycle(client, name):
    assert 0 < client.put_tensor(name, X, ttl_s=1e3)["ttl_s"] <= 1e3
    assert np.array_equal(client.get_tensor(name), X)
    assert np.array_equal(client.reduce(Ref(name)[1:], "max", 0), X[2])
    assert [tensor["name"] for tensor in client.list_tensors()["tensors"]] == [name]
    with pytest.raises(errors.NotFound):
        client.in_space("elsewhere").get_tensor(name)
    client.delete_tensor(name)
    with pytest.raises(errors.NotFound, match="there is no tensor"):
        client.copy(Ref(name))


def test_results_can_be_stored(client):
    client.put_zeros("sum", (4, 3), torch.float32)
    client.put_tensor("list", [[1, 2]])
    for _ in range(2):
        assert client.copy(X, out=Ref("sum").permute(1, 0), mode="add") is None
    assert np.array_equal(client.get_tensor("sum"), 2 * X.T)
    assert client.reduce(Ref("list"), "topk", 1, k=1, store_as={"out": "top"}).tolist() == [[1]]
    assert client.get_tensor("top").tolist() == [[2]]


@pytest.mark.parametrize("name", ["7", SPECIAL_NAME])
def test_decoding_against_caches(client, name):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 6, 8)).astype(np.float32)
    client.create_cache(name, 2, 8, np.float32)
    for position in range(6):
        step = (array[:, :, position : position + 1] for array in (q, k, v))
        out = client.attention(*step, cache=name, position=np.int64(position))
    assert_close(out, compute_attention(q[:, :, -1:], k, v))
    client.fork_cache("fork", name)
    both = client.attention(np.concatenate([q, q]), cache=[name, "fork"], position=[6, 3])
    assert_close(both, np.concatenate([compute_attention(q, k, v), compute_attention(q, k[:, :, :3], v[:, :, :3])]))
    with pytest.raises(errors.Conflict):
        client.attention(q, k, v, cache=name, position=7)
    client.delete_cache("fork")
    assert client.get_cache(name)["length"] == 6
    assert [cache["name"] for cache in client.list_caches()["caches"]] == [name]
    client.delete_cache(name)


def test_a_batch_can_have_more_names_than_fit_in_a_url(client):
    names = [f"{row:0250}" for row in range(600)]
    q, k, v = np.random.default_rng(0).standard_normal((3, len(names), 1, 2, 4)).astype(np.float32)
    assert_close(client.attention(q, k, v, cache=names, position=0), compute_attention(q, k, v))
    assert_close(client.attention(q, cache=names), compute_attention(q, k, v))
    for name in names:
        client.delete_cache(name)


def test_pipelines(client):
    corpus, queries = np.random.default_rng(0).standard_normal((5, 4)).astype(np.float32), X.copy()
    client.put_tensor("corpus", corpus)
    steps = Pipeline()
    scores = steps.matmul(queries, Ref("corpus").permute(1, 0))
    best = steps.reduce(scores[1:], "topk", 1, k=1)
    for _ in range(2):
        expected = queries.astype(np.float64) @ corpus.T
        indices, first_scores, second_scores = client.pipeline(
            steps, best.output("indices"), scores, scores, timeout_s=60
        )
        assert np.array_equal(indices[:, 0], expected[1:].argmax(1))
        assert_close(first_scores, expected)
        assert_close(second_scores, expected)
        assert_close(client.pipeline(steps, best), expected[1:].max(1, keepdims=True))
        assert np.array_equal(client.pipeline(steps).indices, indices)
        queries *= -1


@pytest.mark.parametrize("create_input", [np.array, torch.tensor, list, lambda values: Inline(np.array(values))])
def test_a_pipeline_that_runs_again_rereads_its_inputs_and_includes_new_steps(client, create_input):
    x, steps = create_input([1.0, 2.0]), Pipeline()
    total = steps.reduce(x)
    for first in 1, 5, 7:
        getattr(x, "tensor", x)[0] = first
        assert client.pipeline(steps).item() == first + 2
    steps.reduce(total.broadcast(3))
    assert client.pipeline(steps).item() == 27


def test_a_pipeline_that_runs_again_rereads_a_list_option(client):
    dims, steps = [0], Pipeline()
    steps.reduce(X, "sum", dims)
    for dims[0] in 0, 1:
        assert np.array_equal(client.pipeline(steps), X.sum(dims[0]))


def test_another_output_keeps_the_view(client):
    steps = Pipeline()
    best = steps.reduce(X, "topk", 1, k=2)
    assert client.pipeline(steps, steps.copy(best[1:2].output("indices"))).tolist() == [[3, 2]]


def test_steps_can_send_different_tensors_as_the_same_input(client):
    steps = Pipeline()
    copies = [steps.copy(X + index) for index in range(3)]
    assert np.array_equal(client.pipeline(steps, *copies), [X, X + 1, X + 2])


def test_a_step_belongs_to_its_pipeline(client):
    one, other = Pipeline(), Pipeline()
    step = one.copy(X)
    other.copy(X + 1)
    with pytest.raises(errors.Invalid, match="outputs: got a view"):
        client.pipeline(one, step[1:])
    with pytest.raises(errors.Invalid, match="outputs: a step's output can be used only by its own pipeline"):
        client.pipeline(other, step)
    with pytest.raises(errors.Invalid, match="outputs: got str; give what a method of the pipeline returned"):
        client.pipeline(one, step.name)
    other.reduce(step)
    with pytest.raises(errors.Invalid, match="x: a step's output"):
        client.pipeline(other)
