"""Moves a batch's tensors between the arena and the device."""
