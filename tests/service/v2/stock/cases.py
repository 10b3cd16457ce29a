"""One call of each operation, with its float64 reference result, for the scripts beside this file."""

import numpy as np


def compute_softmax(scores, axis):
    weights = np.exp(scores - scores.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def list_cases():
    """Each case is (model, inputs, parameters, expected outputs)."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 5, 8)).astype(np.float32)
    q64, k64, v64 = (array.astype(np.float64) for array in (q, k, v))
    scores = np.where(np.tri(5, dtype=bool), q64 @ k64.mT / 8**0.5, -np.inf)
    attended = {"out": compute_softmax(scores, -1) @ v64, "lse": np.log(np.exp(scores).sum(-1))}
    lse = k64[..., 0]
    merged = {"out": (compute_softmax(lse, 0)[..., None] * q64).sum(0), "lse": np.log(np.exp(lse).sum(0))}
    statistics = {"mean": q64.mean((0, 2)), "var": q64.var((0, 2), ddof=1)}
    return [
        ("attention", {"q": q, "k": k, "v": v}, {"causal": True, "return_lse": True}, attended),
        ("merge", {"parts": q, "lse": k[..., 0].copy()}, {}, merged),
        ("reduce", {"x": q}, {"op": "mean,var", "dims": "0,2"}, statistics),
        ("reduce", {"x": q}, {"op": "argmax", "dims": -1}, {"out": q.argmax(-1)}),
        ("reduce", {"x": np.zeros((0, 3), np.float32)}, {"dims": 0}, {"out": np.zeros(3)}),
        ("copy", {"x": q}, {"permute": "2,0,1"}, {"out": q.transpose(2, 0, 1)}),
        ("matmul", {"a": q, "b": k.mT.copy(), "bias": v[0, :, 0].copy()}, {}, {"out": q64 @ k64.mT + v64[0, :, 0]}),
    ]


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)
