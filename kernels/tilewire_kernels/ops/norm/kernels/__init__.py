"""The Triton source of norm."""
