"""Requests whose kernels could leave part of an output unwritten, for the CPU's tests and the GPU's."""

import numpy as np

SENTINEL = 12345.0
_ONES = np.ones((8, 1, 16)).tolist()
_INVALID_INDICES = [[0, 1, 2], [5, 6, 7], [8, 4, 0], [-9, 3, 1 << 30], [1 << 30] * 3]


def collect_values_with_unchecked_indices(service):
    """A computed index cannot be validated. Before each request, another leaves SENTINEL in the same memory."""
    computed, dense = {"step": "made"}, np.ones((3, 1, 8, 16)).tolist()
    ragged = dict.fromkeys("qkv", _ONES)
    steps = [
        {"attention": ragged | {"cu_seqlens_q": computed, "cu_seqlens_k": [0, 4, 8]}},
        {"attention": ragged | {"cu_seqlens_q": [0, 4, 8], "cu_seqlens_k": computed}},
        {"attention": dict.fromkeys("qkv", dense) | {"kv_len": computed}},
        {"attention": dict.fromkeys("qkv", dense) | {"q_offset": computed, "causal": True}},
        {"reduce": {"x": _ONES, "dims": [0], "segments": computed}},
    ]
    values = set()
    for step in steps:
        for indices in _INVALID_INDICES:
            for size in (32, 128, 384):
                service.http.post("/v1/copy", json={"x": [SENTINEL] * size}).raise_for_status()
            index_step = {"name": "made", "copy": {"x": {"dtype": "int32", "data": indices}}}
            response = service.http.post("/v1/pipeline", json={"steps": [index_step, step]})
            assert response.status_code == 200, response.text
            values |= {round(float(value), 4) for value in response.json()["outputs"]["out"]["data"]}
    return values
