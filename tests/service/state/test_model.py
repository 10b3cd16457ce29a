"""Random histories of stores, appends, rewinds, forks and deletes, by several clients at once, against a model."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import count

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from tests.service.state.support import (
    PAGE_TOKENS,
    QUOTA_BYTES,
    assert_close,
    compute_reference,
    make_qkv,
    read_resident_bytes,
)
from tilewire import Pipeline, Ref, errors

NAMES = "abcd"
PAGE_BYTES = PAGE_TOKENS * 2 * 32 * 4
names = st.sampled_from(NAMES)
counts = st.sampled_from([1, 1, 1, 0, 3, PAGE_TOKENS - 1, PAGE_TOKENS + 2])
rewinds = st.sampled_from([0, 0, 0, 1, 2, PAGE_TOKENS, 10 * PAGE_TOKENS, -1])
actions = st.one_of(
    st.tuples(st.just("append_tokens"), counts, rewinds),
    st.tuples(st.just("append_tokens"), st.just(1), st.just(0)),
    st.tuples(st.just("fail_after_append"), counts, rewinds),
    st.tuples(st.just("fork_cache"), names),
    st.tuples(st.just("store_tensor"), st.integers(0, 5)),
    st.tuples(st.sampled_from(["add_to_tensor", "delete_cache", "delete_tensor"])),
)


def raises_unless(condition, error):
    return nullcontext() if condition else pytest.raises(error)


class ConcurrentClients(RuleBasedStateMachine):
    """Each name has a client. A model cache is its keys, its values and an identity for each page."""

    def __init__(self, service, client, threads):
        super().__init__()
        self.service, self.client, self.threads = service, client, threads
        self.caches, self.tensors, self.serial = {}, {}, count()
        self.is_cpu = service.list_workers()[0]["backend"] == "cpu"
        self.before = read_resident_bytes(service)

    @rule(turn=st.dictionaries(names, actions, min_size=2))
    def run_concurrently(self, turn):
        # A fork's source stays idle, so that the model need not guess an order. Its pages may still be others' too.
        sources = {action[1] for action in turn.values() if action[0] == "fork_cache"}
        acting = {name: action for name, action in turn.items() if name not in sources}
        running = [
            self.threads.submit(getattr(self, kind), name, next(self.serial), *arguments)
            for name, (kind, *arguments) in acting.items()
        ]
        for call in running:
            call.result()

    def append_tokens(self, name, seed, new, rewind):
        q, k, v = make_qkv(seed, new)
        old_k, old_v, pages = self.caches.get(name, (k[:, :, :0], v[:, :, :0], []))
        position = max(old_k.shape[2] - rewind, 0)
        with raises_unless(rewind >= 0, errors.Conflict if name in self.caches else errors.NotFound):
            out = self.client.attention(q, k, v, cache=name, position=position, causal=True)
            k, v = (np.concatenate([old[:, :, :position], more], 2) for old, more in [(old_k, k), (old_v, v)])
            assert_close(out, compute_reference(q, k, v, causal=True))
            # A GPU rewinds in place. The CPU moves the last page, in case the attention that follows fails.
            rewinds_copy = self.is_cpu and position < old_k.shape[2]
            needed = -(-k.shape[2] // PAGE_TOKENS)
            kept = position // PAGE_TOKENS if new or rewinds_copy else needed
            self.caches[name] = k, v, pages[:kept] + [object() for _ in range(kept, needed)]

    def fail_after_append(self, name, seed, new, rewind):
        length = self.caches[name][0].shape[2] if name in self.caches else 0
        steps = Pipeline()
        steps.attention(*make_qkv(seed, new), cache=name, position=max(length - abs(rewind), 0))
        steps.copy([0.0], store_as=name)
        steps.copy(Ref(name).broadcast(QUOTA_BYTES), store_as="too large")
        with pytest.raises(errors.OutOfMemory):
            self.client.pipeline(steps)

    def fork_cache(self, name, _, source):
        with raises_unless(source in self.caches, errors.NotFound):
            self.client.fork_cache(name, source)
            self.caches[name] = self.caches[source]

    def store_tensor(self, name, seed, size):
        self.tensors[name] = np.arange(size) + seed
        self.client.put_tensor(name, self.tensors[name])

    def add_to_tensor(self, name, _):
        with raises_unless(name in self.tensors, errors.NotFound):
            self.client.copy(Ref(name)[::-1], out=Ref(name), mode="add")
            self.tensors[name] = self.tensors[name] + self.tensors[name][::-1]

    def delete_cache(self, name, _):
        with raises_unless(name in self.caches, errors.NotFound):
            self.client.delete_cache(name)
            del self.caches[name]

    def delete_tensor(self, name, _):
        with raises_unless(name in self.tensors, errors.NotFound):
            self.client.delete_tensor(name)
            del self.tensors[name]

    @invariant()
    def check_against_model(self):
        lengths = {cache["name"]: cache["length"] for cache in self.client.list_caches()["caches"]}
        assert lengths == {name: k.shape[2] for name, (k, _, _) in self.caches.items()}
        assert {tensor["name"] for tensor in self.client.list_tensors()["tensors"]} == self.tensors.keys()
        for name, (k, v, _) in self.caches.items():
            assert_close(self.client.attention(k[:, :, -4:], cache=name), compute_reference(k[:, :, -4:], k, v))
        for name, tensor in self.tensors.items():
            np.testing.assert_array_equal(self.client.get_tensor(name), tensor)

    def teardown(self):
        pages = {page for _, _, pages in self.caches.values() for page in pages}
        shared_count = sum(len(table) for _, _, table in self.caches.values()) - len(pages)
        expected = len(pages) * PAGE_BYTES + 8 * shared_count + sum(tensor.nbytes for tensor in self.tensors.values())
        resident = read_resident_bytes(self.service) - self.before
        for name in self.caches:
            self.client.delete_cache(name)
        for name in self.tensors:
            self.client.delete_tensor(name)
        assert (resident, read_resident_bytes(self.service)) == (expected, self.before)


def test_the_service_matches_the_model_and_leaks_no_page(stateful_service, client):
    with ThreadPoolExecutor(len(NAMES)) as threads:
        budget = settings(max_examples=12, stateful_step_count=30)
        run_state_machine_as_test(lambda: ConcurrentClients(stateful_service, client, threads), settings=budget)
