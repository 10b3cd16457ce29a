"""Captures the inputs and output of one attention layer of a real model.

For a machine with no network: run `python -m tests.examples.capture FILE` elsewhere, and set TILEWIRE_TEST_CAPTURE.
"""

import sys

import torch
from safetensors.torch import save_file

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER_INDEX = 11
TEXT = "The river rose all night, and by morning the ferry could not cross, so the farmers waited on the bank. " * 7


def capture_attention_layer():
    """Return q, k, v and the model's eager attention output, each [1, heads, tokens, 64]."""
    from transformers import AttentionInterface, AttentionMaskInterface, AutoModel, AutoTokenizer
    from transformers.masking_utils import eager_mask
    from transformers.models.llama.modeling_llama import eager_attention_forward

    captured = {}

    def record_attention(module, q, k, v, *arguments, **options):
        out, weights = eager_attention_forward(module, q, k, v, *arguments, **options)
        captured.update(q=q, k=k, v=v, out=out.transpose(1, 2))
        return out, weights

    AttentionInterface.register("record_attention", record_attention)
    AttentionMaskInterface.register("record_attention", eager_mask)
    model = AutoModel.from_pretrained(
        MODEL_NAME, dtype=torch.float32, attn_implementation="record_attention", num_hidden_layers=LAYER_INDEX + 1
    )
    with torch.no_grad():
        model(**AutoTokenizer.from_pretrained(MODEL_NAME)(TEXT, return_tensors="pt"))
    return {name: tensor.contiguous() for name, tensor in captured.items()}


if __name__ == "__main__":
    save_file(capture_attention_layer(), sys.argv[1])
