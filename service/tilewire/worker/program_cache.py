"""The results of compiling programs, by their sizes."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from tilewire.jobs.validation import check_program
from tilewire.pool.bounded_cache import BoundedCache
from tilewire.settings import Limits
from tilewire_kernels.program.batching import BatchSpec, find_batch_spec
from tilewire_kernels.program.executable import Executable, PageTableSpec
from tilewire_kernels.program.ir import Program
from tilewire_kernels.program.memory_plan import pack_buffers
from tilewire_kernels.program.shape_inference import infer_shapes
from tilewire_kernels.program.typed import Signature, TypedProgram
from tilewire_kernels.runtime.backend import Backend

_MAX_ENTRIES = 2048
_MAX_BYTES = 256 << 20


class CheckedProgram(NamedTuple):
    typed: TypedProgram
    batch_spec: BatchSpec | None
    io_bytes: int
    """The size of the inputs and outputs, with their alignment."""


class ProgramCache:
    """Evicts the least recently used entry. No entry holds a tensor, so deleting a tensor invalidates none."""

    def __init__(self, backend: Backend, limits: Limits) -> None:
        self._backend = backend
        self._limits = limits
        self._entries: BoundedCache[Hashable, Any] = BoundedCache(_MAX_ENTRIES, _MAX_BYTES)

    def get_checked(self, program: Program, signature: Signature) -> CheckedProgram:
        """Raise the error for a program that is invalid or exceeds a limit."""
        checked: CheckedProgram | None = self._entries.get((program, signature))
        if checked is None:
            typed = check_program(program, signature, self._limits)
            io_bytes = pack_buffers(layout.nbytes for layout in (*signature.inputs, *typed.outputs.values()))[-1]
            checked = CheckedProgram(typed, find_batch_spec(typed), io_bytes)
            self._entries.put((program, signature), checked, typed.nbytes)
        return checked

    def get_batched(self, program: Program, signature: Signature) -> TypedProgram:
        """Return the typed program of a batch, whose calls have each passed the limits."""
        key = "batch", program, signature
        typed: TypedProgram | None = self._entries.get(key)
        if typed is None:
            self._entries.put(key, typed := infer_shapes(program, signature), typed.nbytes)
        return typed

    def get_executable(self, typed: TypedProgram, tables: tuple[PageTableSpec, ...], staged: bool) -> Executable:
        key = typed, tables, staged
        executable: Executable = self._entries.get(key) or Executable(self._backend, typed, tables, staged=staged)
        # It grows as it is bound to more addresses, and its key keeps the typed program alive.
        self._entries.put(key, executable, executable.nbytes + typed.nbytes)
        return executable
