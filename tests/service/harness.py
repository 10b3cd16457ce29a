"""Starts a real `tilewire serve` on a free loopback port, for tests and benchmarks."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

FUZZ_SCALE = int(os.environ.get("TILEWIRE_FUZZ_SCALE", "1"))
"""How many times longer than usual the tests that generate requests search."""


def wait_until(condition, timeout_s=60):
    """The first true value that `condition` gives."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout_s} s"
        time.sleep(0.02)
    return value


def read_memory_bytes(pid, field):
    """One of a process's figures in /proc, such as VmHWM for its peak."""
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


class Service:
    """A running service. `http` is a client for it, which sends `key` if there is one."""

    def __init__(self, *flags, key=None, env=None, verify=True):
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        self.process = subprocess.Popen(
            [sys.executable, "-m", "tilewire", "serve", "--port", "0", "--device", "cpu", *map(str, flags)],
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=inherited | (env or {}),
        )
        self.greeting = self.process.stdout.readline()
        ready = re.search(r"https?://[^\s,]+:(\d+)", self.greeting)
        assert ready, f"the service did not start:\n{self.read_log_text()}"
        self.url, self.port = ready[0], int(ready[1])
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=60, trust_env=False, verify=verify)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def stop(self):
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(40)
        finally:
            self.process.kill()
            self.process.stdout.close()
            self._log.close()

    def list_workers(self):
        return self.http.get("/v1/info").json()["workers"]

    def is_ready(self):
        return self.http.get("/readyz").status_code == 200

    def read_metric(self, name, **labels):
        """The sum of the samples of that name that have these labels."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def list_pids(self, module=""):
        """The service's processes, or those that run a module such as `tilewire.api`."""
        found = [self.process.pid]
        for pid in found:
            found += map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
        return [pid for pid in found if not module or module in Path(f"/proc/{pid}/cmdline").read_text().split("\0")]

    def read_log_text(self):
        return Path(self._log.name).read_text()

    def read_log(self):
        return [json.loads(line) for line in self.read_log_text().splitlines()]


def make_fault_environment(job_log_path=os.devnull):
    """The environment in which workers obey `faults/sitecustomize.py`."""
    path = [str(Path(__file__).with_name("faults")), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONPATH": os.pathsep.join(path), "TILEWIRE_TEST_JOB_LOG": str(job_log_path)}
