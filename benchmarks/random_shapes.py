"""Times the kernels on random shapes, for which nothing was tuned, and lists the worst ratios first.

python -m benchmarks.random_shapes [PATTERN] --seed 1

Tiny calls use wall-clock time, because host overhead dominates them.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod
from random import Random

import click
import torch

from tilewire_kernels.bench import report, runner, timing
from tilewire_kernels.bench.case import BenchmarkCase, BenchmarkInstance
from tilewire_kernels.ops.attention import benchmark_builders
from tilewire_kernels.ops.copy import cases as copy
from tilewire_kernels.ops.matmul import cases as matmul
from tilewire_kernels.ops.reduce import cases as reduce
from tilewire_kernels.runtime.devices import choose_device, describe_device, open_backend
from tilewire_kernels.runtime.dispatch import Dispatcher

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
INTEGER_DTYPES = (torch.uint8, torch.int16, torch.int32, torch.int64)
DIMENSION_SIZES = (3, 7, 13, 31, 40, 64, 72, 96, 127, 256, 509, 768, 1021, 4099)
HEAD_DIMS = (40, 64, 72, 96, 128)
TINY_ELEMENT_COUNT = 1 << 11


def draw_shape(rng: Random, element_count: int, min_rank: int) -> tuple[int, ...]:
    sizes: list[int] = []
    for _ in range(rng.randint(min_rank, 4) - 1):
        sizes.append(rng.choice([size for size in DIMENSION_SIZES if 2 * size * prod(sizes) <= element_count] or [1]))
    sizes.append(element_count // prod(sizes) + rng.randrange(2))
    return tuple(rng.sample(sizes, len(sizes)))


def draw_reduce(rng: Random, group: str, device: torch.device, element_count: int) -> BenchmarkCase:
    shape, dtype = draw_shape(rng, element_count, 1), rng.choice(FLOAT_DTYPES * 3 + INTEGER_DTYPES)
    op = rng.choice(["sum", "max", "argmin", *(["mean", "var", "l2", "logsumexp"] if dtype in FLOAT_DTYPES else [])])
    dims = sorted(rng.sample(range(len(shape)), 1 if op == "argmin" else rng.randint(1, max(len(shape) - 1, 1))))
    if op == "var" and prod(shape[dim] for dim in dims) == 1:
        op = "mean"  # One element has no variance.
    return reduce.make_case(
        group, device, reduce.ReduceCase("reduce", op, shape, tuple(dims), dtype), element_count == TINY_ELEMENT_COUNT
    )


def draw_copy(rng: Random, group: str, device: torch.device, element_count: int) -> BenchmarkCase:
    shape, dtype = draw_shape(rng, element_count, 2), rng.choice(FLOAT_DTYPES + INTEGER_DTYPES)
    order, skipped_count = rng.sample(range(len(shape)), len(shape)), rng.choice([0, 0, 1]) * (shape[-1] > 1)
    name = f"copy {'[..., 1:] ' * skipped_count}as {''.join(map(str, order))}"
    out_dtype = rng.choice([dtype, dtype, rng.choice(FLOAT_DTYPES)])
    return copy.make_copy_case(
        group, device, (name, shape, lambda x: x[..., skipped_count:].permute(order), dtype, out_dtype)
    )


def draw_attention(rng: Random, group: str, device: torch.device, element_count: int) -> BenchmarkCase:
    kind, head_dim, dtype = (
        rng.choice(["full", "causal", "masked", "decode"]),
        rng.choice(HEAD_DIMS),
        rng.choice(FLOAT_DTYPES),
    )
    token_count = max(element_count // head_dim, 2)
    kv_len = min(rng.choice([77, 257, 1021, 2039]) * (4 if kind == "decode" else 1), token_count)
    kv_heads = min(rng.choice([2, 5, 8]), token_count // kv_len)
    # PyTorch's fused kernels do not support grouped-query attention with a mask, or in float32.
    group_size = 1 if kind == "masked" or dtype == torch.float32 else rng.choice([1, 4])
    batch = max(token_count // kv_len // kv_heads // (1 if kind == "decode" else 4 * group_size), 1)
    shape = benchmark_builders.Shape(
        batch, kv_heads * group_size, kv_heads, 1 if kind == "decode" else kv_len, kv_len, head_dim, dtype
    )
    prepare = {
        "masked": partial(
            benchmark_builders.build_masked,
            device,
            shape,
            (batch, 1, rng.choice([1, kv_len]), kv_len),
            rng.random() < 0.5,
        ),
        "decode": partial(benchmark_builders.build_decode, device, shape),
    }.get(kind, partial(benchmark_builders.build_prefill, device, shape, kind == "causal"))
    return BenchmarkCase(group, f"{kind} attention {shape} {str(dtype).removeprefix('torch.')}", prepare)


def draw_matmul(rng: Random, group: str, device: torch.device, element_count: int) -> BenchmarkCase:
    dtype, row_count = rng.choice(FLOAT_DTYPES), rng.choice([1, 7, 61] + [509] * (element_count > TINY_ELEMENT_COUNT))
    inner_size = rng.randint(round(element_count**0.5) // 2, round(element_count**0.5) * 2)
    return matmul.make_dense_case(
        group, device, dtype, row_count, element_count // inner_size, inner_size, rng.choice([None, dtype])
    )


def use_wall_clock(case: BenchmarkCase) -> BenchmarkCase:
    def prepare_instance() -> BenchmarkInstance:
        instance = case.prepare()
        # A compiled function's guards alone cost more than an eager call.
        baselines = {name: call for name, call in instance.baselines.items() if name != "compiled"}
        return replace(instance, baselines=baselines, nbytes=0, flops=0, host_bound=True)

    return replace(case, prepare=prepare_instance)


def draw_cases(seed: int, device: torch.device, count: int) -> Iterator[BenchmarkCase]:
    usual_element_count = 1 << (19 if device.type == "cpu" else 23)
    for draw in draw_reduce, draw_copy, draw_attention, draw_matmul:
        for size, element_count in {
            "tiny": TINY_ELEMENT_COUNT,
            "usual": usual_element_count,
            "large": 10 * usual_element_count,
        }.items():
            group = f"{draw.__name__.removeprefix('draw_')}, {size}"
            rng = Random(f"{seed} {group}")
            cases = (draw(rng, group, device, element_count) for _ in range(count))
            yield from map(use_wall_clock, cases) if element_count == TINY_ELEMENT_COUNT else cases


@click.command(help=__doc__)
@click.argument("pattern", default="")
@click.option("--seed", default=1)
@click.option("--count", default=10, help="Shapes for each operation and size.")
def main(pattern: str, seed: int, count: int) -> None:
    device = choose_device()
    cases = [case for case in draw_cases(seed, device, count) if re.search(pattern, f"{case.group} {case.name}")]
    bandwidth = timing.measure_copy_bandwidth(device)
    click.echo(f"{describe_device(device)}, torch {torch.__version__}")
    measurements = list(runner.measure_cases(cases, {"tilewire": Dispatcher(open_backend(device))}))
    for measurement in sorted(
        measurements, key=lambda m: min(report.compute_speedups(m, "tilewire").values(), default=0)
    ):
        click.echo("\n".join(report.format_measurement(measurement, bandwidth)))
    click.echo("\n" + "\n".join(report.format_summary(measurements, bandwidth)))
    if not all(measurement.correct for measurement in measurements):
        raise click.ClickException("some results were wrong")


if __name__ == "__main__":
    main()
