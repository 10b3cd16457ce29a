"""The Triton source of elementwise."""
