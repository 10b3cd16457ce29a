"""Requests that wait in a worker's queue together: which of them share a batch, and in what order they run."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

from tests.service.state.support import (
    PAGE_TOKENS,
    assert_attention_close,
    assert_cache_contents,
    assert_close,
    compute_reference,
    fill_quota,
    make_normal,
    make_qkv,
    send_while_stopped,
    slice_tokens,
)
from tilewire import Pipeline, Ref, errors


@pytest.fixture
def send_batched(stateful_service, space):
    """Like `send_while_stopped`, and also returns how many batches of attention the calls took."""

    def count_batches():
        stateful_service.http.post("/v1/copy", json={"x": [1]})  # The worker counts a batch just after it responds.
        return stateful_service.read_metric("tilewire_batch_size_count", op="attention")

    def send_calls(calls, timed_out_indices=()):
        before = count_batches()
        return send_while_stopped(stateful_service, space, calls, timed_out_indices), count_batches() - before

    return send_calls


def prefill_cache(client, name, seed, length, **qkv_options):
    """Create a cache of `length` tokens. Return its next step, and the q, k and v whose attention that step gives."""
    q, k, v = make_qkv(seed, length + 1, **qkv_options)
    client.attention(*slice_tokens([q, k, v], 0, length), cache=name, position=0)
    return slice_tokens([q, k, v], length, None), (q[:, :, length:], k, v)


def make_step_call(step, name, position, **options):
    return lambda client: client.attention(*step, cache=name, position=position, **options)


@pytest.mark.parametrize(("dtype", "head_dim"), [(np.float32, 3), (ml_dtypes.bfloat16, 128)])
def test_steps_of_different_clients_run_as_one_batch(client, space, send_batched, dtype, head_dim):
    lengths = [0, 1, 30, PAGE_TOKENS - 1, PAGE_TOKENS, 3 * PAGE_TOKENS + 7]
    clients = [client.in_space(f"{space}-{length}") for length in lengths]
    cases = [
        prefill_cache(own, "c", n, n, dtype=dtype, head_dim=head_dim) for own, n in zip(clients, lengths, strict=True)
    ]
    results, batch_count = send_batched(
        lambda client, step=step, n=n: make_step_call(step, "c", n, return_lse=True)(client.in_space(f"{space}-{n}"))
        for (step, _), n in zip(cases, lengths, strict=True)
    )
    assert batch_count == 1
    for own, length, (_, (q, k, v)), result in zip(clients, lengths, cases, results, strict=True):
        assert_attention_close(result.out, q, k, v)
        scores = q.astype(float) @ k.astype(float).repeat(2, 1).swapaxes(2, 3) / np.sqrt(head_dim)
        assert_close(result.lse, np.log(np.exp(scores).sum(-1)), 1e-5 if dtype == np.float32 else 1e-3)
        assert own.get_cache("c")["length"] == length + 1
        own.delete_cache("c")


@pytest.mark.parametrize("length", [30, PAGE_TOKENS, 3 * PAGE_TOKENS + 7])
def test_the_tolerance_rejects_a_dropped_token(length):
    q, k, v = make_qkv(length, length + 1, head_dim=128, dtype=ml_dtypes.bfloat16)
    without_last = compute_reference(q[:, :, length:], *slice_tokens([k, v], 0, length))
    with pytest.raises(AssertionError):
        assert_attention_close(without_last, q[:, :, length:], k, v)


def test_a_batch_is_padded_to_its_bucket(client, send_batched):
    cases = [prefill_cache(client, str(length), length, length) for length in range(19)]
    for _ in range(3):
        results, batch_count = send_batched(make_step_call(step, str(n), n) for n, (step, _) in enumerate(cases))
        assert batch_count == 1
        for result, (_, qkv) in zip(results, cases, strict=True):
            assert_attention_close(result, *qkv)


@pytest.mark.parametrize("mask_dtype", [bool, np.float32])
@pytest.mark.parametrize("mask_shape", [(), (2, 1, 1), (4, 1)])
def test_steps_with_masks_of_different_lengths_share_a_batch(client, send_batched, mask_dtype, mask_shape):
    lengths, calls, references = [3, PAGE_TOKENS + 4, 40], [], []
    for length in lengths:
        names, (q, k, v) = [f"{length}a", f"{length}b"], make_qkv(length, length + 1, batch=2)
        client.attention(*slice_tokens([q, k, v], 0, length), cache=names, position=0)
        noise = make_normal(length, *mask_shape, length + 1)
        mask = noise > 0 if mask_dtype is bool else noise
        calls.append(make_step_call(slice_tokens([q, k, v], length, None), names, length, mask=mask))
        references.append(compute_reference(q[:, :, length:], k, v, **{"mask" if mask_dtype is bool else "bias": mask}))
    results, batch_count = send_batched(calls)
    assert batch_count == 1
    for result, expected in zip(results, references, strict=True):
        assert_close(result, expected)


@pytest.mark.parametrize("resident", [False, True])
def test_steps_share_a_batch_only_if_their_sinks_and_slopes_are_equal(client, send_batched, resident):
    values = {"first": make_normal(1, 4), "second": make_normal(2, 4)}
    for name, value in values.items():
        client.put_tensor(name, value)
    calls, references = [], []
    for length, name in (5, "first"), (6, "second"), (PAGE_TOKENS, "first"), (8, "second"):
        step, qkv = prefill_cache(client, str(length), length, length)
        per_head = Ref(name) if resident else values[name]
        calls.append(make_step_call(step, str(length), length, sinks=per_head, alibi_slopes=np.float32([0.5] * 4)))
        references.append(compute_reference(*qkv, bias=-0.5 * np.arange(length, -1, -1), sinks=values[name]))
    results, batch_count = send_batched(calls)
    assert batch_count == 2
    for result, expected in zip(results, references, strict=True):
        assert_close(result, expected)


def test_a_batch_fits_the_staging_memory_whichever_of_its_tables_is_wide(client, send_batched):
    q, k, v = make_qkv(0, 30_000, heads=1, kv_heads=1, head_dim=4)
    lengths, queries, mask = {"long": 30_000, "short": 5}, q[:, :, :15], np.zeros((15, 1), np.float32)
    for name, length in lengths.items():
        client.attention(q[:, :, :0], k[:, :, :length], v[:, :, :length], cache=name, position=0)

    def attend_to_both(names, client):
        steps = Pipeline()
        return client.pipeline(steps, *[steps.attention(queries, cache=name, mask=mask.copy()) for name in names])

    orders = ["long", "short"], ["short", "long"]
    results, _ = send_batched(partial(attend_to_both, names) for names in orders)
    for names, outputs in zip(orders, results, strict=True):
        for name, out in zip(names, outputs, strict=True):
            assert_close(out, compute_reference(queries, *slice_tokens([k, v], 0, lengths[name])))


def test_each_step_of_a_batch_has_its_own_kv_len(client, send_batched):
    q, k, v = make_qkv(0, 9)
    client.attention(q, k, v, cache="c", position=0)
    results, batch_count = send_batched(make_step_call([q], "c", None, kv_len=np.array([n])) for n in (2, 10, 7))
    assert (batch_count, type(results[1])) == (1, errors.Invalid)
    for kv_len, result in (2, results[0]), (7, results[2]):
        assert_close(result, compute_reference(q, *slice_tokens([k, v], 0, kv_len)))


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("rank", [2, 3, 4])
def test_reads_of_any_rank_and_layout_share_a_batch(client, send_batched, layout, rank):
    q, k, v = make_qkv(0, 6, heads=1 if rank == 2 else 2, kv_heads=1)
    client.attention(q, k, v, cache="c", position=0)

    def to_layout(tensor):
        tensor = tensor.swapaxes(1, 2) if layout == "bshd" and rank > 2 else tensor
        return tensor.reshape(tensor.shape[-rank:])

    queries = np.split(q, 2, 2)
    results, batch_count = send_batched(make_step_call([to_layout(part)], "c", None, layout=layout) for part in queries)
    assert batch_count == 1
    for part, result in zip(queries, results, strict=True):
        assert_close(result, to_layout(compute_reference(part, k, v)))


def test_a_bad_step_fails_alone(stateful_service, client, send_batched):
    lengths = {"first": PAGE_TOKENS, "good": 5, "nan": 5, "past": 5, "late": 5, "last": 9}
    cases = {name: prefill_cache(client, name, seed, length) for seed, (name, length) in enumerate(lengths.items())}
    fill_quota(stateful_service, client)
    step = cases["good"][0]
    results, batch_count = send_batched(
        [
            make_step_call(step, "first", PAGE_TOKENS),
            make_step_call(step, "good", 5),
            make_step_call([tensor * np.nan for tensor in step], "nan", 5),
            make_step_call(step, "past", 6),
            make_step_call(step, "missing", 5),
            make_step_call([tensor[..., :8] for tensor in step], "past", 5),
            make_step_call(step, "late", 5, timeout_s=0.01),
            make_step_call(cases["last"][0], "last", 9),
        ],
        timed_out_indices=[6],
    )
    full, good, nan, *rejected, last = results
    assert [type(error) for error in (full, *rejected)] == [
        errors.OutOfMemory,
        errors.Conflict,
        errors.NotFound,
        errors.Invalid,
        errors.TimedOut,
    ]
    assert batch_count == 1
    assert np.isnan(nan).all()
    assert_attention_close(good, *cases["good"][1])
    assert_attention_close(last, *cases["last"][1])
    grown = {cache["name"] for cache in client.list_caches()["caches"] if cache["length"] > lengths[cache["name"]]}
    assert grown == {"good", "nan", "last"}


def test_other_options_and_a_second_append_to_one_cache_run_in_separate_batches(client, send_batched):
    (a, qkv_a), (b, _) = prefill_cache(client, "a", 0, 7), prefill_cache(client, "b", 1, 7)
    calls = [make_step_call(a, "a", 7), make_step_call(a, "a", 7), make_step_call(b, "b", 7, window_left=0)]
    (first, second, windowed), batch_count = send_batched(calls)
    assert batch_count == 3
    assert_attention_close(first, *qkv_a)
    assert_attention_close(second, *qkv_a)
    assert_close(windowed, b[2].repeat(2, 1))


def test_forks_that_append_in_one_batch_diverge(client, send_batched):
    prompt, steps = make_qkv(0, 10), {name: make_qkv(ord(name), 1) for name in "abc"}
    client.attention(*prompt, cache="a", position=0)
    for name in "bc":
        client.fork_cache(name, "a")
    positions = {"a": 10, "b": 4, "c": 8}
    _, batch_count = send_batched(make_step_call(steps[name], name, positions[name]) for name in "abc")
    assert batch_count == 1
    for name, kept in positions.items():
        assert_cache_contents(
            client, name, *(np.concatenate([prompt[i][:, :, :kept], steps[name][i]], 2) for i in (1, 2))
        )


@pytest.mark.parametrize("prompt_length", [5, 3000], ids=["small response", "resubmitted for a larger response"])
def test_a_step_does_not_overtake_its_own_prompt(client, send_batched, prompt_length):
    step_a, qkv_a = prefill_cache(client, "a", 0, 7)
    prefill_cache(client, "b", 1, prompt_length)
    q, k, v = make_qkv(2, prompt_length + 1)
    for name, tensor in zip("qkv", slice_tokens([q, k, v], 0, prompt_length), strict=True):
        client.put_tensor(name, tensor)
    (first, _, third), _ = send_batched(
        [
            make_step_call(step_a, "a", 7),
            make_step_call([Ref("q"), Ref("k"), Ref("v")], "b", 0),
            make_step_call(slice_tokens([q, k, v], prompt_length, None), "b", prompt_length),
        ]
    )
    assert_attention_close(first, *qkv_a)
    assert_attention_close(third, q[:, :, prompt_length:], k, v)
    assert client.get_cache("b")["length"] == prompt_length + 1


def test_a_step_does_not_overtake_a_fork_or_a_deletion_of_its_cache(client, send_batched):
    steps = {name: prefill_cache(client, name, 0, 7)[0] for name in "abc"}
    results, _ = send_batched(
        [
            make_step_call(steps["a"], "a", 7),
            lambda client: client.fork_cache("fork", "b"),
            lambda client: client.delete_cache("c"),
            make_step_call(steps["b"], "b", 7),
            make_step_call(steps["c"], "c", 7),
        ]
    )
    assert (results[1]["length"], type(results[4])) == (7, errors.NotFound)


def test_requests_through_different_http_processes_run_in_arrival_order(client, send_batched):
    client.put_tensor("x", np.zeros(1 << 16, np.float32))
    calls = []
    for value in range(1, 7):
        calls.append(lambda client: client.get_tensor("x"))  # Larger than the first response block.
        calls.append(lambda client, value=value: client.put_tensor("x", np.full(1 << 16, value, np.float32)))
    results, _ = send_batched(calls)
    assert [result[0] for result in results[::2]] == list(range(6))


def test_time_in_the_queue_does_not_count_against_ttl(stateful_service, client, space):
    step, qkv = prefill_cache(client, "c", 0, 7)
    client.attention(*step, cache="c", position=7, ttl_s=1.5)
    [result] = send_while_stopped(stateful_service, space, [make_step_call(step, "c", 7, ttl_s=100)], delay_s=1.6)
    assert_attention_close(result, *qkv)
    assert client.get_cache("c")["ttl_s"] > 90
