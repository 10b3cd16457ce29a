"""Installs and starts NVIDIA's Triton Inference Server, from its PyPI wheel, with `copy` and `reduce` (row sums)."""

import os
import shutil
import socket
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.service.harness import wait_until

# Its Python backend has no build for a later Python, and returns empty tensors under NumPy 2.
_PYTHON = "3.12"
_PACKAGES = ["nvidia-pytriton==0.7.0", "numpy==1.26.4"]
_TUNED_MALLOC = {
    "MALLOC_ARENA_MAX": 1,
    "MALLOC_MMAP_THRESHOLD_": 1 << 30,
    "MALLOC_TOP_PAD_": 256 << 20,
    "MALLOC_TRIM_THRESHOLD_": 4 << 30,
}
"""Stops glibc from returning large buffers to the OS, which makes the server up to three times faster."""
_MODELS = {"copy": ("x", "[-1, -1]"), "reduce": ("x.sum(axis=1)", "[-1]")}
_CONFIG = """
backend: "python"
instance_group {{ kind: KIND_CPU }}
input {{ name: "x", data_type: TYPE_FP32, dims: [-1, -1] }}
output {{ name: "out", data_type: TYPE_FP32, dims: {dims} }}
"""
_MODEL = """
import triton_python_backend_utils as utils

class TritonPythonModel:
    def execute(self, requests):
        arrays = [request.inputs()[0].as_numpy() for request in requests]
        return [utils.InferenceResponse([utils.Tensor("out", {result})]) for x in arrays]
"""


def _install_server(directory: Path) -> Path:
    """Install the server in its own environment, and return that environment's site-packages."""
    packages = directory / f"venv/lib/python{_PYTHON}/site-packages"
    server = packages / "pytriton/tritonserver"
    stub = server / "backends/python/triton_python_backend_stub"
    if not stub.exists():
        python = ["--channel=conda-forge", f"python={_PYTHON}", "pip"]
        subprocess.run(["micromamba", "create", "-q", "-y", "--prefix", directory / "venv", *python], check=True)
        subprocess.run([directory / "venv/bin/pip", "install", "-q", *_PACKAGES], check=True)
        shutil.copy(server / "python_backend_stubs" / _PYTHON / stub.name, stub)
    for name, (result, dims) in _MODELS.items():
        (directory / "models" / name / "1").mkdir(parents=True, exist_ok=True)
        (directory / "models" / name / "config.pbtxt").write_text(_CONFIG.format(dims=dims))
        (directory / "models" / name / "1/model.py").write_text(_MODEL.format(result=result))
    return packages


def _is_ready(port: int) -> bool:
    try:
        return httpx.get(f"http://127.0.0.1:{port}/v2/health/ready", trust_env=False).is_success
    except httpx.TransportError:
        return False


@contextmanager
def run_triton_server(directory: Path, *, tuned: bool) -> Iterator[int]:
    """Start the server, and yield its loopback port."""
    packages = _install_server(directory.resolve())
    server = packages / "pytriton/tritonserver"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {
        "PATH": f"{directory.resolve()}/venv/bin{os.pathsep}{os.defpath}",
        "LD_LIBRARY_PATH": f"{directory.resolve()}/venv/lib{os.pathsep}{packages}/nvidia_pytriton.libs",
        **({name: str(value) for name, value in _TUNED_MALLOC.items()} if tuned else {}),
    }
    flags = {"model-repository": directory / "models", "backend-directory": server / "backends", "exit-timeout-secs": 1}
    flags |= {"http-address": "127.0.0.1", "http-port": port}
    flags |= {f"allow-{feature}": "false" for feature in ("grpc", "metrics", "sagemaker", "vertex-ai")}
    command = [server / "bin/tritonserver", *(f"--{name}={value}" for name, value in flags.items())]
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            wait_until(lambda: process.poll() is not None or _is_ready(port))
            if process.returncode is not None:
                raise RuntimeError(f"the baseline did not start; see {log.name}")
            yield port
        finally:
            process.terminate()
