"""Softmax and log-softmax along one dimension."""
