"""Caches of several layers, which share one length and one page table."""

import numpy as np
import pytest

from tests.service.state.support import (
    PAGE_TOKENS,
    assert_attention_close,
    assert_cache_contents,
    make_qkv,
    send_while_stopped,
    slice_tokens,
)
from tilewire import Pipeline, errors

LAYERS = [make_qkv(layer, PAGE_TOKENS + 3) for layer in range(3)]


def append_tokens(client, cache, start, stop, **options):
    steps = Pipeline()
    outputs = [
        steps.attention(
            *slice_tokens(qkv, start, stop), cache=cache, position=start, layer=layer, causal=True, **options
        )
        for layer, qkv in enumerate(LAYERS)
    ]
    return client.pipeline(steps, *outputs)


def assert_outputs_close(outputs, start, stop):
    for out, (q, k, v) in zip(outputs, LAYERS, strict=True):
        assert_attention_close(out, q[:, :, start:stop], k[:, :, :stop], v[:, :, :stop], causal=True)


def test_each_layer_keeps_its_own_tokens_through_appends_rewinds_and_forks(client):
    client.create_cache("c", 2, 16, "float32", layers=3)
    for start, stop in (0, 100), (90, PAGE_TOKENS - 1), *((n, n + 1) for n in range(PAGE_TOKENS - 1, PAGE_TOKENS + 2)):
        assert_outputs_close(append_tokens(client, "c", start, stop), start, stop)
    assert client.fork_cache("fork", "c").items() >= {"layers": 3, "bytes": 2 * 3 * PAGE_TOKENS * 2 * 32 * 4}.items()
    append_tokens(client, "fork", PAGE_TOKENS + 2, PAGE_TOKENS + 3)
    for layer, (_, k, v) in enumerate(LAYERS):
        assert_cache_contents(client, "c", k[:, :, :-1], v[:, :, :-1], layer=layer)
        assert_cache_contents(client, "fork", k, v, layer=layer)


def test_pipelines_over_all_layers_with_one_mask_share_a_batch(stateful_service, client, space):
    lengths = {"a": 4, "b": PAGE_TOKENS}
    for name, length in lengths.items():
        client.create_cache(name, 2, 16, "float32", layers=3)
        append_tokens(client, name, 0, length)
    stateful_service.http.post("/v1/copy", json={"x": [1]})  # The worker counts a batch just after it responds.
    before = stateful_service.read_metric("tilewire_batch_size_count", op="pipeline")
    calls = [
        lambda client, name=name, n=n: append_tokens(client, name, n, n + 1, mask=np.ones(n + 1, bool))
        for name, n in lengths.items()
    ]
    for outputs, length in zip(send_while_stopped(stateful_service, space, calls), lengths.values(), strict=True):
        assert_outputs_close(outputs, length, length + 1)
    stateful_service.http.post("/v1/copy", json={"x": [1]})
    assert stateful_service.read_metric("tilewire_batch_size_count", op="pipeline") == before + 1


@pytest.mark.parametrize(
    ("accesses", "cause"),
    [
        ([(None, 0, 2)], "layer: got None"),
        ([(0, 0, 2)], "lacks layer 1"),
        ([(0, 0, 2), (0, 0, 2)], "lacks layer 1"),
        ([(0, 0, 2), (1, 0, 1)], "lacks layer 1"),
        ([(0, 0, 2), (1, None, None), (1, 0, 2)], "lacks layer 1"),
    ],
)
def test_an_append_that_would_leave_a_layer_unwritten_is_rejected(client, accesses, cause):
    client.create_cache("c", 2, 16, "float32", layers=2)
    steps = Pipeline()
    for layer, position, count in accesses:
        steps.attention(
            *(make_qkv(0, count) if count else make_qkv(0, 1)[:1]), cache="c", position=position, layer=layer
        )
    with pytest.raises(errors.Invalid, match=cause):
        client.pipeline(steps)
    assert client.get_cache("c")["length"] == 0


def test_a_rewind_that_fails_after_its_first_layer_keeps_the_old_tokens(client, http):
    client.create_cache("c", 2, 16, "float32", layers=3)
    append_tokens(client, "c", 0, 9)
    tokens = {name: tensor.tolist() for name, tensor in zip("qkv", make_qkv(9, 4), strict=True)}
    steps = [{"attention": tokens | {"layer": layer}} for layer in range(3)]
    headers = {"X-Request-Id": "fail-second-attention"}
    assert http.post("/v1/pipeline?cache=c&position=2", json={"steps": steps}, headers=headers).status_code == 507
    for layer, (_, k, v) in enumerate(LAYERS):
        assert_cache_contents(client, "c", k[:, :, :9], v[:, :, :9], layer=layer)
