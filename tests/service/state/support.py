"""Helpers for the tests of resident state."""

import asyncio
import os
import signal

import numpy as np
import torch

import tilewire

QUOTA_BYTES = 64 << 20
PAGE_TOKENS = 256


def make_normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def make_qkv(seed, length, batch=1, heads=4, kv_heads=2, head_dim=16, dtype=np.float32):
    """Return q, k and v, each [B, H, L, D]. A query resembles its own key, so that token matters to its result."""
    q, k, v = (
        make_normal([seed, i], batch, count, length, head_dim) for i, count in enumerate((heads, kv_heads, kv_heads))
    )
    return [tensor.astype(dtype) for tensor in (q + k.repeat(heads // kv_heads, 1) / 2, k, v)]


def slice_tokens(tensors, start, stop):
    return [tensor[:, :, start:stop] for tensor in tensors]


def compute_reference(q, k, v, causal=False, mask=True, bias=0.0, sinks=-np.inf, dtype=torch.float64):
    """Attention in plain PyTorch, with the last query at the last key. `bias` is added to the scores."""
    q, k, v = (torch.tensor(np.asarray(tensor, np.float64)).to(dtype) for tensor in (q, k, v))
    k, v = (tensor.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for tensor in (k, v))
    q_len, kv_len = q.shape[-2], k.shape[-2]
    visible = torch.tensor(mask & np.tri(q_len, kv_len, kv_len - q_len if causal else kv_len, dtype=bool))
    scores = (q @ k.mT / q.shape[-1] ** 0.5 + torch.tensor(bias, dtype=dtype)).masked_fill(~visible, -torch.inf)
    sink_scores = torch.tensor(sinks, dtype=dtype).reshape(-1, 1, 1).expand(*scores.shape[:-1], 1)
    return (torch.cat([scores, sink_scores], -1).softmax(-1)[..., :-1].nan_to_num() @ v).double().numpy()


def assert_close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, atol=tolerance, rtol=tolerance)


def assert_attention_close(actual, q, k, v, **options):
    """The error is at most twice that of plain PyTorch in the same dtype, plus one rounding of the largest value."""
    dtype, expected = getattr(torch, q.dtype.name), compute_reference(q, k, v, **options)
    baseline_error = np.abs(compute_reference(q, k, v, dtype=dtype, **options) - expected).max()
    floor = torch.finfo(dtype).eps * (8 if dtype == torch.float32 else 1) * np.abs(expected).max()
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, rtol=0, atol=2 * baseline_error + floor)


def assert_cache_contents(client, cache, k, v, **options):
    """The cache has exactly these tokens. Each key serves as a query too, so each one affects the result."""
    assert client.get_cache(cache)["length"] == k.shape[2]
    assert_close(client.attention(k, cache=cache, causal=True, **options), compute_reference(k, k, v, causal=True))


def read_resident_bytes(service, **labels):
    return service.read_metric("tilewire_resident_bytes", **labels)


def fill_quota(service, client, free_bytes=0):
    client.put_zeros("filler", [QUOTA_BYTES - int(read_resident_bytes(service)) - free_bytes], "uint8")


def get_error_message(response, status):
    assert response.status_code == status, response.text
    return response.json()["error"]


def send_while_stopped(service, space, calls, timed_out_indices=(), delay_s=0):
    """Queue each `call(client)` in order while the worker is stopped, and return their results or errors.

    The worker resumes once the calls in `timed_out_indices` have failed, and `delay_s` more seconds have passed.
    """

    async def send_calls():
        # A client for each call, and so a new connection, which any HTTP process may accept.
        clients = [tilewire.AsyncClient(service.url, space=space, retries=0) for _ in calls]
        tasks, pid = [], service.list_workers()[0]["pid"]
        os.kill(pid, signal.SIGSTOP)
        try:
            for call, client in zip(calls, clients, strict=True):
                queued_count = service.list_workers()[0]["queued"]
                tasks.append(asyncio.create_task(call(client)))
                while service.list_workers()[0]["queued"] == queued_count and not tasks[-1].done():
                    await asyncio.sleep(0.001)
            await asyncio.gather(*(tasks[index] for index in timed_out_indices), return_exceptions=True)
            await asyncio.sleep(delay_s)
        finally:
            os.kill(pid, signal.SIGCONT)
        results = await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(client.close() for client in clients))
        return results

    calls = list(calls)
    return asyncio.run(send_calls())
