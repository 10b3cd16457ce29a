"""The Triton source of sample."""
