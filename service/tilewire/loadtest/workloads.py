"""Each operation at a small, a medium and a large size, on random data, with a float64 reference."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewire.client import Client
from tilewire.errors import ServiceError
from tilewire.wire.tensors import NUMPY_DTYPES
from tilewire_kernels.specs.dtypes import DType

Array = NDArray[Any]

_CACHED_TOKENS, _DECODED_TOKENS = 1024, 256


@dataclass(frozen=True)
class Workload:
    operation: str
    size: str
    dtype: DType
    shapes: dict[str, tuple[int, ...]]
    reference: Callable[..., Array]
    """Computes `out` from the inputs."""
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.operation} {self.size}"

    def make_inputs(self) -> dict[str, Array]:
        draw_normal, dtype = np.random.default_rng(0).standard_normal, NUMPY_DTYPES[self.dtype]
        return {name: draw_normal(shape, np.float32).astype(dtype, copy=False) for name, shape in self.shapes.items()}

    def compute_expected(self, inputs: dict[str, Array]) -> Array:
        return self.reference(**{name: array.astype(np.float64) for name, array in inputs.items()})

    def is_close(self, out: Array, expected: Array) -> bool:
        tolerance = 1e-2 if self.dtype == DType.BFLOAT16 else 1e-5
        return out.shape == expected.shape and bool(
            np.linalg.norm(out.astype(np.float64) - expected) <= tolerance * np.linalg.norm(expected)
        )

    def count_request_bytes(self, inputs: dict[str, Array]) -> int:
        return sum(array.nbytes for array in inputs.values())

    @contextmanager
    def open_request_loop(self, client: Client, inputs: dict[str, Array]) -> Iterator[Callable[[], Any]]:
        """Yield the call that one client repeats. Only its first result matches `compute_expected`."""
        yield partial(getattr(client, self.operation), **inputs, **self.options)


class DecodeWorkload(Workload):
    """One decode step per request against a KV cache. Each client uses its own space."""

    def count_request_bytes(self, inputs: dict[str, Array]) -> int:
        return sum(array[:, :, -1].nbytes for array in inputs.values())

    @contextmanager
    def open_request_loop(self, client: Client, inputs: dict[str, Array]) -> Iterator[Callable[[], Any]]:
        space_client = client.in_space(f"bench-{secrets.token_hex(8)}")
        q, k, v = (inputs[name][:, :, -1:].copy() for name in "qkv")
        # The TTL frees the cache if this process is killed.
        space_client.attention(
            q, inputs["k"][:, :, :-1], inputs["v"][:, :, :-1], cache="bench", position=0, ttl_s=86_400
        )
        positions = cycle(range(_CACHED_TOKENS, _CACHED_TOKENS + _DECODED_TOKENS))
        try:
            yield lambda: space_client.attention(q, k, v, cache="bench", position=next(positions))
        finally:
            with suppress(ServiceError):
                space_client.delete_cache("bench")


def _compute_softmax(scores: Array, axis: int) -> Array:
    weights: Array = np.exp(scores - scores.max(axis, keepdims=True))
    weights /= weights.sum(axis, keepdims=True)
    return weights


def _compute_attention(q: Array, k: Array, v: Array) -> Array:
    """Causal attention, with the last query aligned to the last key."""
    k, v = (np.repeat(array, q.shape[1] // k.shape[1], axis=1) for array in (k, v))
    scores = q @ k.mT / np.sqrt(q.shape[-1])
    visible = np.tri(q.shape[2], k.shape[2], k.shape[2] - q.shape[2], bool)
    return np.asarray(_compute_softmax(np.where(visible, scores, -np.inf), -1) @ v)


def _compute_merge(parts: Array, lse: Array) -> Array:
    return np.asarray((_compute_softmax(lse, 0)[..., None] * parts).sum(0))


_MATRIX_SHAPES = {"4 KiB": (4, 256), "1 MiB": (256, 1024), "64 MiB": (4096, 4096)}
_PROMPT_SHAPES = {"16 tokens": (1, 1, 16, 64), "256 tokens": (1, 8, 256, 128), "2 x 1024 tokens": (2, 8, 1024, 128)}
_SHARD_SHAPES = {"4 KiB": (2, 8, 64), "1 MiB": (4, 512, 128), "64 MiB": (8, 16384, 128)}
_KV_SHAPE = (1, 8, _CACHED_TOKENS + 1, 128)
_F32, _BF16 = DType.FLOAT32, DType.BFLOAT16

WORKLOADS = [
    *(Workload("copy", size, _F32, {"x": x}, lambda x: x) for size, x in _MATRIX_SHAPES.items()),
    *(Workload("reduce", size, _F32, {"x": x}, lambda x: x.sum(1), {"dims": 1}) for size, x in _MATRIX_SHAPES.items()),
    *(
        Workload("matmul", f"{size} square", _BF16, dict.fromkeys("ab", (size, size)), lambda a, b: a @ b)
        for size in (32, 512, 2048)
    ),
    *(
        Workload("attention", size, _BF16, dict.fromkeys("qkv", shape), _compute_attention, {"causal": True})
        for size, shape in _PROMPT_SHAPES.items()
    ),
    DecodeWorkload(
        "attention", "decode step", _BF16, {"q": (1, 32, 1, 128), "k": _KV_SHAPE, "v": _KV_SHAPE}, _compute_attention
    ),
    *(
        Workload("merge", size, _F32, {"parts": parts, "lse": parts[:-1]}, _compute_merge)
        for size, parts in _SHARD_SHAPES.items()
    ),
]
