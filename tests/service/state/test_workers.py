"""Spaces over several workers and keys, `--preload`, and what a worker's loss means."""

import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import tilewire
from tests.service.harness import Service, wait_until
from tests.service.state.support import assert_cache_contents, make_qkv, read_resident_bytes
from tilewire import Pipeline, Ref, errors
from tilewire.jobs.types import Space
from tilewire.pool.routing import get_worker_index, hash_api_key

KEYS = ("first", "third")
"""The default spaces of both are on one worker."""
WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(scope="module")
def pool_service(tmp_path_factory):
    directory = tmp_path_factory.mktemp("preload")
    (directory / "team").mkdir()
    save_file({"weights": WEIGHTS}, directory / "a.safetensors")
    save_file({"empty": np.zeros(0, np.int8)}, directory / "b.safetensors")
    save_file({"weights": -WEIGHTS}, directory / "team" / "a.safetensors")
    (directory / "README.md").write_text("Not a tensor.")
    flags = (
        "--workers",
        2,
        "--http-workers",
        2,
        "--preload",
        directory,
        "--api-key",
        ",".join(KEYS),
        "--max-names",
        40,
        "--max-resident-bytes",
        1 << 24,
    )
    with Service(*flags, key=KEYS[0]) as service:
        yield service


def create_client(pool_service, key=KEYS[0], space=None):
    return tilewire.Client(pool_service.url, key, space=space, retries=0)


def get_space_worker(space):
    return get_worker_index(Space(hash_api_key(KEYS[0]), space), 2)


def replace_worker(service):
    [worker] = service.list_workers()
    os.kill(worker["pid"], signal.SIGKILL)
    wait_until(lambda: service.list_workers()[0]["restarts"] > worker["restarts"] and service.is_ready())


def test_each_key_has_its_own_preloaded_tensors(pool_service):
    first_client, second_client = (create_client(pool_service, key) for key in KEYS)
    assert [tensor["name"] for tensor in first_client.list_tensors()["tensors"]] == ["empty", "weights"]
    np.testing.assert_array_equal(second_client.in_space("team").get_tensor("weights"), -WEIGHTS)
    shared = read_resident_bytes(pool_service)
    first_client.copy(WEIGHTS, out=Ref("weights"), mode="add")
    assert read_resident_bytes(pool_service) == shared + WEIGHTS.nbytes, "these two keys should have shared one copy"
    np.testing.assert_array_equal(first_client.get_tensor("weights"), 2 * WEIGHTS)
    np.testing.assert_array_equal(second_client.get_tensor("weights"), WEIGHTS)


def test_a_key_cannot_see_what_another_stored_in_a_space_of_the_same_name(pool_service):
    first_client, second_client = (create_client(pool_service, key, "private") for key in KEYS)
    first_client.put_tensor("x", [1.0])
    first_client.attention(*make_qkv(0, 1), cache="c", position=0)
    for attempt in (
        lambda: second_client.get_tensor("x"),
        lambda: second_client.delete_tensor("x"),
        lambda: second_client.fork_cache("d", "c"),
    ):
        with pytest.raises(errors.NotFound):
            attempt()


def test_a_worker_holds_only_so_many_names(pool_service):
    client = create_client(pool_service, space="many")
    with pytest.raises(errors.OutOfMemory, match="--max-names"):  # noqa: PT012
        for index in range(41):
            client.put_zeros(str(index), [0], "int8")
    client.put_zeros("0", [1], "int8")
    for tensor in client.list_tensors()["tensors"]:
        client.delete_tensor(tensor["name"])


def test_a_request_with_no_state_avoids_the_busy_worker_of_its_space(pool_service):
    client, worker_index = create_client(pool_service, space="busy"), get_space_worker("busy")
    client.put_tensor("x", [1.0])
    os.kill(pid := pool_service.list_workers()[worker_index]["pid"], signal.SIGSTOP)
    try:
        with pytest.raises(errors.TimedOut):  # It stays in the worker's queue.
            client.reduce(Ref("x"), timeout_s=0.2)
        assert client.reduce([1.0, 2.0], timeout_s=2) == 3
    finally:
        os.kill(pid, signal.SIGCONT)
    assert client.reduce(Ref("x")) == 1


def test_a_lost_worker_takes_only_its_own_spaces_and_loads_its_files_again(pool_service):
    q, k, v = make_qkv(0, 3)
    clients = [create_client(pool_service, space=f"space {index}") for index in range(8)]
    for index, client in enumerate(clients):
        client.put_tensor("x", [float(index)])
        client.attention(q, k, v, cache="c", position=0)
    resident = [
        pool_service.read_metric("tilewire_resident_names", worker=str(index), kind="cache") for index in range(2)
    ]
    assert min(resident) > 0
    create_client(pool_service).delete_tensor("weights")

    worker_index = get_space_worker("default")
    os.kill(pool_service.list_workers()[worker_index]["pid"], signal.SIGKILL)
    wait_until(lambda: pool_service.list_workers()[worker_index]["restarts"] == 1 and pool_service.is_ready())

    lost = []
    for index, client in enumerate(clients):
        if client.list_tensors()["tensors"]:
            assert client.get_tensor("x") == index
            assert_cache_contents(client, "c", k, v)
        else:
            lost.append(client)
    assert 0 < len(lost) < len(clients)
    assert [tensor["name"] for tensor in create_client(pool_service).list_tensors()["tensors"]] == ["empty"]
    np.testing.assert_array_equal(create_client(pool_service, KEYS[1]).get_tensor("weights"), WEIGHTS)

    client, steps = lost[0], Pipeline()
    steps.copy([1.0], store_as="x")
    steps.copy(Ref("x").broadcast(1 << 24), store_as="y")
    with pytest.raises(errors.OutOfMemory):
        client.pipeline(steps)
    for attempt in lambda: client.reduce(Ref("x")), lambda: client.attention(q, k, v, cache="c", position=3):
        with pytest.raises(errors.Lost, match="killed by signal 9"):
            attempt()
    client.attention(q, k, v, cache="c", position=0)
    assert_cache_contents(client, "c", k, v)
    client.delete_tensor("x")
    with pytest.raises(errors.NotFound):
        client.get_tensor("x")


def test_a_preloaded_tensor_that_was_changed_is_lost_and_not_put_back(start_service, tmp_path):
    save_file(dict.fromkeys(["added to", "replaced", "restored"], WEIGHTS), tmp_path / "a.safetensors")
    service = start_service("--preload", tmp_path, "--max-resident-bytes", 1 << 20)
    client, failing = tilewire.Client(service.url, retries=0), Pipeline()
    client.copy(WEIGHTS, out=Ref("added to"), mode="add")
    np.testing.assert_array_equal(client.get_tensor("added to"), 2 * WEIGHTS)
    client.put_tensor("replaced", [1.0])
    failing.copy(-WEIGHTS, out=Ref("restored"))
    failing.copy(Ref("replaced").broadcast(1 << 20), store_as="over the quota")
    with pytest.raises(errors.OutOfMemory):
        client.pipeline(failing)

    replace_worker(service)
    np.testing.assert_array_equal(client.get_tensor("restored"), WEIGHTS)
    for name in ("added to", "replaced"):
        with pytest.raises(errors.Lost):
            client.get_tensor(name)


def test_a_replacement_worker_loads_only_what_its_predecessor_held(start_service, tmp_path):
    directory = tmp_path / "preload"
    directory.mkdir()
    save_file(dict.fromkeys(["deleted", "changed", "unchanged"], WEIGHTS), directory / "a.safetensors")
    save_file({"damaged": WEIGHTS}, directory / "b.safetensors")
    service = start_service("--preload", directory)
    client = tilewire.Client(service.url, retries=0)
    client.delete_tensor("deleted")
    contents = {"deleted": WEIGHTS, "changed": -WEIGHTS, "unchanged": WEIGHTS, "added": WEIGHTS}
    save_file(contents, directory / "a.safetensors")
    (directory / "b.safetensors").write_text("truncated")

    def get_statuses():
        return {name: service.http.get(f"/v1/tensors/{name}").status_code for name in [*contents, "damaged"]}

    replace_worker(service)
    assert get_statuses() == {"deleted": 404, "changed": 410, "unchanged": 200, "added": 404, "damaged": 410}
    np.testing.assert_array_equal(client.get_tensor("unchanged"), WEIGHTS)

    shutil.rmtree(directory)
    replace_worker(service)
    assert get_statuses() == {"deleted": 404, "changed": 410, "unchanged": 410, "added": 404, "damaged": 410}
    assert client.reduce([1.0, 2.0]) == 3


def test_a_preload_that_cannot_be_loaded_stops_the_start(tmp_path):
    for name in "ab":
        save_file({"weights": WEIGHTS}, tmp_path / f"{name}.safetensors")
    command = [sys.executable, "-m", "tilewire", "serve", "--port", "0", "--device", "cpu", "--preload", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode
    assert "b.safetensors: weights: is in another file as well" in result.stderr
