"""Concat: joins two tensors along one dimension. It runs on the copy kernels."""
