"""The checks and benchmarks of rope."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tilewire_kernels.bench.case import (
    BenchmarkCase,
    BenchmarkInstance,
    compile_static,
    compute_relative_error,
    make_random_tensor,
)
from tilewire_kernels.specs.layout import Shape


def list_checks(device: torch.device) -> Iterator[BenchmarkCase]:
    yield _make_case(device, (2, 3, 13, 64), 64, torch.bfloat16, interleaved=False)
    yield _make_case(device, (2, 3, 13, 64), 32, torch.float32, interleaved=True)
    yield _make_case(device, (2, 3, 5, 24), 20, torch.bfloat16, interleaved=False)


def list_benchmarks(device: torch.device) -> Iterator[BenchmarkCase]:
    shape = (1, 8, 4096, 128) if device.type == "cpu" else (8, 32, 4096, 128)
    yield from (_make_case(device, shape, 128, torch.bfloat16, interleaved=flag) for flag in (False, True))
    yield _make_case(device, shape, 64, torch.float32, interleaved=False)


def _make_case(
    device: torch.device, shape: Shape, rotary_dim: int, table_dtype: torch.dtype, *, interleaved: bool
) -> BenchmarkCase:
    name = f"{' x '.join(map(str, shape))}, {rotary_dim} columns{', interleaved' * interleaved}"
    return BenchmarkCase("rope", name, partial(_build_rope, device, shape, rotary_dim, table_dtype, interleaved))


def _rotate_eagerly(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The formula of `transformers`."""
    rotary_dim = cos.shape[-1]
    rotated = x[..., :rotary_dim]
    if interleaved:
        partner = torch.stack([-rotated[..., 1::2], rotated[..., ::2]], -1).flatten(-2)
    else:
        partner = torch.cat([-rotated[..., rotary_dim // 2 :], rotated[..., : rotary_dim // 2]], -1)
    result = (rotated * cos + partner * sin).to(x.dtype)
    return result if rotary_dim == x.shape[-1] else torch.cat([result, x[..., rotary_dim:]], -1)


def _build_rope(
    device: torch.device, shape: Shape, rotary_dim: int, table_dtype: torch.dtype, interleaved: bool
) -> BenchmarkInstance:
    x = make_random_tensor(shape, torch.bfloat16, device)
    cos, sin = (make_random_tensor((shape[-2], rotary_dim), table_dtype, device) for _ in range(2))
    return BenchmarkInstance(
        run_tilewire=lambda run: run("rope", x=x, cos=cos, sin=sin, interleaved=interleaved),
        error=lambda result: compute_relative_error(
            result, _rotate_eagerly(x.double(), cos.double(), sin.double(), interleaved)
        ),
        tolerance=3e-3,
        baselines={
            "eager": partial(_rotate_eagerly, x, cos, sin, interleaved),
            "compiled": partial(compile_static(_rotate_eagerly), x, cos, sin, interleaved),
        },
        nbytes=2 * x.nbytes + 2 * cos.nbytes,
    )
