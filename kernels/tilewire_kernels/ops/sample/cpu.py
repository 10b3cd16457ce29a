"""Sampling on the CPU. `kernels/sample.py` describes the algorithm; here, a sort finds the cutoff."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tilewire_kernels.ops.norm.cpu import map_row_blocks
from tilewire_kernels.ops.sample.spec import PARAMETER_DTYPES
from tilewire_kernels.runtime.arrays import TORCH_DTYPES
from tilewire_kernels.specs.operation import Layouts, Options


def compute_outputs(inputs: Mapping[str, Tensor], options: Options, outputs: Layouts) -> dict[str, Tensor]:
    logits = inputs["logits"]
    values = {"temperature": float("seed" in inputs), "top_k": 0, "top_p": 1.0, "seed": 0, **inputs}
    parameters = {
        name: torch.as_tensor(values[name], dtype=TORCH_DTYPES[dtype], device="cpu").expand(len(logits))[:, None]
        for name, dtype in PARAMETER_DTYPES.items()
    }
    (tokens,) = map_row_blocks(_sample_tokens, {"logits": logits, **parameters}, [None])
    return {"out": tokens[:, 0]}


def _sample_tokens(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, seed: Tensor) -> tuple[Tensor]:
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32)).nan_to_num(-torch.inf, torch.inf, -torch.inf)
    greedy_tokens = torch.from_numpy(logits.numpy().argmax(1, keepdims=True))
    row_max = logits.gather(1, greedy_tokens)
    is_random = (temperature > 0) & (row_max > -torch.inf)
    if not is_random.any():
        return (greedy_tokens,)
    factor = 8 / temperature.clamp(2.0**-124, torch.finfo(torch.float32).max).to(logits.dtype)
    compute_weights = partial(_compute_weights, row_max=row_max, factor=factor)

    cutoff, tie_count = torch.full_like(row_max, -torch.inf), torch.zeros_like(top_k)
    has_top_k, has_top_p = (top_k > 0) & (top_k < logits.shape[1]), top_p < 1
    columns = None
    if has_top_k.all():  # Drops the columns that no row can keep, which changes no sum.
        min_kept = logits.topk(int(top_k.max()), sorted=False).values.amin(1, keepdim=True)
        columns = torch.from_numpy(np.flatnonzero((logits.numpy() >= min_kept.numpy()).any(0)))
        logits = logits[:, columns]
    if (is_filtered := has_top_k | has_top_p).any():
        kept_count = top_k.where(has_top_k, logits.shape[1])
        descending = -torch.from_numpy(np.sort(-logits.numpy(), 1)[:, : int(kept_count.max())])
        masses = compute_weights(descending).cumsum_(1)
        min_mass = (top_p * masses.gather(1, kept_count - 1)).clamp_(min=1)
        kept_count = torch.where(has_top_p, (masses < min_mass).sum(1, keepdim=True) + 1, kept_count)
        cutoff = descending.gather(1, kept_count - 1).where(is_filtered, cutoff)
        tie_count = kept_count - (descending > cutoff).sum(1, keepdim=True)

    masses = compute_weights(logits).masked_fill_(logits <= cutoff, 0).cumsum_(1)
    mass_above, tie_weight = masses[:, -1:], compute_weights(cutoff)
    quantile = _generate_uniform(seed) * (mass_above + tie_count * tie_weight)
    tokens = torch.searchsorted(masses.contiguous(), quantile, right=True)
    if (is_tie := quantile >= mass_above).any():
        tie_index = ((quantile - mass_above) / tie_weight).minimum(tie_count - 1)
        tokens = torch.where(is_tie, ((logits == cutoff).cumsum(1) <= tie_index).sum(1, keepdim=True), tokens)
    tokens = tokens.where(is_random, 0)
    return ((tokens if columns is None else columns[tokens]).where(is_random, greedy_tokens),)


def _compute_weights(logits: Tensor, row_max: Tensor, factor: Tensor) -> Tensor:
    """Return exp((logits - row_max) / temperature) as float64. `factor` is 8 / temperature."""
    return (logits / 8).sub_(row_max / 8).mul_(factor).exp_().masked_fill_(logits == row_max, 1).double()


def _generate_uniform(seed: Tensor) -> Tensor:
    """Return the first output of SplitMix64 for each `seed`, as a float64 in [0, 1)."""
    state = seed.numpy().astype(np.uint64) + 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return torch.from_numpy(((state ^ (state >> 31)) >> 11) * 2.0**-53)
