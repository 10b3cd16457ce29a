"""Compares the emulator with NumPy, on code that LLVM generated."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.amd.fake_hip import EmulatedBackend, get_fake_runtime
from tests.amd.probe_variant import Probe
from tilewire_kernels.pack.store import Pack
from tilewire_kernels.planning.planner import Planner
from tilewire_kernels.planning.variant import Pointer
from tilewire_kernels.runtime.arrays import StridedView

pytestmark = pytest.mark.usefixtures("llvm")


@pytest.fixture
def run_probe(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=":")
    backend = EmulatedBackend(pack=Pack("gfx942", tmp_path))

    def launch_probe(name, block_count, x, y, out, **constants):
        tensors = {"x": x, "y": y, "out": out}
        layouts = {
            key: StridedView.from_tensor(tensors[key]).layout._replace(slot=slot) for slot, key in enumerate(tensors)
        }
        pointers = {key: Pointer(layout.dtype, 16) for key, layout in layouts.items()}
        planner = Planner(backend.target, len(tensors))
        planner.add_launch(Probe.from_arguments(name, **pointers, SIZE=len(x), **constants), [block_count], **layouts)
        spans = [range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes) for tensor in tensors.values()]
        with get_fake_runtime().allow_access(spans[:2], spans[2:]):
            backend.linker(planner.build_plan())(0, *(span.start for span in spans))
        return out.numpy()

    return launch_probe


def make_integer_case(dtype, count):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    a, b = rng.integers(limits.min + 1, limits.max, (2, count), dtype)
    b = b >> rng.integers(0, limits.bits, count).astype(dtype) | 1
    remainder = np.fmod(a, b)
    return a, b, [(a - remainder) // b, remainder, a * b, a >> (b & 7), a << (b & 7), abs(a) - b, np.maximum(a, b)]


@pytest.mark.parametrize("dtype", ["int8", "int16", "int32", "int64"])
def test_integer_arithmetic(run_probe, dtype):
    a, b, expected = make_integer_case(dtype, 512)
    out = run_probe(
        "integer_ops", 1, torch.tensor(a), torch.tensor(b), torch.zeros(8, 512, dtype=getattr(torch, dtype))
    )
    np.testing.assert_array_equal(out, [*expected, a.cumsum(dtype=dtype)])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_scalar_arithmetic_and_atomics(run_probe, dtype):
    a, b, expected = make_integer_case(dtype, 64)
    out = torch.zeros(8, 64, dtype=getattr(torch, dtype))
    out = run_probe("scalar_ops", 64, torch.tensor(a), torch.tensor(b), out, num_warps=1)
    np.testing.assert_array_equal(out[:7], expected)
    assert out[7, 0] == a.sum(dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_float_arithmetic(run_probe, dtype):
    x, y = 3 * torch.randn(2, 512, dtype=dtype, generator=torch.Generator().manual_seed(0))
    a, b = x.double(), y.double()
    expected = [a / b, a * b - 3, a.exp(), a.abs().log(), a.abs().sqrt(), a.floor(), a.trunc(), a - b.max()]
    out, eps = run_probe("float_ops", 1, x, y, torch.zeros(8, 512, dtype=dtype)), torch.finfo(dtype).eps
    np.testing.assert_allclose(out, torch.stack(expected), rtol=8 * eps, atol=2 * eps)


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "instruction_rows"),
    [
        (torch.float16, torch.float32, 16),
        (torch.bfloat16, torch.float32, 32),
        (torch.float32, torch.float32, 16),
        (torch.float32, torch.float32, 32),
        (torch.float64, torch.float64, 16),
        (torch.int8, torch.int32, 32),
    ],
    ids=str,
)
def test_matrix_instructions(run_probe, dtype, out_dtype, instruction_rows):
    x, y = torch.randint(-100, 100, (2, 64, 64), generator=torch.Generator().manual_seed(0)).to(dtype)
    out = run_probe(
        "matrix_product", 1, x, y, torch.zeros(64, 64, dtype=out_dtype), matrix_instr_nonkdim=instruction_rows
    )
    np.testing.assert_array_equal(out, x.double() @ y.double())
