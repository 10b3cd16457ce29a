"""The baseline for decode steps: a FastAPI route that calls PyTorch's attention on resident tensors."""

import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import uvicorn
from fastapi import FastAPI, Request, Response
from safetensors.torch import load, save

from benchmarks.state_client import HEAD_COUNT, HEAD_DIM, KV_HEAD_COUNT

_SPARE_TOKENS = 4096
"""Tokens that each cache can grow by."""


def create_app(device: str) -> FastAPI:
    app, caches = FastAPI(), {}

    @app.put("/v1/caches/{name}")
    async def create_cache(name: str, length: int) -> None:
        caches[name] = torch.randn(
            2, 1, KV_HEAD_COUNT, length + _SPARE_TOKENS, HEAD_DIM, dtype=torch.bfloat16, device=device
        ).unbind()

    @app.post("/v1/attention")
    async def run_decode_step(request: Request, cache: str, position: int) -> Response:
        inputs = {name: tensor.to(device, non_blocking=True) for name, tensor in load(await request.body()).items()}
        k, v = (tensor[:, :, : position + 1] for tensor in caches[cache])
        k[:, :, position:], v[:, :, position:] = inputs["k"], inputs["v"]
        out = torch.nn.functional.scaled_dot_product_attention(inputs["q"], k, v, enable_gqa=True)
        return Response(save({"out": out.cpu().view(1, HEAD_COUNT, 1, HEAD_DIM)}))

    return app


@contextmanager
def run_baseline_server(device: str) -> Iterator[int]:
    """Yield the server's port immediately. Connections wait in the backlog until it has started."""
    with socket.create_server(("127.0.0.1", 0), backlog=256) as listener:
        command = [sys.executable, "-m", __spec__.name, device, str(listener.fileno())]
        process = subprocess.Popen(command, pass_fds=[listener.fileno()])
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()
            process.wait()


if __name__ == "__main__":
    # cuDNN, the default on Hopper, builds a new plan for every length. FlashAttention splits the keys, and needs none.
    torch.backends.cuda.enable_cudnn_sdp(False)
    server = uvicorn.Server(uvicorn.Config(create_app(sys.argv[1]), access_log=False, log_level="warning"))
    server.run([socket.socket(fileno=int(sys.argv[2]))])
