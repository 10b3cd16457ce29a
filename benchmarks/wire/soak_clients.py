"""The soak test's clients and their request mix. Each request has its own random data and a known result."""

import gzip
import json
import time
from collections import Counter
from functools import partial
from typing import NamedTuple

import click
import numpy as np
from safetensors.numpy import save

from tests.service.harness import Service
from tests.service.raw import RawSocketClient, build_post_request


class SoakRequest(NamedTuple):
    request: bytes
    expected: np.ndarray | None
    tolerance: float = 0
    allowed_statuses: tuple[int, ...] = ()
    """Status codes that are allowed besides 200, 429 and 503."""

    def is_close(self, out: np.ndarray) -> bool:
        return out.shape == self.expected.shape and bool(np.all(abs(out - self.expected) <= self.tolerance))


_post = partial(build_post_request, Accept="application/x-safetensors")


def _make_attention_request(rng: np.random.Generator, head_count: int, length: int, head_dim: int) -> SoakRequest:
    q, k, v = rng.standard_normal((3, head_count, length, head_dim), np.float32)
    weights = np.exp(q.astype("f8") @ k.transpose(0, 2, 1) / np.sqrt(head_dim))
    expected = weights / weights.sum(-1, keepdims=True) @ v
    return SoakRequest(_post("/v1/attention", save({"q": q, "k": k, "v": v})), expected, 1e-4)


class SoakClient:
    def __init__(self, service: Service, client_index: int, *, heavy: bool) -> None:
        """With `heavy`, the client repeats one long attention, which costs the service far more than the client."""
        self.outcomes: Counter[str] = Counter()
        self._service = service
        self._rng = np.random.default_rng(client_index)
        self._heavy = _make_attention_request(self._rng, 1, 1024, 32) if heavy else None
        self._space = f"client-{client_index}"
        self._stored: np.ndarray | None = None
        """The expected value of this client's resident tensor, or None if it is unknown."""

    def run_connection(self) -> None:
        """Open a connection, and send a few requests on it."""
        try:
            with RawSocketClient(self._service) as client:
                while self._send_request(client) and self._rng.random() < 0.8:
                    pass
        except TimeoutError:
            self.outcomes["hung"] += 1

    def _send_request(self, client: RawSocketClient) -> bool:
        rng = self._rng
        x = rng.integers(1 << 20, size=(1 if self._heavy else int(2 ** rng.uniform(0, 13)), 256), dtype=np.int32)
        kind = rng.choice(["copy", "sum", "attention", "json", "gzip", "timeout", "store", "read"])
        kind = "store" if kind == "read" and self._stored is None else kind
        soak_request = self._heavy or self._make_request(kind, x)
        if rng.random() < 0.05:
            client.send(
                soak_request.request[: rng.choice([len(soak_request.request), rng.integers(len(soak_request.request))])]
            )
            time.sleep(rng.uniform(0, 0.01))
            self.outcomes["abandoned"] += 1
            return False
        client.send(soak_request.request)
        response = client.read_response()
        self.outcomes[str(response.status)] += 1
        if response.status != 200:
            self.outcomes["unexpected"] += response.status not in (429, 503, *soak_request.allowed_statuses)
            time.sleep(0.05)
        elif soak_request.expected is None:
            self._stored = x
        elif not soak_request.is_close(response.out):
            self.outcomes["wrong"] += 1
            click.echo(f"wrong: {soak_request.request[:40]!r} gave {response.out}, not {soak_request.expected}")
        return True

    def _make_request(self, kind: str, x: np.ndarray) -> SoakRequest:
        match kind:
            case "copy":
                return SoakRequest(_post("/v1/copy?permute=1,0", save({"x": x})), x.T)
            case "sum":
                return SoakRequest(_post("/v1/reduce?dims=1", save({"x": x})), x.sum(1))
            case "attention":
                return _make_attention_request(self._rng, 2, len(x) % 200 + 1, 32)
            case "json":
                return SoakRequest(_post("/v1/copy", json.dumps({"x": x[:64].tolist()}).encode()), x[:64])
            case "gzip":
                return SoakRequest(
                    _post("/v1/copy", gzip.compress(save({"x": x[:512]}), 1), Content_Encoding="gzip"), x[:512]
                )
            case "timeout":
                return SoakRequest(_post("/v1/copy?timeout_s=0.005", save({"x": x})), x, allowed_statuses=(504,))
            case "store":
                self._stored = None
                return SoakRequest(_post("/v1/copy?store_as=mine", save({"x": x}), Tilewire_Space=self._space), None)
        return SoakRequest(
            _post("/v1/copy", b'{"x": {"ref": "mine"}}', Tilewire_Space=self._space),
            self._stored,
            allowed_statuses=(410,),
        )
