"""A whole Llama decoder, from token IDs to the next token, as one pipeline over resident weights."""

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.service.state.support import assert_close
from tilewire import Pipeline, Ref

HEAD_DIM = 16
CONFIG = LlamaConfig(
    vocab_size=97,
    hidden_size=4 * HEAD_DIM,
    intermediate_size=88,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    initializer_range=0.2,
)


def build_decoder(token_ids, position):
    """Return the pipeline, and its steps for the last token's logits and for the next token."""
    steps, (batch_size, length) = Pipeline(), token_ids.shape

    def apply_linear(x, name):
        return steps.matmul(x, Ref(f"{name}.weight").permute(1, 0))

    def apply_norm(x, name, residual):
        out = steps.norm(x, weight=Ref(f"{name}.weight"), residual=residual, eps=CONFIG.rms_norm_eps)
        return out, x if residual is None else out.output("sum")

    positions = np.arange(position, position + length)
    cos, sin = (steps.gather(Ref(name), positions).reshape(length, 1, HEAD_DIM) for name in ("cos", "sin"))
    x, residual = steps.gather(Ref("model.embed_tokens.weight"), token_ids), None
    for layer in range(CONFIG.num_hidden_layers):
        prefix = f"model.layers.{layer}"
        x, residual = apply_norm(x, f"{prefix}.input_layernorm", residual)
        q, k, v = (
            apply_linear(x, f"{prefix}.self_attn.{n}_proj").reshape(batch_size, length, -1, HEAD_DIM) for n in "qkv"
        )
        q, k = (steps.rope(tensor, cos, sin) for tensor in (q, k))
        x = steps.attention(q, k, v, layout="bshd", causal=True, layer=layer)
        x = apply_linear(x.reshape(batch_size, length, -1), f"{prefix}.self_attn.o_proj")
        x, residual = apply_norm(x, f"{prefix}.post_attention_layernorm", residual)
        gate = steps.elementwise(apply_linear(x, f"{prefix}.mlp.gate_proj"), op="silu")
        x = steps.elementwise(gate, apply_linear(x, f"{prefix}.mlp.up_proj"), op="mul")
        x = apply_linear(x, f"{prefix}.mlp.down_proj")
    x, _ = apply_norm(x[:, -1:], "model.norm", residual[:, -1:])
    logits = apply_linear(x.reshape(batch_size, -1), "lm_head")
    return steps, logits, steps.sample(logits)


@torch.no_grad()
def test_a_decoder_generates_the_tokens_of_the_local_model_with_one_request_per_token(client):
    torch.manual_seed(0)
    model, caches = LlamaForCausalLM(CONFIG).eval(), ["first", "second"]
    for name, weight in model.named_parameters():
        client.put_tensor(name, weight.uniform_(0.5, 1.5) if "norm" in name else weight)
    cos, sin = model.model.rotary_emb(torch.ones(1), torch.arange(16)[None])
    client.put_tensor("cos", cos[0])
    client.put_tensor("sin", sin[0])
    for cache in caches:
        client.create_cache(cache, CONFIG.num_key_value_heads, HEAD_DIM, "float32", layers=CONFIG.num_hidden_layers)

    model.double()
    token_ids, position = np.array([[5, 11, 96, 0, 42], [7, 7, 3, 80, 1]]), 0
    for _ in range(5):
        logits, tokens = client.pipeline(
            *build_decoder(token_ids[:, position:], position), cache=caches, position=position
        )
        expected = model(torch.from_numpy(token_ids)).logits[:, -1].numpy()
        assert_close(logits, expected, 1e-4)
        np.testing.assert_array_equal(tokens, expected.argmax(1))
        token_ids, position = np.column_stack([token_ids, tokens]), token_ids.shape[1]
