"""Checks and times the operations on this machine, with PyTorch as the baseline."""
