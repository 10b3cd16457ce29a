"""Shards one long context over several services. Each attends to its shard, and one merges the partial results.

tilewire serve --port 8000 & tilewire serve --port 8001 &
python examples/shard_context.py [URL ...]
"""

import asyncio
import sys

import numpy as np

import tilewire

CACHE_NAME = "long context"


async def store_shards(clients, k, v):
    """Append one shard of k and v, each [1, heads, tokens, head_dim], to each service. An empty q only appends."""
    shards = zip(clients, np.array_split(k, len(clients), 2), np.array_split(v, len(clients), 2), strict=True)
    await asyncio.gather(
        *(client.attention(k[:, :, :0], k, v, cache=CACHE_NAME, position=0) for client, k, v in shards)
    )


async def attend_to_shards(clients, q):
    """Return attention over all shards. Only q and each shard's output and log-sum-exp cross the network."""
    requests = (client.attention(q, cache=CACHE_NAME, return_lse=True, out_dtype="float32") for client in clients)
    parts, lse = zip(*await asyncio.gather(*requests), strict=True)
    return (await clients[0].merge(np.stack(parts), np.stack(lse), out_dtype=q.dtype)).out


async def compute_sharded_attention(urls, q, k, v):
    clients = [tilewire.AsyncClient(url, space="shard-context") for url in urls]
    await store_shards(clients, k, v)
    try:
        return await attend_to_shards(clients, q)
    finally:
        for client in clients:
            await client.delete_cache(CACHE_NAME)
            await client.close()


def make_sample_qkv(token_count=32_769):
    """Return q, k and v, where q is the sum of one key near each end of the context."""
    k, v = np.random.default_rng(0).standard_normal((2, 1, 2, token_count, 64), np.float32)
    return (k[:, :, 5:6] + k[:, :, -5:-4]).repeat(4, 1), k, v


def main(*urls):
    out = asyncio.run(
        compute_sharded_attention(urls or ["http://127.0.0.1:8000", "http://127.0.0.1:8001"], *make_sample_qkv())
    )
    print(f"merged an output of shape {out.shape}, which starts with {out.ravel()[:4]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
