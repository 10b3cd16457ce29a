"""Two replicas behind HAProxy, configured by deploy/haproxy.cfg and by the Helm chart."""

import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from safetensors.numpy import load, save

from tests.deploy.chart import render_proxy_config
from tests.deploy.external_tools import DEPLOY, assert_reduce_works, find_free_port, run_server
from tests.service.harness import Service, wait_until

SPACES = [*(f"space-{index}" for index in range(20)), "with, a comma", "Default"]
CONFIGURATIONS = {
    "file": lambda: (DEPLOY / "haproxy.cfg").read_text(),
    "chart": lambda: render_proxy_config({"replicas": 2}),
    "autoscaled": lambda: render_proxy_config({"autoscaling": {"enabled": True, "maxReplicas": 2}}),
}
CLIENT_COUNT, REQUEST_COUNT = 4, 150


@pytest.fixture(scope="module")
def replicas():
    with Service() as first, Service() as second:
        yield [first, second]


@contextmanager
def run_proxy(replicas, directory, kind="file"):
    def use_loopback_address(server):
        return f"{server[1]} 127.0.0.1:{replicas[int(server[2])].port}"

    path, port = directory / "haproxy.cfg", find_free_port()
    path.write_text(re.sub(r"(server replica-(\d+)) .*", use_loopback_address, CONFIGURATIONS[kind]()))
    with run_server(
        "haproxy", "-f", path, port=port, ready_path="/readyz", env={"PROXY_ADDRESS": f"127.0.0.1:{port}"}
    ) as http:
        yield http


def make_space_header(space):
    return {"Tilewire-Space": space}


def map_spaces_to_replicas(http, replicas, name):
    """Store a tensor in each space through the proxy, and return the replica that holds each space."""
    replica_by_space = {}
    for index, space in enumerate(SPACES):
        http.put(f"/v1/tensors/{name}", json=[index], headers=make_space_header(space)).raise_for_status()
        has_tensor = [
            replica.http.get(f"/v1/tensors/{name}", headers=make_space_header(space)).is_success for replica in replicas
        ]
        assert sum(has_tensor) == 1
        replica_by_space[space] = replicas[has_tensor.index(True)]
    assert set(replica_by_space.values()) == set(replicas)
    return replica_by_space


@pytest.mark.parametrize("kind", ["file", "chart"])
def test_each_space_stays_on_one_replica(replicas, tmp_path, kind):
    with run_proxy(replicas, tmp_path, kind) as http:
        map_spaces_to_replicas(http, replicas, kind)
    # Another proxy, or this one restarted, must agree.
    with run_proxy(replicas, tmp_path) as http:
        for index, space in [*enumerate(SPACES)] * 3:
            response = http.post(
                "/v1/copy", json={"x": {"ref": kind}}, headers=make_space_header(space)
            ).raise_for_status()
            assert response.json()["outputs"]["out"]["data"] == [index]


@pytest.mark.parametrize(
    ("kind", "headers", "expected_hint"),
    [
        ("file", {}, "name a space"),
        ("file", make_space_header(""), "name a space"),
        ("file", make_space_header("default"), "name a space"),
        ("autoscaled", {}, "Tilewire-Space"),
        ("autoscaled", make_space_header("mine"), "keeps no state"),
    ],
)
def test_requests_for_any_replica_are_spread_and_may_not_write(replicas, tmp_path, kind, headers, expected_hint):
    def count_requests():
        return np.array([replica.read_metric("tilewire_requests_total", op="reduce") for replica in replicas])

    with run_proxy(replicas, tmp_path, kind) as http:
        before = count_requests()
        for _ in range(20):
            assert_reduce_works(http, headers=headers)
        assert min(count_requests() - before) > 0
        for response in (
            http.put("/v1/tensors/x", json=[1], headers=headers),
            http.put("/v1/caches/x", json={"kv_heads": 1, "head_dim": 64, "dtype": "float16"}, headers=headers),
            http.post("/v1/copy", json={"x": [1], "store_as": "x"}, headers=headers),
            http.delete("/v1/tensors/x", headers=headers),
        ):
            assert response.status_code == 422
            assert expected_hint in response.json()["error"]


def test_a_large_tensor_passes_through_and_a_replica_s_metrics_do_not(replicas, tmp_path):
    x = np.random.default_rng(0).standard_normal((2048, 1024), np.float32)
    with run_proxy(replicas, tmp_path) as http:
        assert np.array_equal(load(http.post("/v1/copy?permute=1,0", content=save({"x": x})).content)["out"], x.T)
        assert "ask one directly" in http.get("/metrics").json()["error"]


@pytest.mark.parametrize("stop_signal", [signal.SIGKILL, signal.SIGTERM], ids=["killed", "drained"])
def test_stateless_traffic_survives_losing_a_replica_whose_spaces_wait_for_it(replicas, tmp_path, stop_signal):
    def send_requests(http):
        for index in range(REQUEST_COUNT):
            assert_reduce_works(http)
            if index == REQUEST_COUNT // 5:
                traffic_started.set()

    traffic_started, survivor = threading.Event(), replicas[0]
    with (
        Service() as stopped,
        run_proxy([survivor, stopped], tmp_path) as http,
        ThreadPoolExecutor(CLIENT_COUNT) as threads,
    ):
        replica_by_space = map_spaces_to_replicas(http, [survivor, stopped], stop_signal.name)
        futures = [threads.submit(send_requests, http) for _ in range(CLIENT_COUNT)]
        assert traffic_started.wait(60)
        stopped.process.send_signal(stop_signal)
        for future in futures:
            future.result()

        wait_until(lambda: stopped.process.poll() is not None)
        send_requests(http)
        for replica, status in ((survivor, 200), (stopped, 503)):
            space = next(space for space in SPACES if replica_by_space[space] is replica)
            assert http.put("/v1/tensors/later", json=[1], headers=make_space_header(space)).status_code == status
