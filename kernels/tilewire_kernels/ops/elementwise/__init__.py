"""Elementwise: arithmetic, activations, comparisons and selection over broadcast operands."""
