"""Copy's checks and benchmarks."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tilewire_kernels.bench.case import BenchmarkCase, BenchmarkInstance, compile_static, make_random_tensor
from tilewire_kernels.specs.layout import Shape

BF16, F16, F32, F64, U8 = torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.uint8
View = Callable[[Tensor], Tensor]
CopyCase = tuple[str, Shape, View, torch.dtype, torch.dtype]


def _make_permute_case(
    name: str, shape: Shape, order: Shape, dtype: torch.dtype, out_dtype: torch.dtype | None = None
) -> CopyCase:
    return name, shape, lambda x: x.permute(order), dtype, out_dtype or dtype


_LAYOUT_CHANGES = [
    _make_permute_case("transpose", (16384, 16384), (1, 0), BF16),
    _make_permute_case("transpose", (8192, 12288), (1, 0), F32),
    _make_permute_case("transpose", (16384, 16384), (1, 0), U8),
    _make_permute_case("transpose", (6000, 6000), (1, 0), F64),
    _make_permute_case("odd transpose", (8191, 8193), (1, 0), F32),
    _make_permute_case("odd transpose", (12289, 12301), (1, 0), BF16),
    _make_permute_case("odd transpose", (16411, 16417), (1, 0), U8),
    _make_permute_case("vocabulary transpose", (50257, 4096), (1, 0), BF16),
    _make_permute_case("narrow transpose", (4194304, 24), (1, 0), F32),
    _make_permute_case("batched transpose", (4096, 197, 192), (0, 2, 1), F16),
    _make_permute_case("NCHW to NHWC", (256, 256, 56, 56), (0, 2, 3, 1), BF16),
    _make_permute_case("NHWC to NCHW", (256, 56, 56, 256), (0, 3, 1, 2), BF16),
    _make_permute_case("NCHW to NHWC", (1024, 2048, 7, 7), (0, 2, 3, 1), F32),
    _make_permute_case("RGB to planes", (512, 512, 512, 3), (0, 3, 1, 2), U8),
    _make_permute_case("RGB to planes", (256, 512, 512, 3), (0, 3, 1, 2), U8, F16),
    _make_permute_case("planes to RGB", (64, 3, 1080, 1920), (0, 2, 3, 1), U8),
    _make_permute_case("RGB to planes", (1024, 224, 224, 3), (0, 3, 1, 2), F16),
    _make_permute_case("RGB to planes", (512, 224, 224, 3), (0, 3, 1, 2), F32, BF16),
    _make_permute_case("planes to RGB", (512, 3, 224, 224), (0, 2, 3, 1), F32),
    _make_permute_case("BSHD to BHSD", (16, 4096, 32, 128), (0, 2, 1, 3), BF16),
    _make_permute_case("keys to BHDS", (16, 4096, 32, 128), (0, 2, 3, 1), BF16),
    _make_permute_case("image to patches", (1024, 3, 14, 16, 14, 16), (0, 2, 4, 1, 3, 5), BF16),
    _make_permute_case("pixel shuffle", (64, 32, 2, 2, 128, 128), (0, 1, 4, 2, 5, 3), F16),
    _make_permute_case("scattered", (32, 32, 32, 32, 128), (4, 2, 0, 3, 1), BF16),
    _make_permute_case("transpose and cast", (8192, 12288), (1, 0), F32, BF16),
]
_SAME_LAYOUT: list[CopyCase] = [
    ("plain", (16384, 16384), lambda x: x, BF16, BF16),
    ("cast", (8192, 12288), lambda x: x, F32, BF16),
    ("cast", (16384, 16384), lambda x: x, U8, F32),
    ("cast", (16384, 16384), lambda x: x, BF16, torch.float8_e4m3fn),
    ("cast", (16384, 16384), lambda x: x, torch.float8_e4m3fn, BF16),
    ("cast", (8192, 12288), lambda x: x, F32, torch.int32),
    ("unaligned cast", (2048, 50257), lambda x: x[:, 1:], BF16, F32),
    ("unaligned slice", (16384, 12001), lambda x: x[:, 1:-1], BF16, BF16),
    ("short rows", (4194304, 40), lambda x: x[:, 3:30], F32, F32),
]


def list_checks(device: torch.device) -> Iterator[BenchmarkCase]:
    copy_cases: list[CopyCase] = [
        _make_permute_case("vectors", (9, 40, 64), (1, 0, 2), BF16),
        _make_permute_case("transpose", (208, 176), (1, 0), U8),
        _make_permute_case("odd transpose", (130, 67), (1, 0), F16),
        _make_permute_case("odd transpose", (403, 251), (1, 0), U8),
        _make_permute_case("odd transpose", (203, 125), (1, 0), BF16),
        _make_permute_case("odd transpose", (127, 63), (1, 0), F32),
        _make_permute_case("transpose and cast", (200, 72), (1, 0), F32, BF16),
        _make_permute_case("RGB to planes", (2, 48, 48, 3), (0, 3, 1, 2), U8),
        _make_permute_case("RGB to planes", (2, 48, 48, 3), (0, 3, 1, 2), U8, F16),
        _make_permute_case("planes to RGB", (2, 3, 48, 48), (0, 2, 3, 1), F16),
        ("unaligned slice", (32, 1001), lambda x: x[:, 1:-1], BF16, BF16),
        _make_permute_case("odd transpose and cast", (201, 73), (1, 0), U8, F16),
        ("cast", (33, 72), lambda x: x, BF16, torch.float8_e4m3fn),
        ("cast", (33, 77), lambda x: x[:, 1:], F16, F32),
        ("cast", (33, 77), lambda x: x[:, ::2], F32, torch.float8_e4m3fn),
    ]
    return (make_copy_case("copy", device, copy_case) for copy_case in copy_cases)


def list_benchmarks(device: torch.device) -> Iterator[BenchmarkCase]:
    for group, copy_cases in ("copy/layout", _LAYOUT_CHANGES), ("copy/plain", _SAME_LAYOUT):
        for name, (first, *rest), view, dtype, out_dtype in copy_cases:
            shape = (first // 8 if device.type == "cpu" else first, *rest)
            yield make_copy_case(group, device, (name, shape, view, dtype, out_dtype))
    yield BenchmarkCase("small calls", "copy 8x64 float32", partial(_prepare_small_call, device))


def make_copy_case(group: str, device: torch.device, copy_case: CopyCase) -> BenchmarkCase:
    name, shape, _, *dtypes = copy_case
    dtype_names = " to ".join(dict.fromkeys(str(dtype).removeprefix("torch.") for dtype in dtypes))
    return BenchmarkCase(
        group, f"{name} {'x'.join(map(str, shape))} {dtype_names}", partial(_prepare_case, device, copy_case)
    )


def _prepare_case(device: torch.device, copy_case: CopyCase) -> BenchmarkInstance:
    _, shape, view, dtype, out_dtype = copy_case
    stored = make_random_tensor(shape, dtype, device)
    x = view(stored)

    def run_eager(stored: Tensor) -> Tensor:
        return view(stored).to(out_dtype, memory_format=torch.contiguous_format, copy=True)

    baselines: dict[str, Callable[[], object]] = {"eager": partial(run_eager, stored)}
    if device.type != "cpu":
        baselines["compiled"] = partial(compile_static(run_eager), stored)
    elif dtype == out_dtype:
        baselines["NumPy"] = partial(np.array, x.view(getattr(torch, f"int{8 * dtype.itemsize}")).numpy(), order="C")
    return BenchmarkInstance(
        run_tilewire=lambda run: run("copy", x=x, out_dtype=out_dtype),
        error=lambda result: float(not torch.equal(result.view(U8), run_eager(stored).view(U8))),
        tolerance=0,
        baselines=baselines,
        nbytes=x.numel() * (dtype.itemsize + out_dtype.itemsize),
    )


def _prepare_small_call(device: torch.device) -> BenchmarkInstance:
    x = make_random_tensor((64, 8), F32, device).T
    return BenchmarkInstance(
        run_tilewire=lambda run: run("copy", x=x),
        error=lambda result: float(not torch.equal(result, x)),
        tolerance=0,
        baselines={"eager": lambda: x.contiguous()},
        host_bound=True,
    )
