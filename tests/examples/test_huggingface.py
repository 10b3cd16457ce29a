"""RemoteCache under the options of `generate` and of a forward pass, on tiny models with random weights."""

from copy import deepcopy
from functools import cache as memoize

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSeq2SeqLM, DynamicCache, EncoderDecoderCache

from tests.examples.generation import PROMPTS, assert_close, generate_with_logits
from tests.examples.tiny_models import build_model, build_model_pair, make_config
from tests.service.harness import Service
from tilewire import AsyncClient, Client
from tilewire.errors import NotFound, OutOfMemory
from tilewire.huggingface import RemoteCache

QUOTA_BYTES = 4 << 20
MAX_NAMES = 7
UNPADDED_PROMPTS = torch.randint(3, 64, (3, 8), generator=torch.Generator().manual_seed(0))
REPETITIVE_PROMPT = torch.tensor([[5, 9, 14, 3, 5, 9, 14, 7, 5, 9]])

get_model_pair = memoize(build_model_pair)


@pytest.fixture(scope="module")
def low_quota_service():
    with Service("--max-resident-bytes", QUOTA_BYTES, "--max-names", MAX_NAMES) as service:
        yield service


@pytest.fixture
def low_quota_client(low_quota_service):
    with Client(low_quota_service.url) as client:
        yield client
        assert client.list_caches() == {"caches": []}


def list_layer_lengths(cache):
    return [cache.get_seq_length(layer_index) for layer_index in range(len(cache))]


def compare_with_local_cache(client, run_model, model_type="llama"):
    """`run_model(model, cache)` must return the same with a RemoteCache as with the model's local cache."""
    local, remote = get_model_pair(model_type)
    with RemoteCache(client) as cache, torch.no_grad():
        assert_close(run_model(remote, cache), run_model(local, DynamicCache(config=local.config)))


GENERATE_OPTIONS = {
    "beams": (PROMPTS, {"num_beams": 3, "num_return_sequences": 2}),
    "beam sampling": (PROMPTS, {"num_beams": 2, "do_sample": True}),
    "sampling": (PROMPTS, {"do_sample": True, "top_k": 10, "temperature": 0.7, "num_return_sequences": 3}),
    "penalties": (PROMPTS, {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2}),
    "early end": (PROMPTS, {"min_new_tokens": 0, "eos_token_id": list(range(20, 50))}),
    "chunked prefill": (PROMPTS, {"prefill_chunk_size": 3}),
    "prompt lookup": (REPETITIVE_PROMPT, {"prompt_lookup_num_tokens": 3, "max_new_tokens": 8}),
    "hidden states": (PROMPTS, {"output_hidden_states": True}),
}


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "moshi"])
@pytest.mark.parametrize("name", GENERATE_OPTIONS)
def test_generate_option_gives_local_result(client, name, model_type):
    prompts, options = GENERATE_OPTIONS[name]
    compare_with_local_cache(
        client, lambda model, cache: generate_with_logits(model, prompts, cache=cache, **options), model_type
    )


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "moshi"])
def test_assisted_decoding_with_local_draft_model(client, model_type):
    draft_model = build_model(make_config(model_type, num_hidden_layers=2, intermediate_size=8), "eager")
    draft_model.generation_config.update(assistant_confidence_threshold=0.0, num_assistant_tokens=3)

    def run_model(model, cache):
        return generate_with_logits(model, PROMPTS[:1], cache=cache, assistant_model=draft_model, max_new_tokens=8)

    compare_with_local_cache(client, run_model, model_type)


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "moshi"])
def test_generate_continues_from_used_cache(client, model_type):
    def run_model(model, cache):
        sequences, _ = generate_with_logits(model, cache=cache)
        return generate_with_logits(model, torch.cat([sequences, UNPADDED_PROMPTS[:2, :5]], 1), cache=cache)

    compare_with_local_cache(client, run_model, model_type)


def test_generate_from_embeddings(client):
    def run_model(model, cache):
        return generate_with_logits(model, cache=cache, inputs_embeds=model.get_input_embeddings()(PROMPTS))

    compare_with_local_cache(client, run_model)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"use_cache": False}, "use_cache: False"),
        ({"use_cache": False, "num_beams": 2}, "use_cache: False"),
        ({"output_attentions": True}, "output_attentions: "),
        ({"guidance_scale": 2.0}, "does not use it, as with guidance_scale"),
        ({"assistant_early_exit": 1}, "does not use it, as with .* a draft model"),
        ({"cache_implementation": "static"}, "both `cache_implementation`"),
    ],
    ids=str,
)
def test_unsupported_generate_option_is_named(client, options, pattern):
    _, remote = build_model_pair("llama")
    with RemoteCache(client) as cache, pytest.raises((TypeError, ValueError), match=pattern):
        generate_with_logits(remote, PROMPTS[:1], cache=cache, **options)


def test_beam_search_forks_and_deletes_caches(client):
    _, remote = get_model_pair("llama")
    with RemoteCache(client, ttl_s=100) as cache:
        generate_with_logits(remote, num_beams=3, cache=cache)
        assert [bool(description["ttl_s"]) for description in client.list_caches()["caches"]] == [True] * 2 * 2 * 3


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (3, 4)], ids=str)
def test_custom_4d_mask(client, shape):
    generator = torch.Generator().manual_seed(0)
    is_hidden = (torch.rand(*shape, 8, 8, generator=generator) < 0.5) & ~torch.eye(8, dtype=torch.bool)
    mask = torch.randn(*shape, 8, 8, generator=generator).masked_fill(is_hidden, torch.finfo(torch.float32).min)

    def run_model(model, cache):
        first = model(UNPADDED_PROMPTS[:, :5], attention_mask=mask[..., :5, :5], cache=cache).logits
        return first, model(UNPADDED_PROMPTS[:, 5:], attention_mask=mask[..., 5:, :], cache=cache).logits

    compare_with_local_cache(client, run_model)


def test_boolean_4d_mask_has_the_meaning_that_it_has_in_sdpa(client):
    _, remote = get_model_pair("llama")
    local = build_model(make_config("llama"), "sdpa")
    mask = torch.block_diag(torch.ones(3, 3), torch.ones(5, 5).tril()).bool()[None, None]
    with RemoteCache(client) as cache:
        actual = remote(PROMPTS[:1], attention_mask=mask, cache=cache).logits
    assert_close(actual, local(PROMPTS[:1], attention_mask=mask).logits)


def test_packed_position_ids(client):
    """A local model separates packed sequences only with use_cache=False and no cache."""
    local, remote = get_model_pair("llama")
    inputs = {"input_ids": PROMPTS[:1], "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4]])}
    with RemoteCache(client) as cache:
        with pytest.raises(ValueError, match=r"use_cache: False .* consecutive position_ids"):
            remote(**inputs, cache=cache, use_cache=False)
        assert_close(remote(**inputs, cache=cache).logits, local(**inputs).logits)


def test_right_padding_and_loss(client):
    input_ids = PROMPTS.flip(1)
    inputs = {"attention_mask": input_ids != 0, "labels": input_ids.masked_fill(input_ids == 0, -100)}
    compare_with_local_cache(client, lambda model, cache: model(input_ids, cache=cache, **inputs).loss)


CACHE_CALLS = [
    ("crop", -3),
    ("crop", 0),
    ("crop", -100),
    ("crop", torch.tensor(-2)),
    ("crop", np.int64(-2)),
    ("reorder_cache", torch.tensor([2, 2, 0])),
    ("reorder_cache", torch.tensor([1, 2, 0], dtype=torch.int32)),
    ("batch_select_indices", torch.tensor([-1, 0])),
    ("batch_select_indices", torch.tensor([True, False, True])),
    ("batch_select_indices", [2, -3, 2]),
    ("batch_select_indices", [False, True, True]),
    ("batch_select_indices", (1, 0)),
    ("batch_select_indices", np.array([1, 1])),
    ("batch_select_indices", slice(1, None)),
    ("batch_repeat_interleave", 2),
    ("batch_repeat_interleave", torch.tensor(2)),
    ("batch_repeat_interleave", torch.tensor([2, 0, 1])),
]


@pytest.mark.parametrize(("method", "argument"), CACHE_CALLS, ids=str)
def test_cache_method_matches_local_cache(client, method, argument):
    reference = DynamicCache()
    reference.update(*torch.zeros(2, 3, 1, 8, 1), 0)
    getattr(reference, method)(argument)
    next_tokens = torch.arange(2 * len(reference.layers[0].keys)).reshape(-1, 2) + 3

    def run_model(model, cache):
        getattr(cache, method)(argument)  # This has no effect on an empty cache.
        model(UNPADDED_PROMPTS, cache=cache)
        getattr(cache, method)(argument)
        assert isinstance(cache.get_seq_length(), int)
        return [model(next_tokens + step, cache=cache).logits for step in range(2)], list_layer_lengths(cache)

    compare_with_local_cache(client, run_model)


@pytest.mark.parametrize(
    "clear_cache", [lambda cache: cache.reset(), lambda cache: cache.crop(-8)], ids=["reset", "crop"]
)
def test_emptied_cache_accepts_another_batch_size(client, clear_cache):
    local, remote = get_model_pair("llama")
    with RemoteCache(client) as cache:
        remote(UNPADDED_PROMPTS, cache=cache)
        clear_cache(cache)
        assert_close(generate_with_logits(remote, cache=cache), generate_with_logits(local))
        assert len(client.list_caches()["caches"]) == 2 * 2


def test_invalid_cache_call_is_named_and_changes_nothing(client):
    local, remote = get_model_pair("llama")
    with RemoteCache(client) as cache:
        remote(UNPADDED_PROMPTS[:, :5], cache=cache)
        with pytest.raises(ValueError, match="crop: got 3"):
            cache.crop(3)
        with pytest.raises(IndexError, match="index 3 is out of bounds"):
            cache.batch_select_indices([0, 0, 3])
        with pytest.raises(ValueError, match="outside a model's forward pass"):
            cache.update(*torch.zeros(2, 3, 2, 1, 8), 0)
        with pytest.raises(AttributeError, match="`keys` needs keys and values that a RemoteCache keeps"):
            _ = cache.layers[0].keys
        assert_close(remote(UNPADDED_PROMPTS[:, 5:], cache=cache).logits, local(UNPADDED_PROMPTS).logits[:, 5:])


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gemma4_text"])
def test_prompt_can_be_copied_and_cropped(client, model_type):
    local, remote = get_model_pair(model_type)
    with RemoteCache(client) as prompt_cache:
        remote(PROMPTS[:1], cache=prompt_cache)
        for removed_count in 3, 1:
            prompt = torch.cat([PROMPTS[:1, :-removed_count], torch.tensor([[17, 4]])], 1)
            with deepcopy(prompt_cache) as cache:
                cache.crop(-removed_count)
                assert_close(generate_with_logits(remote, prompt, cache=cache), generate_with_logits(local, prompt))


def test_failed_copy_leaves_no_fork(client):
    _, remote = get_model_pair("llama")
    with RemoteCache(client) as cache:
        remote(PROMPTS, cache=cache)
        client.delete_cache(cache.layers[-1].names[-1])
        with pytest.raises(NotFound):
            deepcopy(cache)
        assert len(client.list_caches()["caches"]) == 2 * 2 - 1


def test_failed_reorder_changes_no_layer(low_quota_client):
    local, remote = get_model_pair("llama")
    with RemoteCache(low_quota_client) as cache:
        remote(UNPADDED_PROMPTS[:, :5], cache=cache)  # 6 names, so only the first layer's fork fits in MAX_NAMES.
        with pytest.raises(OutOfMemory):
            cache.reorder_cache(torch.tensor([2, 1, 0, 0]))
        assert_close(remote(UNPADDED_PROMPTS[:, 5:], cache=cache).logits, local(UNPADDED_PROMPTS).logits[:, 5:])


def test_forward_pass_over_quota_can_be_repeated(low_quota_service, low_quota_client):
    local, remote = get_model_pair("llama")
    tokens = torch.randint(3, 64, (1, 260), generator=torch.Generator().manual_seed(0))
    with RemoteCache(low_quota_client) as cache:
        remote(tokens[:, :250], cache=cache)
        page_bytes = low_quota_client.list_caches()["caches"][0]["bytes"]
        free_bytes = QUOTA_BYTES - int(low_quota_service.read_metric("tilewire_resident_bytes"))
        # Only the first layer's second page fits.
        low_quota_client.put_zeros("filler", [free_bytes - page_bytes * 3 // 2], "uint8")
        with pytest.raises(OutOfMemory):
            remote(tokens[:, 250:], cache=cache)
        low_quota_client.delete_tensor("filler")
        assert sorted(description["length"] for description in low_quota_client.list_caches()["caches"]) == [250, 260]
        assert list_layer_lengths(cache) == [250, 250]
        assert_close(remote(tokens[:, 250:], cache=cache).logits, local(tokens).logits[:, 250:])


def test_prompt_over_quota_can_be_repeated_with_smaller_batch(low_quota_client):
    local, remote = get_model_pair("llama")
    with RemoteCache(low_quota_client) as cache:
        with pytest.raises(OutOfMemory):
            generate_with_logits(remote, PROMPTS.repeat(2, 1), cache=cache)  # 8 names.
        assert_close(generate_with_logits(remote, cache=cache), generate_with_logits(local))


@pytest.mark.parametrize("cached_length", [0, 5])
def test_forward_pass_interrupted_between_layers_is_detected(client, cached_length):
    def raise_error(*_):
        raise MemoryError

    local, remote = get_model_pair("llama")
    new_tokens = UNPADDED_PROMPTS[:, cached_length:]
    with RemoteCache(client) as cache:
        if cached_length:
            remote(UNPADDED_PROMPTS[:, :cached_length], cache=cache)
        with remote.model.layers[1].register_forward_pre_hook(raise_error), pytest.raises(MemoryError):
            remote(new_tokens, cache=cache)
        with pytest.raises(ValueError, match=f"interrupted forward pass .* rolled back to {cached_length} tokens"):
            remote(new_tokens, cache=cache)
        assert_close(remote(new_tokens, cache=cache).logits, local(UNPADDED_PROMPTS).logits[:, cached_length:])


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("use_autocast", [True, False], ids=["autocast", "weights"])
@torch.no_grad()
def test_16_bit_error_is_at_most_twice_that_of_eager(client, model_type, dtype, use_autocast):
    def run_model(model, cache):
        with torch.autocast("cpu", dtype, enabled=use_autocast):
            return torch.cat([model(chunk, cache=cache).logits for chunk in UNPADDED_PROMPTS.split([5, 2, 1], 1)], 1)

    local, remote = get_model_pair(model_type)
    expected = deepcopy(local).double()(UNPADDED_PROMPTS).logits
    if not use_autocast:
        local, remote = deepcopy(local).to(dtype), deepcopy(remote).to(dtype)
    with RemoteCache(client) as cache:
        actual, baseline = run_model(remote, cache), run_model(local, DynamicCache(config=local.config))
    assert actual.dtype == baseline.dtype
    assert (actual - expected).norm() <= 2 * (baseline - expected).norm()


@pytest.mark.parametrize("parameter_name", ["embed_tokens.weight", "layers.1.self_attn.v_proj.weight"])
def test_backward_through_attention_raises(client, parameter_name):
    _, remote = build_model_pair("llama")
    remote.requires_grad_(False).model.get_parameter(parameter_name).requires_grad_()
    with RemoteCache(client) as cache:
        loss = remote(PROMPTS[:1], labels=PROMPTS[:1], cache=cache).loss
    with pytest.raises(RuntimeError, match="backward: the service computes no gradients"):
        loss.backward()


def test_backward_to_cached_tokens_raises(client):
    _, remote = build_model_pair("llama")
    prefix = torch.randn(1, 3, 32, requires_grad=True)
    with RemoteCache(client) as cache:
        remote.requires_grad_(False)(inputs_embeds=prefix, cache=cache)
        loss = remote(PROMPTS[:1], labels=PROMPTS[:1], cache=cache).loss + prefix.square().sum()
    with pytest.raises(RuntimeError, match="backward: the service computes no gradients"):
        loss.backward()


def test_backward_that_does_not_reach_attention_gives_local_gradient(client):
    local, remote = build_model_pair("llama")
    with RemoteCache(client) as cache:
        for model, options in (local, {}), (remote, {"cache": cache}):
            model.model.requires_grad_(False)
            model(PROMPTS[:1], labels=PROMPTS[:1], **options).loss.backward()
    assert_close(remote.lm_head.weight.grad, local.lm_head.weight.grad)


def test_training_mode_is_rejected(client):
    _, remote = build_model_pair("llama")
    with RemoteCache(client) as cache, pytest.raises(ValueError, match=r"call model\.eval\(\)"):
        remote.train()(PROMPTS, cache=cache)


@pytest.mark.parametrize(
    ("model_type", "fields"), [("bert", {"is_decoder": False}), ("gemma3_text", {"use_bidirectional_attention": True})]
)
def test_encoder_needs_empty_cache(client, model_type, fields):
    local, remote = build_model_pair(model_type, AutoModel, **fields)
    with RemoteCache(client) as cache:
        for tokens in UNPADDED_PROMPTS[:2].split(1):
            assert_close(remote(tokens, cache=cache).last_hidden_state, local(tokens).last_hidden_state)
            with pytest.raises(ValueError, match=r"encoder.*cache\.reset\(\)|cache\.reset\(\).*encoder"):
                remote(tokens, cache=cache)
            cache.reset()


@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_encoder_decoder_model_is_named(client, model_type):
    _, remote = build_model_pair(model_type, AutoModelForSeq2SeqLM, is_decoder=False, decoder_start_token_id=1)
    with RemoteCache(client) as cache:
        for argument in cache, EncoderDecoderCache(cache, DynamicCache()):
            with pytest.raises(TypeError, match=r"attention of an encoder .* decoder-only models"):
                generate_with_logits(remote, cache=argument)


def test_cross_attention_is_named(client):
    _, remote = build_model_pair("gpt2", add_cross_attention=True)
    with RemoteCache(client) as cache, pytest.raises(ValueError, match="has cross-attention"):
        remote(PROMPTS, encoder_hidden_states=torch.randn(2, 8, 32), cache=cache)


def test_vision_language_model_with_local_vision_encoder(client):
    config = make_config("gemma3", mm_tokens_per_image=4, image_token_index=63)
    config.vision_config.update({"image_size": 16, "patch_size": 4})
    local = build_model(config, "eager")
    remote = build_model(config, {"text_config": "tilewire", "vision_config": "eager"})
    prompt = torch.tensor([[5, 63, 63, 63, 63, 9, 14]])
    inputs = {"pixel_values": torch.randn(1, 3, 16, 16), "token_type_ids": (prompt == 63).long()}
    with RemoteCache(client) as cache:
        assert_close(
            generate_with_logits(remote, prompt, cache=cache, **inputs), generate_with_logits(local, prompt, **inputs)
        )


def test_incomplete_setup_names_the_missing_part(client):
    local, remote = get_model_pair("llama")
    with pytest.raises(TypeError, match="cache=RemoteCache"):
        generate_with_logits(remote)
    with RemoteCache(client) as cache, pytest.raises(AttributeError, match='attn_implementation="tilewire"'):
        generate_with_logits(local, cache=cache)


def test_async_client_is_rejected(service):
    with pytest.raises(TypeError, match=r"got AsyncClient; give a tilewire\.Client"):
        RemoteCache(AsyncClient(service.url))
