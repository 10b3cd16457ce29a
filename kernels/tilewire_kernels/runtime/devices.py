"""Opens the backend for a torch device."""

from functools import partial
from pathlib import Path

import torch

from tilewire_kernels.errors import DeviceError
from tilewire_kernels.pack.store import Pack
from tilewire_kernels.pack.tuned import load_pack_target
from tilewire_kernels.planning.target import Target
from tilewire_kernels.runtime.backend import Backend
from tilewire_kernels.runtime.cpu import CpuBackend
from tilewire_kernels.runtime.gpu import GpuBackend
from tilewire_kernels.runtime.linker import Linker


def choose_device(requested: str = "auto", ordinal: int = 0) -> torch.device:
    """Return the device for `requested`: auto, cpu, cuda or rocm. torch's device type is "cuda" for both vendors."""
    use_gpu = requested != "cpu" and torch.cuda.is_available()
    vendor = ("rocm" if torch.version.hip else "cuda") if use_gpu else None
    if requested not in ("auto", vendor or "cpu"):
        raise DeviceError(f"asked for {requested}, but torch {torch.__version__} finds {vendor or 'no GPU'} here")
    return torch.device("cuda", ordinal) if vendor else torch.device("cpu")


def get_gpu_target(device: torch.device) -> Target:
    properties = torch.cuda.get_device_properties(device)
    arch = properties.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    return load_pack_target(Pack(arch), properties.multi_processor_count)


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return f"CPU ({torch.get_num_threads()} threads)"
    return f"{torch.cuda.get_device_name(device)} ({get_gpu_target(device).arch})"


def open_backend(device: torch.device, *, may_compile: bool = True) -> Backend:
    """With `may_compile=False`, a variant missing from the pack raises `DeviceError` instead of being compiled."""
    if device.type == "cpu":
        return CpuBackend()
    if device.type != "cuda":
        raise DeviceError(f"got a tensor on {device}; the backends are the CPU, CUDA and ROCm")
    target = get_gpu_target(device)
    library = _find_loaded_library("libamdhip64.so" if torch.version.hip else "libcuda.so")
    linker = Linker(library, device.index, Pack(target.arch), may_compile=may_compile)
    # `torch.cuda.current_stream` builds a Python object, which takes about as long as the launch.
    return GpuBackend(target, device, linker, partial(torch._C._cuda_getCurrentRawStream, device.index), linker.driver)


def _find_loaded_library(name: str) -> str:
    """Return the path from which torch loaded library `name`. A second HIP runtime would not know torch's streams."""
    for mapping in Path("/proc/self/maps").read_text().splitlines():
        path = mapping.split(maxsplit=5)[-1]
        if Path(path).name.startswith(name):
            return path
    raise DeviceError(f"torch has not loaded {name}")
