"""The Triton source of softmax."""
