"""Loads a plan's kernels, and encodes its launches in the format that the extension runs (see `csrc/launcher.c`)."""

from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tilewire_kernels import _launcher
from tilewire_kernels.errors import DeviceError, SpecError
from tilewire_kernels.pack.store import KernelInfo, MapFormat, Pack
from tilewire_kernels.planning.planner import Launch, Plan
from tilewire_kernels.planning.target import ARCHITECTURES
from tilewire_kernels.planning.variant import Float, Int, Param, TensorMap, Value, Variant
from tilewire_kernels.specs.layout import ALIGNMENT, Layout

LaunchSequence = Callable[..., None]
"""Takes a stream and then the address of each buffer, and queues a plan's launches."""

_MAX_HIP_THREADS = (1 << 32) - 1
_MAP_BYTES = 128
_MAP_ELEMENT_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}
"""CUtensorMapDataType by element size. TMA only copies bits, so the unsigned integer types cover every dtype."""


class _Argument(NamedTuple):
    size: int
    words: tuple[int, ...]


class _Kernel(NamedTuple):
    function: int
    info: KernelInfo
    image: bytes
    """Kept alive because the driver may not read it until the first launch."""


class Linker:
    """Turns plans into launch sequences for one GPU."""

    def __init__(self, library: str, ordinal: int, pack: Pack, *, may_compile: bool = True) -> None:
        self._is_hip = ARCHITECTURES[pack.arch].vendor == "rocm"
        self.driver = _launcher.open_device(library, self._is_hip, ordinal)
        self._pack = pack
        self._may_compile = may_compile
        self._kernels: dict[Variant, _Kernel] = {}

    def __call__(self, plan: Plan) -> LaunchSequence:
        self._load_kernels([launch.variant for launch in plan.launches if launch.variant not in self._kernels])
        thread_count = max(
            (launch.grid[0] * self._kernels[launch.variant].info.threads for launch in plan.launches), default=0
        )
        if self._is_hip and thread_count > _MAX_HIP_THREADS:
            raise SpecError(
                "request", f"needs {thread_count} threads, but HIP's limit is {_MAX_HIP_THREADS}; send it in parts"
            )
        words = [word for launch in plan.launches for word in _encode_launch(launch, self._kernels[launch.variant])]
        return partial(_launcher.run, self.driver, array("q", words).tobytes())

    def _load_kernels(self, variants: list[Variant]) -> None:
        if self._may_compile:
            self._pack.build(variants)
        elif missing := self._pack.find_missing(variants):
            raise DeviceError(f"the pack lacks {missing[0].name}; run: tilewire build --target {self._pack.arch}")
        for variant in dict.fromkeys(variants):
            info, image = self._pack.read_info(variant), self._pack.get_binary_path(variant).read_bytes()
            function = _launcher.load(self.driver, image, info.entry, info.shared_bytes)
            # Another thread may have loaded the variant meanwhile. Its function needs its image kept alive.
            self._kernels.setdefault(variant, _Kernel(function, info, image))


def _encode_launch(launch: Launch, kernel: _Kernel) -> list[int]:
    info, formats = kernel.info, iter(kernel.info.maps)
    pairs = [pair for pairs in launch.values.values() for pair in pairs]
    arguments = [argument for param, value in pairs for argument in _encode_param(param, value, formats)]
    arguments += [_encode_immediate(8, 0)] * 2  # Triton appends pointers to global and profiling scratch, both unused.
    if tuple(argument.size for argument in arguments) != info.param_sizes:
        raise DeviceError(f"the compiled {info.entry} has different parameter sizes from its plan; rebuild the pack")
    assert len(arguments) <= _launcher.MAX_PARAMS
    assert len(info.maps) <= _launcher.MAX_MAPS
    header = [kernel.function, *launch.grid, info.threads, info.shared_bytes, info.overlaps_previous, len(arguments)]
    return header + [word for argument in arguments for word in argument.words]


def _encode_immediate(size: int, bits: int) -> _Argument:
    return _Argument(size, (_launcher.IMMEDIATE, 0, bits))


def _encode_param(param: Param, value: Value, formats: Iterator[MapFormat]) -> list[_Argument]:
    if isinstance(param, Int | Float):
        assert not isinstance(value, Layout)
        if isinstance(param, Float):
            return [_encode_immediate(4, int(np.float32(value).view(np.int32)))]
        return [_encode_immediate(param.bits // 8, int(value))]
    assert isinstance(value, Layout)
    slot_and_offset = (value.slot, value.offset * value.dtype.itemsize)
    if isinstance(param, TensorMap):
        return [
            _Argument(_MAP_BYTES, (_launcher.TENSOR_MAP, *slot_and_offset, *_encode_tensor_map(value, next(formats)))),
            *(_encode_immediate(4, size) for size in value.shape),
            *(_encode_immediate(8, stride) for stride in value.strides),
        ]
    return [_Argument(8, (_launcher.POINTER, *slot_and_offset))]


def _encode_tensor_map(layout: Layout, map_format: MapFormat) -> list[int]:
    itemsize = layout.dtype.itemsize
    # A dimension of size 1 may have any stride in a layout, but the driver requires an aligned one.
    byte_strides = [stride * itemsize if size > 1 else ALIGNMENT for size, stride in layout.get_dims()]
    padding = [0] * (_launcher.MAX_MAP_RANK - layout.rank)
    fields = [word for field in (layout.shape, byte_strides, map_format.block) for word in (*reversed(field), *padding)]
    return [_MAP_ELEMENT_TYPES[itemsize], map_format.swizzle, layout.rank, *fields]
