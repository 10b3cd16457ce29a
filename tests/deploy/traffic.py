"""A light load that updates every metric: several operations, resident state, and some invalid requests."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
from safetensors.numpy import save

_MAX_ROUNDS = 5000
_MAX_DURATION_S = 180


def _make_body(**shapes):
    random = np.random.default_rng(0)
    return save({name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()})


def _send_requests(http, stop):
    prefill = _make_body(q=(4, 128, 64), k=(4, 128, 64), v=(4, 128, 64))
    step = _make_body(q=(1, 4, 1, 64), k=(1, 4, 1, 64), v=(1, 4, 1, 64))
    product, rows = _make_body(a=(64, 256), b=(256, 256)), _make_body(x=(16, 64))
    http.put("/v1/tensors/corpus", content=_make_body(corpus=(1024, 256))).raise_for_status()
    deadline = time.monotonic() + _MAX_DURATION_S
    for index in range(_MAX_ROUNDS):
        if stop.wait(0.02) or time.monotonic() > deadline:
            return
        for path, body in (
            ("attention?causal=true", prefill),
            (f"attention?cache=chat&position={index}", step),
            ("matmul", product),
            ("copy?permute=1,0", rows),
            *[("reduce?op=max&dims=1", rows)] * 3,
        ):
            http.post(f"/v1/{path}", content=body).raise_for_status()
        if index % 10 == 0:
            assert http.post("/v1/reduce?dims=7", content=rows).status_code == 422


@contextmanager
def generate_traffic(http):
    stop = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(_send_requests, http, stop)
        try:
            yield
        finally:
            stop.set()
            sending.result()
