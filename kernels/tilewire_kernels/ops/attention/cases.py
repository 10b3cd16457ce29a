"""The checks and benchmarks of attention. A shape reads: batch x query heads/KV heads x length x head_dim."""

import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from tilewire_kernels.bench.case import BenchmarkCase
from tilewire_kernels.ops.attention.benchmark_builders import (
    Shape,
    build_decode,
    build_feature_prefill,
    build_float8_decode,
    build_masked,
    build_packed_prefill,
    build_prefill,
    build_ragged_decode,
)

# Model, batch size, query heads, KV heads, length, head_dim, and whether it is causal.
_PREFILL = [
    ("Llama 2 7B", 4, 32, 32, 4096, 128, True),
    ("Llama 2 7B", 4, 32, 32, 4096, 128, False),
    ("Llama 3 8B", 32, 32, 8, 512, 128, True),
    ("Llama 3 8B", 16, 32, 8, 1024, 128, True),
    ("Llama 3 8B", 1, 32, 8, 8192, 128, True),
    ("Llama 3 8B", 1, 32, 8, 32768, 128, True),
    ("Llama 3 70B", 2, 64, 8, 2048, 128, True),
    ("Qwen2.5 7B", 2, 28, 4, 3000, 128, True),
    ("Qwen2.5 14B", 1, 40, 8, 10000, 128, True),
    ("FLUX.1", 1, 24, 24, 4608, 128, False),
    ("Wan 2.1 1.3B", 1, 12, 12, 32760, 128, False),
    ("E5-Mistral", 8, 32, 8, 1000, 128, False),
    ("GPT-2", 32, 12, 12, 1024, 64, True),
    ("Llama 3.2 1B", 2, 32, 8, 8192, 64, True),
    ("gpt-oss", 1, 64, 8, 5000, 64, True),
    ("BERT large", 64, 16, 16, 512, 64, False),
    ("ViT-L/14", 64, 16, 16, 577, 64, False),
    ("Whisper large", 16, 20, 20, 1500, 64, False),
    ("SD3 medium", 2, 24, 24, 4250, 64, False),
    ("CogVideoX 2B", 1, 30, 30, 17776, 64, False),
    ("Gemma 7B", 4, 16, 16, 2048, 256, True),
    ("Gemma 2 9B", 1, 16, 8, 8192, 256, True),
    ("Qwen3-Next", 1, 16, 2, 16384, 256, True),
    ("PaliGemma", 16, 8, 1, 1100, 256, False),
]
_SCORE_OPTIONS: list[tuple[str, str, Shape, dict[str, Any]]] = [
    ("window", "Mistral 7B, 4096", Shape(1, 32, 8, 16384, 16384, 128), {"window": 4096}),
    ("window", "Gemma 3 27B, 1024", Shape(2, 32, 16, 8192, 8192, 128), {"window": 1024}),
    ("softcap", "Gemma 2 27B", Shape(2, 32, 16, 4096, 4096, 128), {"softcap": 50.0}),
    ("softcap", "Gemma 2 9B", Shape(1, 16, 8, 8192, 8192, 256), {"softcap": 50.0}),
    ("ALiBi", "MPT 7B", Shape(4, 32, 32, 2048, 2048, 128), {"alibi": True}),
    ("ALiBi", "BLOOM 560M", Shape(8, 16, 16, 2048, 2048, 64), {"alibi": True}),
]
_LARGE_DECODE = [
    Shape(1, 32, 8, 1, 131072, 128),
    Shape(8, 32, 8, 1, 8192, 128),
    Shape(32, 32, 8, 1, 8192, 128),
    Shape(128, 64, 8, 1, 2048, 128),
    Shape(21, 32, 32, 1, 3000, 128),
    Shape(16, 32, 1, 1, 32768, 128),
    Shape(32, 64, 8, 1, 8192, 64),
    Shape(12, 16, 8, 1, 8000, 256),
]

_IRREGULAR = [
    ("Stable Diffusion 1.5", Shape(4, 8, 8, 4096, 4096, 40), False),
    ("cross-attention", Shape(8, 10, 10, 4096, 77, 64), False),
    ("SigLIP", Shape(32, 16, 16, 729, 729, 72), False),
    ("Phi-3", Shape(2, 32, 32, 4093, 4093, 96), True),
    ("width 160", Shape(8, 8, 8, 1021, 1021, 160), False),
    ("ViT-B/16", Shape(128, 12, 12, 197, 197, 64), False),
    ("short sequences", Shape(1024, 8, 8, 49, 49, 32), False),
    ("one short prompt", Shape(1, 32, 8, 127, 127, 128), True),
    ("one head", Shape(1, 1, 1, 4099, 4099, 128), False),
    ("few queries", Shape(4, 32, 8, 13, 16381, 128), False),
    ("float16", Shape(3, 24, 8, 2039, 2039, 128, torch.float16), True),
    ("float32", Shape(8, 12, 12, 1021, 1021, 64, torch.float32), False),
    ("float32", Shape(1, 16, 16, 2048, 2048, 128, torch.float32), True),
    ("float32 decode", Shape(8, 16, 16, 1, 4093, 128, torch.float32), False),
]
_MASKED = [
    ("padding mask", Shape(32, 12, 12, 512, 512, 64), (32, 1, 1, 512), False),
    ("boolean mask", Shape(2, 32, 32, 2039, 2039, 128), (2, 1, 2039, 2039), False),
    ("added mask", Shape(8, 16, 16, 1024, 1024, 64), (1, 16, 1024, 1024), True),
    ("decode under a mask", Shape(16, 32, 8, 1, 4093, 128), (16, 1, 1, 4093), False),
]


def list_checks(device: torch.device) -> Iterator[BenchmarkCase]:
    prompt, step = Shape(1, 2, 1, 150, 150, 64), Shape(2, 4, 1, 1, 600, 128)
    float32_shape = Shape(1, 1, 1, 70, 70, 40, torch.float32)
    for name, prepare in {
        "prefill": partial(build_prefill, device, prompt._replace(head_dim=128), True),
        "float32": partial(build_prefill, device, float32_shape, False),
        "window, softcap and ALiBi": partial(build_feature_prefill, device, prompt, 40, 2.0, True),
        "packed": partial(build_packed_prefill, device, prompt._replace(dtype=torch.float16), [20, 130], True),
        "decode": partial(build_ragged_decode, device, step, [600, 333]),
        "paged decode": partial(build_decode, device, step._replace(kv_len=300), True),
        "float8 decode": partial(build_float8_decode, device, step._replace(batch=1)),
    }.items():
        yield BenchmarkCase("attention", name, prepare)
    if _is_hopper(device):
        for shape in (Shape(3, 8, 2, 450, 450, 128), Shape(2, 4, 4, 2100, 2100, 64)):
            yield BenchmarkCase("attention", f"Hopper's prefill, {shape}", partial(build_prefill, device, shape, True))


def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)


def list_benchmarks(device: torch.device) -> Iterator[BenchmarkCase]:
    for cases in (
        (_list_cpu_cases,)
        if device.type == "cpu"
        else (_list_prefill_cases, _list_feature_cases, _list_decode_cases, _list_irregular_cases)
    ):
        yield from cases(device)


def _list_cpu_cases(device: torch.device) -> Iterator[BenchmarkCase]:
    for dtype in (torch.float32, torch.bfloat16):
        dtype_name = str(dtype).removeprefix("torch.")
        for shape, causal in (
            (Shape(1, 8, 2, 1024, 1024, 128, dtype), True),
            (Shape(4, 12, 12, 197, 197, 64, dtype), False),
        ):
            yield BenchmarkCase(
                "attention prefill", f"{shape} {dtype_name}", partial(build_prefill, device, shape, causal)
            )
        shape = Shape(2, 32, 8, 1, 4096, 128, dtype)
        yield BenchmarkCase("attention decode", f"{shape} {dtype_name}", partial(build_decode, device, shape))


def _list_prefill_cases(device: torch.device) -> Iterator[BenchmarkCase]:
    for group, portable in (("attention prefill", False), ("attention portable", True))[: 1 + _is_hopper(device)]:
        for model, batch, head_count, kv_head_count, length, head_dim, causal in _PREFILL:
            shape = Shape(batch, head_count, kv_head_count, length, length, head_dim)
            name = f"{model}, {shape}, {'causal' if causal else 'full'}"
            yield BenchmarkCase(group, name, partial(build_prefill, device, shape, causal, portable))


def _list_feature_cases(device: torch.device) -> Iterator[BenchmarkCase]:
    for feature, model, shape, options in _SCORE_OPTIONS:
        yield BenchmarkCase(
            "attention features",
            f"{feature}: {model}, {shape}",
            partial(build_feature_prefill, device, shape, **options),
        )
    for model, head_count, kv_head_count, head_dim, causal in (
        ("Llama 3 8B", 32, 8, 128, True),
        ("ModernBERT", 16, 16, 64, False),
    ):
        lengths = _make_geometric_lengths(16, 100, 4096)
        shape = Shape(1, head_count, kv_head_count, sum(lengths), sum(lengths), head_dim)
        prepare = partial(build_packed_prefill, device, shape, lengths, causal)
        yield BenchmarkCase("attention features", f"packed: {model}, {shape}", prepare)


def _list_decode_cases(device: torch.device) -> Iterator[BenchmarkCase]:
    for group, paged in (("attention decode", False), ("attention paged decode", True)):
        yield from (
            BenchmarkCase(group, str(shape), partial(build_decode, device, shape, paged)) for shape in _LARGE_DECODE
        )
    shape = Shape(1, 32, 8, 1, 4096, 128)
    yield BenchmarkCase("attention short decode", str(shape), partial(build_decode, device, shape))
    for batch in (8, 32):
        shape = Shape(batch, 32, 8, 1, 32768, 128)
        prepare = partial(build_ragged_decode, device, shape, _make_geometric_lengths(batch, 100, 32768))
        yield BenchmarkCase("attention ragged decode", str(shape), prepare)
    for shape in (_LARGE_DECODE[index] for index in (0, 2, 3, 6, 7)):
        yield BenchmarkCase("attention float8 decode", str(shape), partial(build_float8_decode, device, shape))


def _list_irregular_cases(device: torch.device) -> Iterator[BenchmarkCase]:
    for name, shape, causal in _IRREGULAR:
        yield BenchmarkCase("attention awkward", f"{name}, {shape}", partial(build_prefill, device, shape, causal))
    for name, shape, mask, added in _MASKED:
        yield BenchmarkCase("attention awkward", f"{name}, {shape}", partial(build_masked, device, shape, mask, added))


def _make_geometric_lengths(count: int, min_length: int, max_length: int) -> list[int]:
    """Return `count` lengths in a geometric series, shuffled."""
    lengths = [round(min_length * (max_length / min_length) ** (i / (count - 1))) for i in range(count)]
    return random.Random(0).sample(lengths, count)
