"""Helpers that compare a model's results under remote attention with its local results."""

import torch

# The second prompt is left-padded. Both are longer than the tiny models' windows.
PROMPTS = torch.tensor([[5, 9, 14, 3, 22, 41, 8, 19], [0, 0, 0, 7, 30, 11, 6, 25]])


def generate_with_logits(model, prompts=PROMPTS, **options):
    """Return the generated sequences and the logits of every step."""
    defaults = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False, "attention_mask": (prompts != 0).long()}
    torch.manual_seed(0)
    output = model.generate(prompts, **defaults | options, output_logits=True, return_dict_in_generate=True)
    return output.sequences, torch.stack(output.logits)


def assert_close(actual, expected):
    """The tolerance allows for float32 rounding. `test_huggingface_sweep` shows that one dropped key exceeds it."""
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
