"""Finds and runs external programs."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.amd.conftest import require_installed
from tests.service.harness import wait_until

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
_SEARCH_PATHS = [Path(sys.executable).parent, ROOT / ".tools/deploy/bin", os.environ["PATH"], "/usr/sbin"]


def find_program(program):
    path = shutil.which(program, path=os.pathsep.join(map(str, _SEARCH_PATHS)))
    require_installed(path, program)
    return path


def _make_environment(overrides):
    """Remove the variables that would point a program at the checkout or at a developer's settings."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("TILEWIRE_", "PYTHONPATH"))}
    return inherited | (overrides or {})


def run_program(program, *arguments, env=None, status=0, **options):
    """Run `program` and check its exit status. Return stdout, or stderr if the expected `status` is nonzero."""
    command = [find_program(program), *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, text=True, env=_make_environment(env), timeout=1800, **options
    )
    assert result.returncode == status, (
        f"{command} gave {result.returncode}:\n{result.stdout[-6000:]}\n{result.stderr[-6000:]}"
    )
    return result.stderr if status else result.stdout


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def run_server(program, *arguments, port, ready_path, env=None, **options):
    """Run a server on loopback `port`, and yield an HTTP client once `ready_path` returns 200."""
    process = subprocess.Popen([find_program(program), *map(str, arguments)], env=_make_environment(env), **options)

    def is_ready():
        assert process.poll() is None, f"{program} exited with {process.returncode}"
        try:
            return http.get(ready_path).status_code == 200
        except httpx.TransportError:
            return False

    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http:
            wait_until(is_ready, timeout_s=600)  # A fresh install compiles torch's modules as it starts.
            yield http
    finally:
        process.terminate()
        try:
            process.wait(40)
        finally:
            process.kill()


def assert_reduce_works(http, **options):
    response = http.post("/v1/reduce", json={"x": [[1, 2], [3, 4]], "op": "sum", "dims": [1]}, **options)
    assert response.status_code == 200, response.text
    assert response.json()["outputs"]["out"]["data"] == [3, 7]
