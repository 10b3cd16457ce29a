"""Tests the extension's HIP path against the fake runtime, and against AMD's real library without a GPU."""

import ctypes
import dataclasses
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.amd.conftest import require_installed
from tests.amd.fake_hip import EmulatedBackend, get_fake_runtime
from tilewire_kernels import DeviceError, SpecError, _launcher
from tilewire_kernels.planning.planner import Plan
from tilewire_kernels.runtime.dispatch import Dispatcher

pytestmark = pytest.mark.usefixtures("llvm")

REAL_HIP = Path(__file__).parents[2] / ".tools" / "hip" / "lib" / "libamdhip64.so"
X = torch.arange(35.0).reshape(5, 7).T


def test_a_launch_uses_its_device_and_stream_and_restores_the_current_device():
    stream = 0x7F12_3456_7890
    assert torch.equal(Dispatcher(EmulatedBackend(device_index=1, stream=stream))("copy", x=X), X)
    assert get_fake_runtime().launches[-1][1:] == (1, stream)
    current = ctypes.c_int(-1)
    get_fake_runtime().library.hipGetDevice(ctypes.byref(current))
    assert current.value == 0


def test_an_invalid_device_index_is_reported():
    with pytest.raises(DeviceError, match="invalid device ordinal"):
        Dispatcher(EmulatedBackend(device_index=2))("copy", x=X)


def test_an_image_that_is_not_for_amd_is_reported():
    device = _launcher.open_device(get_fake_runtime().path, True, 0)
    with pytest.raises(DeviceError, match="loading a kernel failed: device kernel image is invalid"):
        _launcher.load(device, Path(get_fake_runtime().path).read_bytes(), "copy", 0)


def copy_with_arguments(modify_values, **changes):
    """Copy X, after `modify_values` has changed each launch's values, which are passed in the order of their dict."""
    backend = EmulatedBackend()
    link = backend.linker

    def link_modified_plan(plan):
        launches = [
            dataclasses.replace(launch, values=modify_values(launch.values), **changes) for launch in plan.launches
        ]
        return link(Plan(tuple(launches), plan.scratch_bytes))

    backend.linker = link_modified_plan
    return Dispatcher(backend)("copy", x=X)


def test_unmodified_arguments_copy_correctly():
    assert torch.equal(copy_with_arguments(dict), X)


def test_arguments_of_the_wrong_sizes_are_rejected_before_a_launch():
    with pytest.raises(DeviceError, match="has different parameter sizes from its plan"):
        copy_with_arguments(lambda values: dict(reversed(values.items())))


def test_swapped_arguments_of_one_size_fail_in_the_emulator():
    def swap_pointers(values):
        x, out = values["x"], values["out"]
        return {**values, "x": (out[0], *x[1:]), "out": (x[0], *out[1:])}

    with pytest.raises(DeviceError, match="out of bounds: write"):
        copy_with_arguments(swap_pointers)


def test_a_kernel_may_not_read_past_its_input():
    def offset_input(values):
        (pointer, layout), *rest = values["x"]
        return {**values, "x": ((pointer, layout._replace(offset=layout.offset + 4)), *rest)}

    with pytest.raises(DeviceError, match="out of bounds: read"):
        copy_with_arguments(offset_input)


def test_a_grid_over_the_hip_thread_limit_is_rejected_before_a_launch():
    with pytest.raises(SpecError, match="send it in parts"):
        copy_with_arguments(dict, grid=(1 << 26, 1, 1))


@pytest.mark.skipif(Path("/dev/kfd").exists(), reason="this machine has an AMD GPU")
def test_the_real_library_has_every_function_and_reports_no_device():
    require_installed(REAL_HIP.exists(), "AMD's HIP runtime")
    # Use a subprocess, because Triton's LLVM and HIP's LLVM cannot be loaded into one process.
    script = "import sys; from tilewire_kernels import _launcher; _launcher.open_device(sys.argv[1], True, 0)"
    stderr = subprocess.run([sys.executable, "-c", script, REAL_HIP], capture_output=True, text=True).stderr
    assert "DeviceError: opening the GPU failed: no ROCm-capable device is detected (status 100)" in stderr
