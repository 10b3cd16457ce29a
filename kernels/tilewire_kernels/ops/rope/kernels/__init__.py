"""The Triton source of rope."""
