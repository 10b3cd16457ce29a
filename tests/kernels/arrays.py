"""Bit-exact conversion between NumPy arrays and torch tensors, bfloat16 and float8 included."""

import ml_dtypes  # noqa: F401 - registers NumPy dtypes for bfloat16 and float8
import numpy as np
import torch


def to_torch(array, device):
    if not array.size:
        return torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=device)
    raw = torch.from_numpy(np.array(array, order="C").reshape(-1).view(np.uint8))
    return raw.to(device).view(getattr(torch, array.dtype.name)).view(array.shape)


def to_numpy(tensor):
    dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.cpu().reshape(-1))
    return flat.view(torch.uint8).numpy().view(dtype).reshape(tensor.shape)


def make_random_bits(rng, shape, dtype):
    """Draw uniformly from all bit patterns, so that NaN payloads and subnormals occur."""
    dtype = np.dtype(dtype)
    raw = rng.integers(0, 2 if dtype == np.bool_ else 256, int(np.prod(shape)) * dtype.itemsize, np.uint8)
    return raw.view(dtype).reshape(shape)
