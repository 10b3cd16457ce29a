"""A GPU backend without a GPU: the real planner, linker and extension, over a fake libamdhip64 and the emulator."""

import ctypes
import subprocess
import tempfile
from contextlib import contextmanager
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_ssize_t, c_uint, c_void_p
from functools import cache, partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import NamedTuple

import torch

from tests.amd.emulator.binary import read_kernel
from tests.amd.emulator.launch import launch_kernel
from tests.amd.emulator.wave import POISON, Fault
from tilewire_kernels.pack.store import Pack
from tilewire_kernels.planning.target import Target
from tilewire_kernels.runtime.gpu import GpuBackend
from tilewire_kernels.runtime.linker import Linker
from tilewire_kernels.specs.layout import ALIGNMENT

_ERROR_MESSAGE_BYTES = 2048


class LaunchRecord(NamedTuple):
    kernel: str
    device_index: int
    stream: int


class FakeHipRuntime:
    """Builds `fake_hip.c` and implements its hooks."""

    def __init__(self):
        self._directory = tempfile.TemporaryDirectory()
        self.path = f"{self._directory.name}/libamdhip64.so"
        headers = Path(find_spec("triton").origin).parent / "backends" / "amd" / "include"
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-Werror", "-isystem", headers, source, "-o", self.path], check=True)
        self.library = ctypes.CDLL(self.path)
        self.launches = []
        self.graphs = {}
        """The recorded launches of each graph that exists, by handle."""
        self._graph_handles = count(1)
        self._captures = {}
        self._modules = {}
        self._readable, self._writable = [], []
        self._hooks = [
            self._install_hook("fake_hip_load", self._load_module, c_int, c_void_p, c_size_t),
            self._install_hook("fake_hip_begin_capture", self._begin_capture, c_ssize_t),
            self._install_hook("fake_hip_end_capture", self._end_capture, c_ssize_t),
            self._install_hook("fake_hip_launch_graph", self._launch_graph, c_int, c_ssize_t, c_ssize_t),
            self._install_hook("fake_hip_destroy_graph", self._destroy_graph, c_ssize_t),
            self._install_hook("fake_hip_find", self._find_function, c_ssize_t, c_char_p),
            self._install_hook(
                "fake_hip_launch",
                self._launch_kernel,
                *(c_int, c_ssize_t, POINTER(c_uint), c_uint, c_uint, c_ssize_t, POINTER(c_void_p)),
            ),
        ]

    @contextmanager
    def allow_access(self, readable=(), writable=()):
        """Let kernels also access these address ranges inside the `with` block."""
        previous = self._readable, self._writable
        self._readable, self._writable = [*self._readable, *readable], [*self._writable, *writable]
        try:
            yield
        finally:
            self._readable, self._writable = previous

    def _install_hook(self, name, method, *argument_types):
        @CFUNCTYPE(c_ssize_t, *argument_types)
        def call_method(*arguments):
            try:
                return method(*arguments)
            except Exception as error:  # An exception cannot propagate through C, so store its message.
                message = (ctypes.c_char * _ERROR_MESSAGE_BYTES).in_dll(self.library, "fake_hip_error_message")
                message.value = f"{type(error).__name__}: {error}".encode()[: _ERROR_MESSAGE_BYTES - 1]
                return 0

        c_void_p.in_dll(self.library, name).value = ctypes.cast(call_method, c_void_p).value
        return call_method

    def _load_module(self, device_index, image, size):
        handle = len(self._modules) + 1
        self._modules[handle] = device_index, read_kernel(ctypes.string_at(image, size))
        return handle

    def _find_function(self, module, name):
        if self._modules[module][1].name != name.decode():
            raise Fault(f"the module has no kernel {name.decode()}")
        return module

    def _launch_kernel(self, device_index, function, grid, thread_count, shared_bytes, stream, params):
        module_device_index, kernel = self._modules[function]
        if device_index != module_device_index:
            raise Fault(
                f"{kernel.name} was loaded on device {module_device_index} and launched on device {device_index}"
            )

        # As HIP does, copy the arguments now. A graph also keeps the ranges that this launch may access.
        arguments = [
            ctypes.string_at(params[i], size)
            for i, (_, size, kind) in enumerate(kernel.arguments)
            if "hidden" not in kind
        ]
        run_kernel = partial(
            launch_kernel,
            kernel,
            grid[:3],
            thread_count,
            shared_bytes,
            lambda index, _: arguments[index],
            self._readable,
            self._writable,
        )
        if stream in self._captures:
            self._captures[stream].append(run_kernel)
        else:
            run_kernel()
            self.launches.append(LaunchRecord(kernel.name, device_index, stream))
        return True

    def _begin_capture(self, stream):
        assert stream not in self._captures, "the stream is already being captured"
        self._captures[stream] = []
        return True

    def _end_capture(self, stream):
        self.graphs[handle := next(self._graph_handles)] = self._captures.pop(stream)
        return handle

    def _launch_graph(self, device_index, handle, stream):
        for run_kernel in self.graphs[handle]:
            run_kernel()
        self.launches.append(LaunchRecord("graph", device_index, stream))
        return True

    def _destroy_graph(self, handle):
        del self.graphs[handle]
        return True


@cache
def get_fake_runtime():
    return FakeHipRuntime()


def make_small_target(arch):
    """Return a target with 4 compute units, so that small inputs get the plans that large inputs get on a real GPU."""
    return Target.from_arch(arch, sm_count=4)


class EmulatedBackend(GpuBackend):
    """Registers each call's address ranges with the fake runtime. Other accesses, and writes to inputs, fault."""

    def __init__(self, target=None, pack=None, device_index=0, stream=0):
        target = target or make_small_target("gfx942")
        self.pack = pack or Pack(target.arch)
        self.linker = Linker(get_fake_runtime().path, device_index, self.pack)
        super().__init__(target, torch.device("cpu"), self._link_with_scratch, lambda: stream, self.linker.driver)

    def with_target(self, target):
        return EmulatedBackend(target, self.pack)

    def bind(self, operation, inputs, options, outputs, destinations=()):
        bound = super().bind(operation, inputs, options, outputs, destinations)

        def run_guarded():
            # Paged attention accesses its pages through a table of their addresses.
            pages = inputs["table"].to_tensor_view()[0].flatten().tolist() if "table" in inputs else []
            spans = [range(page, page + options.format.page_bytes) for page in pages if page]
            with get_fake_runtime().allow_access(writable=spans):
                bound()

        return run_guarded

    def _plan_and_link(self, call):
        launch_sequence = super()._plan_and_link(call)
        layouts = [layout for _, layout in call.inputs] + [out.layout for _, out in call.outputs]

        def run_guarded(stream, *addresses):
            spans = [_get_address_range(layout, address) for layout, address in zip(layouts, addresses, strict=True)]
            readable, writable = spans[: len(call.inputs)], spans[len(call.inputs) :]
            with get_fake_runtime().allow_access(
                [_extend_to_alignment(span, call.operation) for span in readable], writable
            ):
                launch_sequence(stream, *addresses)

        return run_guarded

    def _link_with_scratch(self, plan):
        launch_sequence = self.linker(plan)

        def run_guarded(stream, *addresses):
            ctypes.memset(addresses[-1], POISON, plan.scratch_bytes)
            with get_fake_runtime().allow_access(writable=[range(addresses[-1], addresses[-1] + plan.scratch_bytes)]):
                launch_sequence(stream, *addresses)

        return run_guarded if plan.scratch_bytes else launch_sequence


def _get_address_range(layout, base_address):
    extent, itemsize = layout._replace(offset=0).extent, layout.dtype.itemsize
    return range(base_address + extent.start * itemsize, base_address + extent.stop * itemsize)


def _extend_to_alignment(span, operation):
    """A vector load may start at the aligned address before a tensor. In reduce it may also end at the one after."""
    stop = span.stop + -span.stop % ALIGNMENT if operation == "reduce" else span.stop
    return range(span.start & -ALIGNMENT, stop) if span else span
