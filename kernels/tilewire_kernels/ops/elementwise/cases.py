"""The checks and benchmarks of elementwise."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from tilewire_kernels.bench.case import (
    BenchmarkCase,
    BenchmarkInstance,
    compile_static,
    compute_relative_error,
    make_random_tensor,
)
from tilewire_kernels.specs.layout import Shape

_BASELINES: dict[str, Callable[..., Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
_TOLERANCES = {torch.bfloat16: 3e-3, torch.float16: 4e-4, torch.float32: 1e-6}


def list_checks(device: torch.device) -> Iterator[BenchmarkCase]:
    yield _make_case(device, "gelu", torch.bfloat16, [(33, 72)])
    yield _make_case(device, "mul", torch.bfloat16, [(33, 72), (33, 1)])
    yield _make_case(device, "where", torch.float16, [(3, 1, 40), (3, 5, 40), (40,)])
    yield _make_case(device, "sin", torch.float32, [(7, 37)])


def list_benchmarks(device: torch.device) -> Iterator[BenchmarkCase]:
    shape = rows, columns = 1024 if device.type == "cpu" else 32768, 4096
    for dtype in torch.bfloat16, torch.float32:
        yield from (_make_case(device, op, dtype, [shape]) for op in ("relu", "silu", "gelu", "gelu_tanh"))
        yield from (_make_case(device, "add", dtype, [shape, other]) for other in (shape, (columns,), (rows, 1)))
        yield _make_case(device, "where", dtype, [shape] * 3)


def _make_case(device: torch.device, op: str, dtype: torch.dtype, shapes: Sequence[Shape]) -> BenchmarkCase:
    name = f"{op} {str(dtype).removeprefix('torch.')} {', '.join(' x '.join(map(str, shape)) for shape in shapes)}"
    return BenchmarkCase("elementwise", name, partial(_build_elementwise, device, op, dtype, shapes))


def _build_elementwise(device: torch.device, op: str, dtype: torch.dtype, shapes: Sequence[Shape]) -> BenchmarkInstance:
    dtypes = torch.bool if op == "where" else dtype, dtype, dtype
    operands = [make_random_tensor(*pair, device) for pair in zip(shapes, dtypes, strict=False)]
    baseline = _BASELINES.get(op) or getattr(torch, op)
    return BenchmarkInstance(
        run_tilewire=lambda run: run("elementwise", **dict(zip("abc", operands, strict=False)), op=op),
        error=lambda result: compute_relative_error(
            result, baseline(*(x.double() if x.is_floating_point() else x for x in operands))
        ),
        tolerance=_TOLERANCES[dtype],
        baselines={
            "eager": partial(baseline, *operands),
            "compiled": partial(compile_static(lambda *tensors: baseline(*tensors)), *operands),
        },
        nbytes=sum(x.nbytes for x in operands) + max(x.numel() for x in operands) * dtype.itemsize,
    )
