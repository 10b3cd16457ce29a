"""Workloads on resident state, each with a check of its result.

This module uses only the public client, so that `compare_checkouts` can also run it with another release's client.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.state_client import HEAD_DIM, KV_HEAD_COUNT, Decoder, make_qkv
from tilewire import Client, Pipeline, Ref

CLIENT_COUNT = 64
CHAIN_STEP_COUNT = 60
_EMBEDDING_DIM, _QUERY_TOKEN_COUNT, _TOP_K = 128, 32, 10
_UPLOAD_ROW_COUNT = 1 << 18


def scale_size(size: int, device: torch.device) -> int:
    """Return `size` on a GPU, and a 256th of it on the CPU."""
    return size // 256 if device.type == "cpu" else size


def check_relative_error(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    error = (actual.to(expected).flatten() - expected.flatten()).norm() / expected.norm()
    assert error < tolerance, f"the relative error is {error:.3g}, and the tolerance is {tolerance}"


class CacheFactory:
    """Creates KV caches on the device, each from a different slice of one resident sequence of random tokens."""

    def __init__(self, client: Client, device: torch.device) -> None:
        self._client, self._device = client, device
        shape = (1, KV_HEAD_COUNT, scale_size(32_768, device) + 1024, HEAD_DIM)
        self._tokens = {name: torch.randn(shape, device=device).bfloat16() for name in "kv"}
        self._prompt_slices: dict[str, slice] = {}
        for name, tensor in self._tokens.items():
            client.put_tensor(name, tensor)

    def create_caches(self, kv_len: int, cache_count: int = 1) -> list[str]:
        """Create `cache_count` caches of `kv_len` tokens, and return their names."""
        names, steps, q = [], Pipeline(), make_qkv()["q"]
        for index in range(len(self._prompt_slices), len(self._prompt_slices) + cache_count):
            names.append(name := f"c{index}")
            prompt = self._prompt_slices[name] = slice(index, index + kv_len)
            steps.attention(q, Ref("k")[:, :, prompt], Ref("v")[:, :, prompt], cache=name, position=0)
        self._client.pipeline(steps)
        return names

    def get_full_qkv(self, decoder: Decoder, row: int = 0) -> list[Tensor]:
        """Return the q of the decoder's last step, and all keys and values in the cache of batch row `row`."""
        q, k, v = (tensor[row : row + 1].to(self._device) for tensor in decoder.qkv.values())
        prompt = [tensor[:, :, self._prompt_slices[decoder.cache_names[row]]] for tensor in self._tokens.values()]
        appended = [tensor.expand(-1, -1, decoder.position - prompt[0].shape[2], -1) for tensor in (k, v)]
        return [q, *(torch.cat(parts, 2) for parts in zip(prompt, appended, strict=True))]

    def check_step(self, decoder: Decoder) -> None:
        """Run one step, and compare its first and last batch rows with a float64 reference."""
        out = decoder.fetch_output()
        for row in {0, len(decoder.cache_names) - 1}:
            q, k, v = (tensor.double() for tensor in self.get_full_qkv(decoder, row))
            expected = (q.view(1, KV_HEAD_COUNT, -1, HEAD_DIM) @ k.mT / HEAD_DIM**0.5).softmax(-1) @ v
            check_relative_error(out[row], expected, 1e-2)

    def delete_caches(self) -> None:
        while self._prompt_slices:
            self._client.delete_cache(self._prompt_slices.popitem()[0])


class PipelineWorkload(NamedTuple):
    title: str
    steps: Pipeline
    baselines: dict[str, Callable[[], object]]
    """The same computation in eager PyTorch, from an input on the host to a result on the host."""
    check_result: Callable[[], None]
    tensor_names: Sequence[str]
    """The resident tensors to delete afterwards."""


def prepare_search(client: Client, device: torch.device, document_count: int = 100_000) -> PipelineWorkload:
    """Upload a corpus for late-interaction search. Each document has 20 to 120 tokens."""
    document_count = scale_size(document_count, device)
    lengths = torch.randint(20, 121, (document_count,), device=device)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    corpus = torch.randn(int(offsets[-1]), _EMBEDDING_DIM, dtype=torch.bfloat16, device=device)
    query = torch.randn(_EMBEDDING_DIM, _QUERY_TOKEN_COUNT).bfloat16()
    client.put_tensor("offsets", offsets)
    client.put_zeros("corpus", corpus.shape, "bfloat16")
    for start in range(0, len(corpus), _UPLOAD_ROW_COUNT):
        rows = slice(start, start + _UPLOAD_ROW_COUNT)
        client.copy(corpus[rows], out=Ref("corpus")[rows])

    steps = Pipeline()
    max_scores = steps.reduce(steps.matmul(Ref("corpus"), query), "max", 0, segments=Ref("offsets"))
    steps.reduce(steps.reduce(max_scores, "sum", 1, out_dtype="float32"), "topk", 0, k=_TOP_K)
    document_indices = torch.repeat_interleave(lengths)[:, None].expand(-1, _QUERY_TOKEN_COUNT)

    def select_top_k(max_scores: Tensor) -> list[Tensor]:
        return [result.cpu() for result in max_scores.sum(1, dtype=torch.float32).topk(_TOP_K)]

    def search_with_segment_reduce() -> list[Tensor]:
        return select_top_k(torch.segment_reduce(corpus @ query.to(device), "max", offsets=offsets, unsafe=True))

    def search_with_scatter_reduce() -> list[Tensor]:
        scores = corpus @ query.to(device)
        max_scores = scores.new_full((document_count, _QUERY_TOKEN_COUNT), -torch.inf)
        return select_top_k(max_scores.scatter_reduce_(0, document_indices, scores, "amax"))

    def check_result() -> None:
        torch.testing.assert_close(client.pipeline(steps).out, search_with_segment_reduce()[0], rtol=1e-3, atol=0)

    baselines = {
        "eager PyTorch, segment_reduce": search_with_segment_reduce,
        "eager PyTorch, scatter_reduce": search_with_scatter_reduce,
    }
    title = f"Search of {document_count} documents"
    return PipelineWorkload(title, steps, baselines, check_result, ["corpus", "offsets"])


def prepare_matmul_chain(client: Client, device: torch.device) -> PipelineWorkload:
    """Upload 60 matrices for a chain of small products. They are orthogonal, so the norm of x stays constant."""
    matrices = torch.linalg.qr(torch.randn(CHAIN_STEP_COUNT, 256, 256)).Q.bfloat16().contiguous()
    names = [f"matrix{index}" for index in range(CHAIN_STEP_COUNT)]
    for name, matrix in zip(names, matrices, strict=True):
        client.put_tensor(name, matrix)
    device_matrices, x = matrices.to(device).unbind(), torch.randn(16, 256).bfloat16()

    def build_pipeline(x: Tensor) -> Pipeline:
        steps = Pipeline()
        reduce(steps.matmul, map(Ref, names), x)
        return steps

    def check_result() -> None:
        # Each check sends a new x, so a stale result fails. Rounding to bfloat16 60 times gives an error of 0.013.
        new_x = torch.randn_like(x)
        expected = reduce(torch.matmul, matrices.double(), new_x.double())
        check_relative_error(client.pipeline(build_pipeline(new_x)), expected, 0.026)

    baselines = {"eager PyTorch": lambda: reduce(torch.matmul, device_matrices, x.to(device)).cpu()}
    title = f"A repeated {CHAIN_STEP_COUNT}-step pipeline of small products"
    return PipelineWorkload(title, build_pipeline(x), baselines, check_result, names)
