"""Compares the AMD binaries with float64 references, through the planner, extension, fake runtime and emulator."""

import pytest
import torch

from tests.amd.conftest import get_dispatcher
from tilewire_kernels.bench.runner import find_cases
from tilewire_kernels.ops.attention import benchmark_builders
from tilewire_kernels.runtime.cpu import CpuBackend
from tilewire_kernels.runtime.dispatch import Dispatcher

CPU = torch.device("cpu")
CHECKS = find_cases("checks", CPU, "^(?!reduce)")
"""The reduce checks are too large to emulate, so test_reduce.py has smaller ones."""
NARROW_FLOATS = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


@pytest.mark.parametrize("case", CHECKS, ids=lambda case: f"{case.group} {case.name}")
def test_the_cases_of_tilewire_check(emulated, case):
    instance = case.prepare()
    assert instance.error(instance.run_tilewire(emulated)) <= instance.tolerance


@pytest.mark.parametrize("arch", ["gfx90a", "gfx950"])
@pytest.mark.parametrize("kind", ["attention prefill", "copy transpose", "matmul"])
def test_a_sample_of_the_other_gfx9_targets(llvm, arch, kind):
    instance = find_cases("checks", CPU, f"^{kind}")[0].prepare()
    assert instance.error(instance.run_tilewire(get_dispatcher(arch))) <= instance.tolerance


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["prefill", "paged decode"])
def test_attention_in_both_half_precisions(emulated, kind, dtype):
    if kind == "prefill":
        instance = benchmark_builders.build_prefill(
            CPU, benchmark_builders.Shape(1, 1, 1, 131, 131, 128, dtype), causal=True
        )
    else:
        instance = benchmark_builders.build_decode(
            CPU, benchmark_builders.Shape(1, 4, 1, 1, 257, 128, dtype), paged=True
        )
    assert instance.error(instance.run_tilewire(emulated)) <= instance.tolerance


def make_all_values(dtype):
    codes = torch.arange(1 << 8 * dtype.itemsize, dtype=torch.int32)
    return codes.to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype)


def assert_same_floats(result, expected):
    result, expected = result.double(), expected.double()
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(result.nan_to_num().signbit(), expected.nan_to_num().signbit())


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_every_narrow_float_widens_exactly(emulated, dtype):
    x = make_all_values(dtype)
    assert_same_floats(emulated("copy", x=x, out_dtype=torch.float32), x)


@pytest.mark.parametrize("dtype", NARROW_FLOATS, ids=str)
def test_narrowing_rounds_each_tie_and_its_neighbors_as_the_cpu_does(emulated, dtype):
    values = make_all_values(dtype).float()
    ties = values[:-1] / 2 + values[1:] / 2
    largest, infinity = torch.finfo(dtype).max, torch.tensor(torch.inf)
    overflowing = largest * torch.tensor([1.0002, 1.001, 1.002, 1.03, 1.07, 1.08, -2, 1e9, torch.inf, torch.nan])
    x = torch.cat([ties, ties.nextafter(infinity), ties.nextafter(-infinity), overflowing])
    expected = Dispatcher(CpuBackend())("copy", x=x, out_dtype=dtype)
    assert_same_floats(emulated("copy", x=x, out_dtype=dtype), expected)
