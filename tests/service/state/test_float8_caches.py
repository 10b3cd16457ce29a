"""The scales of a float8 cache belong to the cache."""

import ml_dtypes
import numpy as np
import pytest

from tests.service.state.support import assert_attention_close, make_qkv, send_while_stopped, slice_tokens
from tilewire import errors

SCALES = {"k_scale": 0.02, "v_scale": 0.03125}
QKV = make_qkv(0, 40, head_dim=64, dtype=np.float16)


def quantize_qkv(k_scale=1.0, v_scale=1.0):
    """Return q, and the k and v that a cache with these scales holds."""
    q, *kv = QKV
    stored = [
        (x.astype(np.float32) / np.float32(scale)).astype(ml_dtypes.float8_e4m3fn)
        for x, scale in zip(kv, (k_scale, v_scale), strict=True)
    ]
    return q, stored[0].astype(float) * k_scale, stored[1].astype(float) * v_scale


@pytest.mark.parametrize("scales_in_put", [False, True])
def test_later_steps_and_forks_use_the_scales_of_the_cache(client, scales_in_put):
    client.create_cache("c", 2, 64, "float8_e4m3fn", **(SCALES if scales_in_put else {}))
    client.attention(*slice_tokens(QKV, 0, 20), cache="c", position=0, **({} if scales_in_put else SCALES))
    client.attention(*slice_tokens(QKV, 20, 30), cache="c", position=20, **SCALES)
    client.attention(*slice_tokens(QKV, 30, 40), cache="c", position=30)
    assert client.fork_cache("fork", "c").items() >= SCALES.items()
    for name in "c", "fork":
        assert_attention_close(client.attention(QKV[0], cache=name), *quantize_qkv(**SCALES))


def test_other_scales_are_rejected_until_a_new_sequence_starts(client):
    client.create_cache("c", 2, 64, "float8_e4m3fn")
    client.attention(*QKV, cache="c", position=0, **SCALES)
    for tensors, position in (QKV[:1], None), (QKV, 5):
        with pytest.raises(errors.Conflict, match=r"k_scale: got 1\.0, .* stored with 0\.02"):
            client.attention(*tensors, cache="c", position=position, k_scale=1.0)
    assert_attention_close(client.attention(*QKV, cache="c", position=0, v_scale=0.5), *quantize_qkv(v_scale=0.5))
    assert_attention_close(client.attention(*QKV, cache="c", position=0), *quantize_qkv())


def test_scales_do_not_create_a_cache_that_has_expired(client):
    with pytest.raises(errors.Invalid, match=r"k_scale: .* expired"):
        client.attention(*QKV, cache="c", position=0, k_scale=0.02)
    assert client.list_caches() == {"caches": []}


def test_caches_with_different_scales_do_not_share_a_launch(stateful_service, client, space):
    scales = {"a": SCALES, "b": {"k_scale": 0.5}}
    for name in scales:
        client.create_cache(name, 2, 64, "float8_e4m3fn", **scales[name])
    calls = [lambda client, name=name: client.attention(*QKV, cache=name, position=0) for name in scales]
    for name, result in zip(scales, send_while_stopped(stateful_service, space, calls), strict=True):
        assert_attention_close(result, *quantize_qkv(**scales[name]))
    with pytest.raises(errors.Invalid, match="two formats"):
        client.attention(QKV[0].repeat(2, 0), cache=["a", "b"])
