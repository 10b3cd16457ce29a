"""A language model generates text while the service holds its KV cache and computes its attention.

pip install '.[huggingface]'
python examples/generate.py [URL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tilewire
from tilewire.huggingface import RemoteCache

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The three primary colours are", "Once upon a time, in a harbour town far to the north,"]


def load_model():
    model = AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=torch.float32, attn_implementation="tilewire")
    return model, AutoTokenizer.from_pretrained(MODEL_NAME, padding_side="left")


def generate_tokens(client, model, inputs, max_new_tokens=20):
    with RemoteCache(client) as cache:
        return model.generate(**inputs, cache=cache, max_new_tokens=max_new_tokens, do_sample=False)


def main(*url):
    model, tokenizer = load_model()
    with tilewire.Client(*url) as client:
        tokens = generate_tokens(client, model, tokenizer(PROMPTS, padding=True, return_tensors="pt"))
    print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n---\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
