"""The Triton source of gather."""
