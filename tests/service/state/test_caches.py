import time
from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load, save

from tests.service.state.support import (
    PAGE_TOKENS,
    assert_attention_close,
    assert_cache_contents,
    assert_close,
    compute_reference,
    fill_quota,
    get_error_message,
    make_normal,
    make_qkv,
    read_resident_bytes,
    slice_tokens,
)
from tilewire import Pipeline, Ref, errors

PAGE_BYTES = PAGE_TOKENS * 2 * 32 * 4
TABLE_ENTRY_BYTES = 8


@pytest.mark.parametrize(("dtype", "head_dim"), [(np.float32, 5), (np.float16, 64), (ml_dtypes.bfloat16, 128)])
def test_a_prompt_and_then_single_steps_give_causal_attention(client, dtype, head_dim):
    whole = make_qkv(0, PAGE_TOKENS + 3, head_dim=head_dim, dtype=dtype)
    bounds = [0, 100, *range(PAGE_TOKENS - 2, PAGE_TOKENS + 4)]
    for start, stop in pairwise(bounds):
        out = client.attention(*slice_tokens(whole, start, stop), cache="c", position=start, causal=True)
        assert_attention_close(out, whole[0][:, :, start:stop], *slice_tokens(whole[1:], 0, stop), causal=True)


@pytest.mark.parametrize("head_dim", [128, 127], ids=["aligned", "unaligned"])
def test_one_large_step_appends_to_many_caches(client, http, head_dim):
    whole, names = make_qkv(0, 3, batch=45, heads=3, kv_heads=1, head_dim=head_dim), [f"c{row}" for row in range(45)]
    client.attention(*slice_tokens(whole, 0, 2), cache=names, position=0)
    body = save({name: tensor.copy() for name, tensor in zip("qkv", slice_tokens(whole, 2, 3), strict=True)})
    response = http.post(f"/v1/attention?cache={','.join(names)}&position={','.join('2' * 45)}", content=body)
    assert_close(load(response.content)["out"], compute_reference(*whole)[:, :, 2:])
    assert_cache_contents(client, "c44", whole[1][44:], whole[2][44:])


def test_a_cache_over_plain_http(http):
    made = http.put("/v1/caches/c", json={"kv_heads": 1, "head_dim": 2, "v_head_dim": 1, "dtype": "FP32"}).json()
    metadata = {"name": "c", "kv_heads": 1, "head_dim": 2, "v_head_dim": 1, "dtype": "float32", "ttl_s": None}
    metadata |= {"layers": 1, "k_scale": 1, "v_scale": 1}
    assert made == metadata | {"length": 0, "bytes": 0}
    assert http.post("/v1/attention", json={"q": [[1, 1]], "cache": "c"}).json()["outputs"]["out"]["data"] == [0]
    step = {"q": [[0, 0]], "k": [[1, 2]], "cache": "c"}
    http.post("/v1/attention", json=step | {"v": [[1]], "position": 0})
    response = http.post("/v1/attention?position=1&cache=c", json=step | {"v": [[3]]})
    assert response.json()["outputs"]["out"]["data"] == [2]
    assert http.get("/v1/caches").json() == {"caches": [metadata | {"length": 2, "bytes": 8192}]}
    assert http.delete("/v1/caches/c").json() == {"deleted": "c"}
    assert "no cache 'c'" in get_error_message(http.get("/v1/caches/c"), 404)


def test_tokens_can_be_appended_with_no_queries(client):
    q, k, v = make_qkv(7, PAGE_TOKENS + 1)
    assert client.attention(q[:, :, :0], k, v, cache="c", position=0).shape == (1, 4, 0, 16)
    assert_cache_contents(client, "c", k, v)


def test_a_retry_changes_nothing_and_a_rewind_frees_pages(client):
    first, second = make_qkv(0, 2 * PAGE_TOKENS + 1), make_qkv(1, 1)
    client.attention(*slice_tokens(first, 0, -1), cache="c", position=0)
    tries = [client.attention(*slice_tokens(first, -1, None), cache="c", position=2 * PAGE_TOKENS) for _ in range(2)]
    np.testing.assert_array_equal(*tries)
    assert_cache_contents(client, "c", *first[1:])
    client.attention(*second, cache="c", position=7)
    assert_cache_contents(
        client, "c", *(np.concatenate(pair, 2) for pair in zip(slice_tokens(first[1:], 0, 7), second[1:], strict=True))
    )
    assert client.get_cache("c")["bytes"] == PAGE_BYTES


def test_a_read_with_a_position_sees_that_many_tokens_and_drops_none(client):
    q, k, v = make_qkv(0, PAGE_TOKENS + 9)
    client.attention(q, k, v, cache="c", position=0)
    assert_close(client.attention(q, cache="c", position=5), compute_reference(q, *slice_tokens([k, v], 0, 5)))
    assert_cache_contents(client, "c", k, v)


def test_forks_share_pages_until_one_writes(stateful_service, client):
    before, prompt = read_resident_bytes(stateful_service), make_qkv(0, PAGE_TOKENS + 5)
    client.attention(*prompt, cache="a", position=0)
    for name in "bc":
        assert client.fork_cache(name, "a")["length"] == PAGE_TOKENS + 5
    assert read_resident_bytes(stateful_service) == before + 2 * PAGE_BYTES + 4 * TABLE_ENTRY_BYTES
    steps = make_qkv(1, 1, batch=2)
    client.attention(*steps, cache=["a", "b"], position=PAGE_TOKENS + 5)
    assert read_resident_bytes(stateful_service) == before + 4 * PAGE_BYTES + 2 * TABLE_ENTRY_BYTES
    for row, name in enumerate("ab"):
        assert_cache_contents(client, name, *(np.concatenate([prompt[i], steps[i][row : row + 1]], 2) for i in (1, 2)))
        client.delete_cache(name)
    assert_cache_contents(client, "c", *prompt[1:])
    assert read_resident_bytes(stateful_service) == before + 2 * PAGE_BYTES


def test_what_lies_past_a_short_row_never_reaches_its_result(client):
    poison = [np.full_like(tensor, np.nan) for tensor in make_qkv(0, PAGE_TOKENS)]
    short, long = make_qkv(1, 3), make_qkv(2, 200)
    client.attention(*poison, cache="short", position=0)
    client.attention(*short, cache="short", position=0)
    client.attention(*long, cache="long", position=0)
    q = make_normal(3, 2, 4, 1, 16)
    expected = np.concatenate([compute_reference(q[:1], *short[1:]), compute_reference(q[1:], *long[1:])])
    for extra in {}, {"kv_len": [200, 200]}, {"mask": np.ones(200, bool)}:
        assert_close(client.attention(q, cache=["short", "long"], **extra), expected)


@pytest.mark.parametrize("resident_offsets", [False, True])
def test_prompts_of_unequal_length_go_in_packed(client, resident_offsets):
    prompts = [make_qkv(seed, length) for seed, length in enumerate([3, PAGE_TOKENS + 1, 0, 20])]
    packed = [np.concatenate([prompt[i][0].swapaxes(0, 1) for prompt in prompts]) for i in range(3)]
    offsets = np.cumsum([0, 3, PAGE_TOKENS + 1, 0, 20])
    client.put_tensor("offsets", offsets)
    given = Ref("offsets") if resident_offsets else offsets
    out = client.attention(*packed, cu_seqlens_q=given, cache=list("abcd"), position=0, causal=True)
    for name, prompt, rows in zip("abcd", prompts, np.split(out, offsets[1:-1]), strict=True):
        assert_close(rows.swapaxes(0, 1)[None], compute_reference(*prompt, causal=True))
        assert_cache_contents(client, name, *prompt[1:])


def test_left_padded_prompts_take_a_mask_over_the_whole_cache(client):
    whole = make_qkv(0, 9, batch=2)
    mask = (np.arange(9) >= np.array([[0], [5]]))[:, None, None]
    parts = [
        client.attention(*slice_tokens(whole, a, b), cache=["a", "b"], position=a, mask=mask[..., :b], causal=True)
        for a, b in [(0, 8), (8, 9)]
    ]
    assert_close(np.concatenate(parts, 2), compute_reference(*whole, causal=True, mask=mask))


def test_a_small_request_whose_padded_mask_is_large(client):
    q, k, v = make_qkv(0, 3, heads=1, kv_heads=1, head_dim=1)
    client.attention(q, k, v, cache="c", position=0)
    queries, mask = make_normal(1, 1, 1, 5000, 1), make_normal(2, 5000, 3)
    assert_close(client.attention(queries, cache="c", mask=mask), compute_reference(queries, k, v, bias=mask))


def test_a_cached_step_can_keep_its_output(client):
    whole = make_qkv(0, 4)
    client.put_zeros("all", whole[0].shape, "float32")
    for i in range(4):
        client.attention(*slice_tokens(whole, i, i + 1), cache="c", position=i, out=Ref("all")[:, :, i : i + 1])
    assert_close(client.get_tensor("all"), compute_reference(*whole, causal=True))


def test_an_output_written_over_the_new_keys_does_not_reach_the_cache(client):
    q, k, v = make_qkv(0, 4, heads=2)
    client.put_tensor("k", k)
    client.attention(q, Ref("k"), v, cache="c", position=0, out=Ref("k"))
    assert_close(client.get_tensor("k"), compute_reference(q, k, v))
    assert_cache_contents(client, "c", k, v)


def test_an_append_renews_the_time_to_live(client):
    client.create_cache("brief", 2, 16, "float32", ttl_s=0.1)
    client.create_cache("renewed", 2, 16, "float32", ttl_s=100)
    client.attention(*make_qkv(0, 1), cache="renewed", position=0, ttl_s=1000)
    time.sleep(0.1)
    assert [(cache["name"], cache["ttl_s"] > 100) for cache in client.list_caches()["caches"]] == [("renewed", True)]


def test_a_new_sequence_does_not_inherit_the_deadline_of_the_old_one(client):
    client.create_cache("c", 2, 16, "float32", ttl_s=100)
    client.attention(*make_qkv(0, 3), cache="c", position=0)
    client.attention(*make_qkv(0, 1), cache="c", position=3)
    assert client.get_cache("c")["ttl_s"] > 90, "the first sequence keeps the deadline of its PUT"
    client.attention(*make_qkv(1, 3), cache="c", position=0)
    assert client.get_cache("c")["ttl_s"] is None


def test_the_page_tables_of_forks_count_against_the_quota(stateful_service, client):
    page_count = 64
    client.attention(
        *make_qkv(0, page_count * PAGE_TOKENS, heads=1, kv_heads=1, head_dim=1), cache="c", position=0, window_left=0
    )
    fill_quota(stateful_service, client, free_bytes=3 * page_count * TABLE_ENTRY_BYTES)
    for name in "xyzz":
        client.fork_cache(name, "c")
    with pytest.raises(errors.OutOfMemory):
        client.fork_cache("one too many", "c")


def test_a_failed_append_at_the_end_is_undone_and_needs_no_new_page(stateful_service, client):
    whole, steps = make_qkv(0, 10), Pipeline()
    client.attention(*slice_tokens(whole, 0, 8), cache="c", position=0)
    fill_quota(stateful_service, client)
    for position in 8, 9:
        steps.attention(*slice_tokens(whole, position, position + 1), cache="c", position=position)
    client.pipeline(steps)
    steps.copy([1.0], store_as="over the quota")
    client.attention(*slice_tokens(whole, 8, 8), cache="c", position=8)
    with pytest.raises(errors.OutOfMemory):
        client.pipeline(steps)
    assert_cache_contents(client, "c", *slice_tokens(whole[1:], 0, 8))


def test_at_the_quota_no_cache_of_a_request_grows(stateful_service, client):
    whole = make_qkv(0, PAGE_TOKENS)
    client.attention(*whole, cache="a", position=0)
    client.fork_cache("b", "a")
    fill_quota(stateful_service, client, free_bytes=PAGE_BYTES)
    with pytest.raises(errors.OutOfMemory):
        client.attention(*make_qkv(1, 1, batch=2), cache=["a", "b"], position=[5, PAGE_TOKENS])
    for name in "ab":
        assert_cache_contents(client, name, *whole[1:])
    client.attention(*make_qkv(1, 1), cache="b", position=PAGE_TOKENS)
    client.attention(*make_qkv(2, 1), cache="b", position=PAGE_TOKENS)


ROW = [[[[1, 2]]]]


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        ({"position": 2}, 409, "holds 1 tokens"),
        ({"position": None}, 422, "position: is required"),
        ({"position": -1}, 422, "position.0: got -1"),
        ({"position": [0, 0]}, 422, "got 2 for 1 caches"),
        ({"cache": None}, 422, "given without `cache`"),
        ({"cache": []}, 422, "cache: got []"),
        ({"cache": "other"}, 404, "no cache 'other'"),
        ({"cache": "other", "position": 0, "k": None, "v": None}, 404, "no cache 'other'"),
        ({"cache": ["c", "other"], "position": 0}, 422, "one cache for each sequence"),
        ({"cache": ["c", "c"], "q": ROW * 2, "k": ROW * 2, "v": ROW * 2}, 422, "twice"),
        ({"cache": ["c", "half"], "position": 0, "q": ROW * 2, "k": ROW * 2, "v": ROW * 2}, 422, "two formats"),
        ({"cache": "half", "position": 0}, 422, "float16"),
        ({"layer": 1}, 422, "layer: got 1"),
        ({"layer": 0, "cache": None, "position": None}, 422, "layer: was given without `cache`"),
        ({"k_scale": 0.5}, 422, "only a float8 cache has scales"),
        ({"q": None}, 422, "q: is required"),
        ({"v": None}, 422, "v: is missing"),
        ({"v": [[[[1]]]]}, 422, "v_head_dim 2"),
        ({"mask": [True, True, True]}, 422, "here [1, 1, 1, 2]"),
        ({"q": ROW[0], "k": ROW[0], "v": ROW[0], "cu_seqlens_q": [0, 5]}, 422, "from 0 to the total"),
    ],
)
def test_an_invalid_step_names_the_cause_and_appends_nothing(client, http, fields, status, cause):
    step = {"q": ROW, "k": ROW, "v": ROW, "cache": "c"}
    http.post("/v1/attention", json=step | {"position": 0})
    client.create_cache("half", 1, 2, "float16")
    before = client.list_caches()
    request = {name: value for name, value in (step | {"position": 1} | fields).items() if value is not None}
    assert cause in get_error_message(http.post("/v1/attention", json=request), status)
    assert client.list_caches() == before


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"kv_heads": 1, "head_dim": 8}, 422, "dtype: is required"),
        ({"kv_heads": 1, "head_dim": 8, "dtype": "int8"}, 422, "a cache holds float16"),
        ({"kv_heads": 1, "head_dim": 577, "dtype": "bf16"}, 422, "576"),
        ({"fork": "c", "dtype": "bf16"}, 422, "its source's format"),
        ({"heads": 1, "head_dim": 8, "dtype": "bf16"}, 422, "heads: is no field of this PUT; it takes kv_heads"),
        ({"kv_heads": 1, "head_dim": 8, "dtype": "bf16", "k_scale": 2}, 422, "only a float8 cache"),
        ({"kv_heads": 1, "head_dim": 8, "dtype": "e4m3", "v_scale": 0}, 422, "v_scale: got 0"),
        ({"kv_heads": 1, "head_dim": 8, "dtype": "bf16", "layers": 65}, 422, "--max-steps"),
        ({"fork": "missing"}, 404, "no cache 'missing'"),
    ],
)
def test_an_invalid_cache_is_not_created(http, body, status, cause):
    assert cause in get_error_message(http.put("/v1/caches/c", json=body), status)
    assert http.get("/v1/caches").json() == {"caches": []}
