"""Each example's result equals that of the same computation run locally."""

import asyncio

import numpy as np
import pytest
import torch

from examples import channel_statistics, generate, search, shard_context
from tests.service.state.support import compute_reference


@pytest.fixture(scope="module")
def language_model(downloaded_model):
    return generate.load_model()


@pytest.mark.parametrize("prompts", [generate.PROMPTS[:1], generate.PROMPTS], ids=["unpadded", "left-padded"])
def test_pretrained_model_generates_local_tokens(client, language_model, prompts):
    model, tokenizer = language_model
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    assert inputs.attention_mask[0, 0] == (len(prompts) == 1)
    model.set_attn_implementation("sdpa")
    expected = model.generate(**inputs, max_new_tokens=10, do_sample=False)
    model.set_attn_implementation("tilewire")
    assert torch.equal(generate.generate_tokens(client, model, inputs, max_new_tokens=10), expected)


def test_sharded_attention_matches_unsharded_attention(service, start_service, capsys):
    urls, (q, k, v) = [service.url, start_service().url], shard_context.make_sample_qkv()
    np.testing.assert_allclose(
        asyncio.run(shard_context.compute_sharded_attention(urls, q, k, v)), compute_reference(q, k, v), atol=1e-4
    )
    shard_context.main(*urls)
    assert "(1, 8, 1, 64)" in capsys.readouterr().out


def test_search_matches_brute_force_ranking(service, client, capsys):
    documents, query = search.make_sample_data()
    search.index_documents(client, documents)
    request_count = service.read_metric("tilewire_requests_total", op="pipeline")
    scores, indices = search.search_documents(client, query, 10)
    assert service.read_metric("tilewire_requests_total", op="pipeline") == request_count + 1
    expected = np.array([(tokens.astype(float) @ query.T).max(0).sum() for tokens in documents])
    assert indices.tolist() == np.argsort(-expected)[:10].tolist()
    np.testing.assert_allclose(scores, expected[indices], rtol=1e-5)
    search.main(service.url)
    assert capsys.readouterr().out.startswith("document 1234:")


def test_statistics_are_accurate_with_mean_1000_and_variance_1(service, client, capsys):
    mean, variance = channel_statistics.compute_statistics(client, channel_statistics.make_sample_batches(), 3)
    all_batches = np.concatenate(list(channel_statistics.make_sample_batches()), dtype=np.float64)
    np.testing.assert_allclose(mean, all_batches.mean((0, 2, 3)), rtol=1e-12)
    np.testing.assert_allclose(variance, all_batches.var((0, 2, 3), ddof=1), rtol=1e-6)
    channel_statistics.main(service.url)
    assert f"variance {variance}" in capsys.readouterr().out
