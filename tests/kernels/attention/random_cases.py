"""Seeded random attention calls, each with a float64 reference."""

import random
from dataclasses import dataclass, field
from itertools import accumulate

import torch

from tilewire_kernels.ops.attention.reference import compute_reference_attention

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)


@dataclass
class AttentionCase:
    """Sequences without padding: each q is [Hq, Lq, D], and each k and v is [Hk, Lk, head_dim]."""

    q: list
    k: list
    v: list
    options: dict = field(default_factory=dict)
    """Options that the reference implementation also accepts."""
    align: object = "end"
    """"start", "end", or a list with each sequence's `q_offset`."""
    mask: object = None

    def compute_reference(self, dtype, device):
        """Return `out` and `lse`, with all sequences concatenated along their length."""
        results = []
        for row, (q, k, v) in enumerate(zip(self.q, self.k, self.v, strict=True)):
            offsets = {"start": 0, "end": k.shape[1] - q.shape[1]}
            options = {
                **self.options,
                "offset": offsets[self.align] if isinstance(self.align, str) else self.align[row],
            }
            if self.mask is not None:
                max_kv_len = max(k.shape[1] for k in self.k)
                options["mask"] = self.mask.expand(len(self.q), *q.shape[:2], max_kv_len)[row, :, :, : k.shape[1]]
            results.append(
                compute_reference_attention(**move_to_device({"q": q, "k": k, "v": v, **options}, device), dtype=dtype)
            )
        return [torch.cat(parts, 1).double().cpu() for parts in zip(*results, strict=True)]

    def get_arguments(self):
        """Return the call's arguments other than q, k, v and their lengths."""
        alignment = {"align": self.align} if isinstance(self.align, str) else {"q_offset": torch.tensor(self.align)}
        return {**self.options, **alignment, **({} if self.mask is None else {"mask": self.mask})}

    def check_outputs(self, out, lse, device):
        """Assert that the error is at most twice that of unfused PyTorch in the same dtype, plus a rounding floor."""
        dtype = self.q[0].dtype
        references, baselines = self.compute_reference(torch.float64, device), self.compute_reference(dtype, device)
        for name, actual, expected, baseline in zip(("out", "lse"), (out, lse), references, baselines, strict=True):
            actual, finite = actual.double().cpu(), expected.isfinite()
            assert torch.equal(actual[~finite], expected[~finite]), name
            if finite.any():
                floor = torch.finfo(dtype).eps * (8 if dtype == torch.float32 else 1) * expected[finite].abs().max()
                allowed = 2 * (baseline - expected)[finite].nan_to_num(0, 0, 0).abs().max() + floor
                assert (actual - expected)[finite].abs().max() <= allowed, name


def make_random_case(seed, dtypes, max_kv_len, *, ragged_queries=False, ragged_keys=False):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = rng.choice(dtypes)
    kv_dtype = rng.choice([dtype] * 6 + [*FLOAT8])
    sequence_count, kv_head_count = rng.randint(1, 3), rng.randint(1, 2)
    head_count = kv_head_count * rng.choice([1, 1, 2, 3, 8])
    head_dim = rng.choice([1, 8, 20, 64, 64, 64, 72, 128, 128, 128, 192, 256, 576])
    v_head_dim = rng.choice([head_dim] * 8 + [3, 64, 128, 512, 530])
    max_q_len = rng.choice([1, 4, max_kv_len // 8, max_kv_len // 2, max_kv_len // 2])

    def draw_lengths(max_length, ragged):
        drawn = [
            rng.choice([0, max_length, *(rng.randint(1, max_length) for _ in range(8))]) for _ in range(sequence_count)
        ]
        return drawn if ragged else [drawn[0]] * sequence_count

    q_len, kv_len = draw_lengths(max_q_len, ragged_queries), draw_lengths(max_kv_len, ragged_keys)
    case = AttentionCase(
        [torch.randn(head_count, count, head_dim).to(dtype) for count in q_len],
        [torch.randn(kv_head_count, count, head_dim).to(kv_dtype) for count in kv_len],
        [torch.randn(kv_head_count, count, v_head_dim).to(kv_dtype) for count in kv_len],
        align=rng.choice(["start", "end", "end", [rng.randint(-20, max_kv_len) for _ in range(sequence_count)]]),
    )
    option_probabilities = {
        "causal": (0.5, True),
        "window_left": (0.3, rng.randint(0, max_kv_len // 2)),
        "window_right": (0.2, rng.randint(0, max_kv_len // 4)),
        "scale": (0.3, rng.choice([0.3, 0.05, 0.0, -0.1])),
        "softcap": (0.2, rng.choice([1.5, 30.0])),
        "k_scale": (0.2, 0.75),
        "v_scale": (0.2, 2.5),
        "alibi_slopes": (0.2, torch.rand(head_count) / 8),
        "sinks": (0.25, torch.randn(head_count).mul(3).to(rng.choice([dtype, torch.float32]))),
    }
    case.options = {
        name: value for name, (probability, value) in option_probabilities.items() if rng.random() < probability
    }
    if not ragged_queries and rng.random() < 0.3:
        case.mask = _make_random_mask(rng, (sequence_count, head_count, q_len[0], max(kv_len)), dtype)
    return case


def _make_random_mask(rng, scores, dtype):
    shape = [
        size if rng.random() < probability else 1
        for size, probability in zip(scores, (0.5, 0.5, 0.7, 0.9), strict=True)
    ]
    shape = shape[rng.choice([0, 0, 2]) :]
    attends = torch.rand(shape) < 0.7
    added = torch.randn(shape).masked_fill(~attends, -torch.inf)
    return rng.choice([attends, attends, added, added.to(dtype), added.double()])


def move_to_device(arguments, device):
    return {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in arguments.items()}


def pad_sequences(sequences):
    """Return [B, H, max_length, head_dim], with NaN in the padding."""
    head_count, _, head_dim = sequences[0].shape
    max_kv_len = max(sequence.shape[1] for sequence in sequences)
    batch = torch.full((len(sequences), head_count, max_kv_len, head_dim), torch.nan, device=sequences[0].device)
    for row, sequence in zip(batch, sequences, strict=True):
        row[:, : sequence.shape[1]] = sequence.float()
    return batch.to(sequences[0].dtype)


def pack_sequences(sequences):
    """Return [total, H, head_dim] and the cumulative sequence lengths."""
    tokens = torch.cat([sequence.float().transpose(0, 1) for sequence in sequences]).to(sequences[0].dtype)
    return tokens, torch.tensor([0, *accumulate(sequence.shape[1] for sequence in sequences)], dtype=torch.int32)


def concatenate_sequences(result, is_packed, layout):
    """Convert `out` or `lse` to the layout that `AttentionCase.check_outputs` takes."""
    if is_packed:
        return result.transpose(0, 1)
    return result.movedim(2 if layout == "bshd" else 1, 0).flatten(1, 2)
