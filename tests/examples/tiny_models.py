"""Builds tiny models with random weights from the default configuration of any `transformers` model type."""

from copy import deepcopy

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig

MAX_PARAMETER_COUNT = 5_000_000
LAYER_COUNT = 2
WINDOW = 4
VOCABULARY_SIZE = 64
# Each key is a list of configuration fields. A field is set only if the model type has it.
TINY_FIELDS = {
    "vocab_size vocab_size_per_layer_input encoder_hash_byte_group_vocab": VOCABULARY_SIZE,
    "hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width": 32,
    "input_embedding_size output_embedding_size attention_hidden_size hidden_size_global": 32,
    "adapter_in_dim adapter_out_dim adapter_input_size": 32,
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers": LAYER_COUNT,
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim global_head_dim d_kv kv_channels dim_head d_head rotary_dim v_head_dim": 8,
    "qk_rope_head_dim qk_nope_head_dim kv_lora_rank q_lora_rank hidden_size_per_layer_input": 8,
    "intermediate_size ffn_dim d_ff d_inner dff dim_ff n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size": 16,
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp": 16,
    "expert_ffn_hidden_size dense_intermediate_size": 16,
    "num_experts num_local_experts n_routed_experts moe_num_experts": 4,
    "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts": 2,
    "n_group num_expert_group topk_group n_shared_experts first_k_dense_replace max_window_layers": 1,
    "num_kv_shared_layers": 0,
    "per_layer_config": None,
    "mamba_n_heads mamba_d_head mamba_d_state mamba_chunk_size linear_head_dim linear_key_head_dim": 8,
    "linear_value_head_dim index_head_dim indexer_head_dim swa_head_dim": 8,
    "unpadded_vocab_size pronunciation_vocab_size shape_vocab_size": VOCABULARY_SIZE,
    "sliding_window sliding_window_size attention_chunk_size attention_window_size window_size": WINDOW,
    "use_sliding_window is_decoder use_cache": True,
    "max_position_embeddings n_positions": 64,
    "attn_logit_softcapping": 1.0,
    "pad_token_id": 0,
    "bos_token_id decoder_start_token_id": 1,
    "eos_token_id": 2,
    "num_blocks": 1,
}
TINY_VALUES = {field: value for fields, value in TINY_FIELDS.items() for field in fields.split()}
SHARED_KV = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
ROPE = {"rope_type": "default", "rope_theta": 10000.0}
# Fields that a model type needs for its tiny configuration to be valid, or to use a feature that its default omits.
MODEL_FIELDS = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [1, 1, 2]}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 0, "layer_types": None},
    "dots3_note_text": {"head_dim": 16},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": SHARED_KV | {"intermediate_size": 16, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": SHARED_KV,
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "inkling2_loop_text": {
        "num_hidden_layers": 3,
        "layer_types": None,
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 2,
        "n_layers_per_attn_res_block": 1,
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["full_attention", "conv"]},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_budget": 4, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [16, 16], "attn_layers": ["local", "local"]},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 64,
    },
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"], "attention_hidden_size": 64},
    "zaya": {"num_experts_per_tok": 1},
}


def get_tiny_fields(default_config):
    """Return the constructor arguments that shrink `default_config` and its sub-configurations."""
    fields = {}
    for name, value in default_config.to_dict().items():
        if name in default_config.sub_configs and isinstance(getattr(default_config, name), PreTrainedConfig):
            sub_config = getattr(default_config, name)
            fields[name] = get_tiny_fields(sub_config) | {"model_type": sub_config.model_type}
        elif name in TINY_VALUES and not isinstance(value, list):
            fields[name] = TINY_VALUES[name]
        elif name == "layer_types" and value and name in default_config.__dataclass_fields__:
            # One layer of each type. Qwen-style defaults have no sliding layer, although the model supports one.
            layer_types = ["sliding_attention", *value] if hasattr(default_config, "use_sliding_window") else value
            fields[name] = (list(dict.fromkeys(layer_types)) * LAYER_COUNT)[:LAYER_COUNT]
    if "kv_lora_rank" in fields:  # Latent attention has one key head for each query head.
        fields["num_key_value_heads"] = 4
    return fields | deepcopy(MODEL_FIELDS.get(default_config.model_type, {}))


def make_config(model_type, **overrides):
    config_class = CONFIG_MAPPING[model_type]
    return config_class(**get_tiny_fields(config_class()) | overrides)


def build_model(config, attn_implementation, auto_class=AutoModelForCausalLM):
    """Return a model in evaluation mode whose weights depend only on `config`.

    The default initialization makes attention almost uniform, which would hide wrong scores. These weights give
    queries and keys of about unit variance.
    """
    with torch.device("meta"):
        parameter_count = auto_class.from_config(deepcopy(config), attn_implementation="eager").num_parameters()
    assert parameter_count <= MAX_PARAMETER_COUNT, f"{config.model_type} has {parameter_count} parameters"
    torch.manual_seed(0)
    model = auto_class.from_config(deepcopy(config), attn_implementation=attn_implementation, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model.eval()


def build_model_pair(model_type, auto_class=AutoModelForCausalLM, **overrides):
    """Return two models with equal weights: one with local eager attention, and one with remote attention."""
    config = make_config(model_type, **overrides)
    return build_model(config, "eager", auto_class), build_model(config, "tilewire", auto_class)
