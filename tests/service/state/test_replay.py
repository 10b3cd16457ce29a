"""A request that repeats reuses its executable, and on a GPU its graph. So each of these is sent several times."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.service.harness import read_memory_bytes
from tests.service.state.support import assert_attention_close, assert_close, make_normal, make_qkv, slice_tokens
from tilewire import Inline, Pipeline, Ref, errors

ROUNDS = range(4)


def test_each_repeat_reads_its_own_inputs_through_every_kind_of_view(client):
    resident = make_normal(0, 6, 5)
    client.put_tensor("held", resident)
    for seed in ROUNDS:
        odd, x = np.arange(3, dtype=np.int8) + seed, make_normal(seed, 3, 10)
        steps = Pipeline()
        flipped, nothing = steps.copy(Inline(odd)[::-1]), steps.copy(Inline(x)[:0])
        product = steps.matmul(Ref("held")[::-1], Inline(x).permute(1, 0).reshape(5, 6))
        best = steps.reduce(product.permute(1, 0).reshape(-1), "topk", 0, k=3)
        results = client.pipeline(steps, flipped, nothing, product, best, best.output("indices"))
        expected = resident[::-1].astype(np.float64) @ x.T.reshape(5, 6)
        order = np.argsort(-expected.T.ravel())[:3]
        assert (results[0].tolist(), results[1].shape) == (odd[::-1].tolist(), (0, 10))
        assert_close(results[2], expected)
        assert_close(results[3], expected.T.ravel()[order])
        assert results[4].tolist() == order.tolist()


def test_a_repeat_follows_what_happens_to_its_resident_tensors(client, space):
    def collect_sums(space_client):
        return {space_client.reduce(Ref("x")).item() for _ in ROUNDS}

    other = client.in_space(f"{space}-other")
    client.put_tensor("x", [1.0, 2.0])
    other.put_tensor("x", [5.0, 5.0])
    assert [collect_sums(client), collect_sums(other), collect_sums(client)] == [{3}, {10}, {3}]
    other.delete_tensor("x")
    client.copy([10.0], out=Ref("x")[:1])
    assert collect_sums(client) == {12}
    client.put_tensor("x", [1.0, 2.0, 4.0])
    assert collect_sums(client) == {7}
    client.delete_tensor("x")
    with pytest.raises(errors.NotFound):
        client.reduce(Ref("x"))


@pytest.mark.parametrize("resident", [False, True])
def test_a_repeat_with_wrong_indices_is_rejected(client, resident):
    x, segments = np.ones(4, np.float32), np.array([0, 1, 4])
    client.put_tensor("segments", segments)
    for _ in ROUNDS:
        assert client.reduce(x, "sum", 0, segments=Ref("segments") if resident else segments).tolist() == [1, 3]
    segments[1] = 9
    client.copy(segments, out=Ref("segments"))
    for _ in ROUNDS:
        with pytest.raises(errors.Invalid, match="segments"):
            client.reduce(x, "sum", 0, segments=Ref("segments") if resident else segments)


def test_clients_whose_repeats_overlap_each_get_their_own_results(client):
    resident = make_normal(0, 64, 8)
    client.put_tensor("held", resident)

    def check_product(seed):
        query = make_normal(seed, 8, 1 + seed % 3)
        assert_close(client.matmul(Ref("held"), query), resident.astype(np.float64) @ query)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(check_product, range(200)))


def test_a_deleted_tensor_leaves_memory_though_a_request_was_repeated_on_it(stateful_service, client):
    [worker] = stateful_service.list_workers()
    if worker["backend"] != "cpu":
        pytest.skip("the device's memory is not the process's")
    client.put_zeros("x", [48 << 20], "uint8")
    assert {client.reduce(Ref("x")[:8]).item() for _ in ROUNDS} == {0}
    before = read_memory_bytes(worker["pid"], "VmRSS")
    client.delete_tensor("x")
    assert before - read_memory_bytes(worker["pid"], "VmRSS") > 40 << 20


def count_graph_launches(service):
    return service.read_metric("tilewire_graph_launches_total")


def test_a_repeated_pipeline_runs_as_a_graph_on_a_gpu(stateful_service, client):
    weights = [make_normal(layer, 256, 256) / 16 for layer in range(5)]
    for layer, matrix in enumerate(weights):
        client.put_tensor(str(layer), matrix)
    before = count_graph_launches(stateful_service)
    for seed in ROUNDS:
        steps = Pipeline()
        expected = result = make_normal(seed, 16, 256)
        for layer, matrix in enumerate(weights):
            result, expected = steps.matmul(result, Ref(str(layer))), expected @ matrix.astype(np.float64)
        assert_close(client.pipeline(steps), expected, 1e-4)
    is_gpu = stateful_service.list_workers()[0]["backend"] != "cpu"
    assert count_graph_launches(stateful_service) - before == is_gpu * (len(ROUNDS) - 1)


@pytest.mark.parametrize("masked", [False, True])
def test_decode_steps_run_as_a_graph_on_a_gpu(stateful_service, client, masked):
    q, k, v = make_qkv(0, 40, heads=6 + 2 * masked, head_dim=64, dtype=np.float16)
    client.attention(*slice_tokens([q, k, v], 0, 30), cache="c", position=0)
    before = count_graph_launches(stateful_service)
    for position in range(30, 40):
        options = {"mask": np.arange(position + 1) % 3 > 0} if masked else {}
        out = client.attention(
            *slice_tokens([q, k, v], position, position + 1), cache="c", position=position, **options
        )
        assert_attention_close(out, q[:, :, position, None], *slice_tokens([k, v], 0, position + 1), **options)
    is_gpu = stateful_service.list_workers()[0]["backend"] != "cpu"
    assert count_graph_launches(stateful_service) - before == is_gpu * 9


def test_repeated_writes_each_apply_once(client):
    client.put_zeros("total", [3], "float32")
    for count in range(1, 6):
        steps = Pipeline()
        steps.copy(np.float32([count, 0, 1]), out=Ref("total"), mode="add")
        steps.copy(Ref("total")[::-1], store_as="reversed")
        client.pipeline(steps)
        assert client.get_tensor("reversed").tolist() == [count, 0, count * (count + 1) / 2]
