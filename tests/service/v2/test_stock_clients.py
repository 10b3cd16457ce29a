"""Unmodified third-party clients, which stock/install installs under .tools/."""

import ctypes.util
import re
import subprocess
from pathlib import Path

import pytest

from tests.amd.conftest import require_installed
from tests.service.v2.conftest import KEY

SCRIPTS = Path(__file__).with_name("stock")
TOOLS = Path(__file__).parents[3] / ".tools"


def run_command(*command, env):
    process = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=120, env=env, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture
def python():
    require_installed((TOOLS / "stock/bin/python").exists(), "tritonclient and kserve")
    return TOOLS / "stock/bin/python"


def test_tritonclient(python, shared_memory_service):
    run_command(python, SCRIPTS / "with_tritonclient.py", f"127.0.0.1:{shared_memory_service.port}", KEY, env={})


def test_kserve(python, shared_memory_service):
    run_command(python, SCRIPTS / "with_kserve.py", shared_memory_service.url, KEY, env={})


@pytest.mark.parametrize(
    "arguments",
    [
        "-m reduce --shape x:4,256",
        "-m attention --shape q:2,8,16 --shape k:2,8,16 --shape v:2,8,16",
        "-m copy --shape x:4,256 --shared-memory system --output-shared-memory-size 4096",
    ],
)
def test_perf_analyzer(shared_memory_service, arguments):
    directory = TOOLS / "perf_analyzer"
    require_installed(directory.exists() and ctypes.util.find_library("b64"), "perf_analyzer and libb64")
    report = run_command(
        directory / "bin/perf_analyzer",
        *f"-u 127.0.0.1:{shared_memory_service.port} {arguments} --request-count 50".split(),
        *("-H", f"Authorization:Bearer {KEY}"),
        env={"LD_LIBRARY_PATH": directory / "nvidia/cuda_runtime/lib"},
    )
    assert int(re.search(r"Successful request count: (\d+)", report)[1]) >= 50
