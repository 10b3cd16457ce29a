"""Converts a validated call into kernel launches. Imports neither torch nor Triton, and accesses no device."""
