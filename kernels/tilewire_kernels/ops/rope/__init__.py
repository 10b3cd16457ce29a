"""Rope: rotary position embedding."""
