"""Each causal model type in `transformers` gives its eager result with RemoteCache, or an error that names the cause.

By default this runs one model type of each kind. Set TILEWIRE_TEST_ALL_MODELS=1 to run every type.
"""

import os
import re
from contextlib import contextmanager

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.examples.generation import PROMPTS, assert_close, generate_with_logits
from tests.examples.tiny_models import build_model_pair
from tilewire.huggingface import RemoteCache

REPRESENTATIVE_TYPES = [
    "llama",
    "gpt2",  # A different scale in each layer.
    "gemma2",  # Sliding windows and softcap.
    "gpt_oss",  # Attention sinks.
    "llama4_text",  # Chunked attention.
    "moshi",  # A window that only its cache applies; does not pass `use_cache` to its layers.
    "gemma4_text",  # Layers that share keys and values, and have fewer queries than new keys.
    "bigbird_pegasus",  # Causal only through its mask.
    "mllama",  # Skips its cross-attention layers for text.
    "bloom",  # Does not use the attention interface.
    "mpt",  # The same, and fails without a mask.
    "deepseek_v3",  # Caches latent vectors.
    "deepseek_v32",  # Sparse attention with an indexer.
    "jamba",  # Starts with a recurrent layer.
    "lfm2_moe",  # Starts with an attention layer, and has a convolution layer.
    "dory",  # Runs layers in a loop.
]
MODEL_TYPES = (
    list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) if os.environ.get("TILEWIRE_TEST_ALL_MODELS") else REPRESENTATIVE_TYPES
)

# For each pattern of an error message, the model types that raise it. Every other type must give the local result.
REJECTED_TYPES = {
    "uses them outside attention": """axk1 big_bird bloom cpmant deepseek_v2 deepseek_v3 diffllama doge glm4_moe_lite
        gpt_neox_japanese jetmoe longcat_flash megatron-bert minicpm3 mpt mvp prophetnet rembert roformer sarvam_mla
        trocr xglm xlm youtu""",
    "layers, whose state needs a local cache": """axk2 deepseek_v32 deepseek_v4 dots3_note dots3_note_text glm_moe_dsa
        hy_v4 kolibri1_1 lfm2_moe recurrent_gemma""",
    "convolution or recurrent state": """bailing_hybrid bamba falcon_h1 falcon_mamba granitemoehybrid inkling_text
        inkling2_text inkling2_loop_text jamba kimi_linear lara_mini lfm3 mamba mamba2 nemotron_h olmo_hybrid qwen3_5
        qwen3_5_moe qwen3_5_moe_text qwen3_5_text qwen3_next qwen4 qwen4_exp qwen4_exp_text qwen4_moe qwen4_moe_text
        qwen4_text zamba zamba2 zaya""",
    "uses cache layer 2, but its configuration has 2 layers": "dory",
    # `transformers` itself raises the remaining errors.
    "MiniMax uses cache of its own": "minimax",
    "'RemoteCache' object has no attribute 'rnn_state'": "xlstm",
    re.escape("not used by the model: ['cache']"): "openai-gpt",
}
ERROR_PATTERNS = {name: pattern for pattern, names in REJECTED_TYPES.items() for name in names.split()}
# These look up their attention class in a table of their own, so they do not load with attn_implementation="tilewire".
UNLOADABLE_TYPES = {"git", "gpt_neo"}
# These ignore the `cache` argument and compute locally.
LOCAL_TYPES = {"reformer", "rwkv", "xlnet"}
SKIPPED_TYPES = {
    "blt": "its local `generate` fails to create a cache",
    "gemma3n": "its vision encoder needs timm and Pillow; gemma3n_text is its language model",
    "gemma4_assistant": "a draft head that cannot run alone",
    "gemma4_unified_assistant": "a draft head that cannot run alone",
    "musicgen": "AutoModelForCausalLM cannot build it from its configuration",
    "musicgen_melody": "AutoModelForCausalLM cannot build it from its configuration",
}


@contextmanager
def allow_error(pattern):
    try:
        yield
    except (TypeError, ValueError) as error:
        if not re.search(pattern, str(error)):
            raise


def hide_one_key(monkeypatch, client):
    """Make every decode step ignore the token before the new one."""
    attention = client.attention

    def attend_without_key(q, k, v, mask, position, **options):
        if position:
            is_visible = torch.arange(position + k.shape[2]) != position - 1
            mask = is_visible if mask is None else mask.where(is_visible, False if mask.dtype == torch.bool else -1e30)
        return attention(q, k, v, mask=mask, position=position, **options)

    monkeypatch.setattr(client, "attention", attend_without_key)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@torch.no_grad()
def test_model_type_gives_local_result_or_named_error(client, monkeypatch, model_type):
    if model_type in SKIPPED_TYPES:
        pytest.skip(SKIPPED_TYPES[model_type])
    if model_type in UNLOADABLE_TYPES:
        with pytest.raises(KeyError, match="tilewire"):
            build_model_pair(model_type)
        return
    local, remote = build_model_pair(model_type)

    def compare_generation(prompts, **options):
        with RemoteCache(client) as cache:
            assert_close(
                generate_with_logits(remote, prompts, cache=cache, **options),
                generate_with_logits(local, prompts, **options),
            )

    with allow_error("cache=RemoteCache"):
        assert_close(remote(PROMPTS[:1]).logits, local(PROMPTS[:1]).logits)

    if model_type in ERROR_PATTERNS:
        for prompts in PROMPTS[:1], PROMPTS:
            with pytest.raises((AttributeError, TypeError, ValueError), match=ERROR_PATTERNS[model_type]):
                compare_generation(prompts)
        return

    compare_generation(PROMPTS[:1])
    compare_generation(PROMPTS)
    with allow_error("use_cache"):
        compare_generation(PROMPTS[:1], use_cache=False)
    if model_type in LOCAL_TYPES:
        return
    compare_generation(PROMPTS[:1], prefill_chunk_size=3)
    with RemoteCache(client) as cache, pytest.raises(ValueError, match="output_attentions"):
        remote(PROMPTS, cache=cache, output_attentions=True)

    hide_one_key(monkeypatch, client)
    with pytest.raises(AssertionError, match=r"not (close|equal)"):
        compare_generation(PROMPTS[:1])
