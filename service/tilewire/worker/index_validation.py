"""Reads index inputs, such as `kv_len` and `segments`, on the host, so that a wrong value is rejected, not clamped."""

from collections.abc import Sequence
from typing import Any

import torch

from tilewire.errors import TooLarge
from tilewire.jobs.types import InlineTensor
from tilewire.pool.bounded_cache import BoundedCache
from tilewire.settings import Limits
from tilewire.worker.request import WorkerRequest
from tilewire.worker.state.tensor import StoredTensor
from tilewire.worker.transfers.base import wrap_buffer
from tilewire_kernels.program.typed import IndexInputs
from tilewire_kernels.runtime.arrays import TORCH_DTYPES
from tilewire_kernels.runtime.backend import Backend
from tilewire_kernels.runtime.cpu import CpuBackend
from tilewire_kernels.specs.operation import IndexValues

_HOST = CpuBackend()

Sources = Sequence[InlineTensor | StoredTensor]
"""A program's inputs and resident tensors, by buffer slot."""


class IndexValidator:
    def __init__(self, backend: Backend, limits: Limits) -> None:
        self._backend = backend
        self._limits = limits
        self._overheads: BoundedCache[tuple[Any, ...], int] = BoundedCache(1024)

    def read_values(self, request: WorkerRequest, indices: IndexInputs, sources: Sources) -> IndexValues:
        values = {}
        for name, stages in indices.views.items():
            first = stages[0]
            if (nbytes := 8 * first.numel) > self._limits.max_body_bytes:
                hint = self._limits.format_limit_hint("max_body_bytes")
                raise TooLarge(f"{name}: has {nbytes} bytes of indices; {hint}")
            if isinstance(source := sources[first.slot], StoredTensor):
                backend, data = self._backend, source.data
            else:
                backend, data = _HOST, wrap_buffer(bytearray(request.get_input_bytes(source)))
            dense = backend.copy_dense(backend.apply_view(data.view(TORCH_DTYPES[first.dtype]), stages))
            values[name] = dense.memory.to("cpu", torch.int64).numpy()
        return values

    def check_values(self, request: WorkerRequest, indices: IndexInputs, sources: Sources) -> int:
        """Validate the values, and return the overhead that they cause.

        Resident indices are read from the device once, and again only after they or the call change.
        """
        call, views = indices
        tensors = [sources[stages[0].slot] for stages in views.values()]
        versions = [tensor.version for tensor in tensors if isinstance(tensor, StoredTensor)]
        key = call.options, *call.inputs.items(), *map(tuple, views.values()), *versions
        if (overhead := self._overheads.get(key)) is None:
            arguments = call.inputs, call.options, self.read_values(request, indices, sources)
            call.operation.check_indices(*arguments)
            overhead = call.operation.estimate_index_overhead(*arguments)
            if len(versions) == len(tensors):
                self._overheads.put(key, overhead)
        return overhead
