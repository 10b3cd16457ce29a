"""Resolves and validates a request's `cache` and `position` against the caches, and then applies its appends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import isclose

from tilewire.errors import Conflict
from tilewire.jobs.types import CacheUse, Space
from tilewire.worker.state.kv_cache import PagedKVCache
from tilewire.worker.state.store import StateStore
from tilewire_kernels.errors import SpecError
from tilewire_kernels.ops.attention.options import MAX_LENGTH
from tilewire_kernels.ops.attention.paged import checks as paged
from tilewire_kernels.ops.attention.paged.format import KVScales, PageFormat
from tilewire_kernels.ops.attention.paged.page_table import SequencePages
from tilewire_kernels.program.ir import Step
from tilewire_kernels.program.typed import Call
from tilewire_kernels.specs.operation import IndexValues

_SCALE_FIELDS = frozenset(KVScales._fields)
_MAX_PADDED_TOKENS = 1 << 32
"""The host builds a page table in which every sequence has the capacity of the longest."""


@dataclass(slots=True)
class _CacheState:
    """A cache as a step will find it, where that differs from the store."""

    format: PageFormat
    default_scales: KVScales
    scales: KVScales
    length: int


@dataclass(slots=True)
class CacheAccess:
    """One read or append on a list of caches. The steps for all layers share it, and its page table."""

    names: Sequence[str]
    format: PageFormat
    scales: KVScales
    positions: Sequence[int]
    lengths: Sequence[int]
    """After appending."""
    appends: bool
    step_indices: list[int]


def find_cache_formats(
    store: StateStore, space: Space, steps: Sequence[Step], uses: Mapping[int, CacheUse]
) -> tuple[tuple[int, PageFormat | int], ...]:
    """Return `Signature.cache_formats`. An append at position 0 creates a missing cache."""
    caches, formats = store.caches.get_entries(space), []
    created: dict[str, PageFormat | int] = {}
    for step_index, (names, positions) in uses.items():
        format = cache.format if (cache := caches.get(names[0])) else created.get(names[0], step_index)
        for row, name in enumerate(names):
            if name not in caches and name not in created:
                if not ("k" in steps[step_index].inputs and positions and positions[row] == 0):
                    store.caches.get_entry(space, name)  # Raises NotFound or Lost.
                created[name] = format
        formats.append((step_index, format))
    return tuple(formats)


class KVCachePlanner:
    """Follows one request's steps in order, without changing any cache."""

    def __init__(self, caches: Mapping[str, PagedKVCache]) -> None:
        self._caches = caches
        self._states: dict[str, _CacheState] = {}
        self._incomplete: dict[str, tuple[CacheAccess, set[int]]] = {}
        """For each cache, an append that some of its layers still lack, and those layers."""
        self.accesses: list[CacheAccess] = []

    def add_step(
        self, step_index: int, step: Step, call: Call, use: CacheUse, index_values: IndexValues
    ) -> CacheAccess:
        states = [self._states.get(name) or self._caches.get(name) or _create_state(call) for name in use[0]]
        access = _resolve_access(step, call, use, states, index_values)
        incomplete = next(filter(None, map(self._incomplete.get, access.names)), None)
        previous = incomplete[0] if incomplete else self.accesses[-1] if self.accesses else None
        matches_previous = previous is not None and _get_identity(previous) == _get_identity(access)
        if incomplete and not (matches_previous and step.layer in incomplete[1]):
            raise _make_incomplete_error(*incomplete)
        if previous and matches_previous and (incomplete or not access.appends):
            access = previous
        else:
            self.accesses.append(access)
        access.step_indices.append(step_index)
        if access.appends:
            missing_layers = incomplete[1] if incomplete else set(range(access.format.layers))
            missing_layers.remove(step.layer or 0)
            for name, state, length in zip(access.names, states, access.lengths, strict=True):
                if missing_layers:
                    self._incomplete[name] = access, missing_layers
                else:
                    self._incomplete.pop(name, None)
                    self._states[name] = _CacheState(access.format, state.default_scales, access.scales, length)
        return access

    def check_complete(self) -> None:
        if self._incomplete:
            raise _make_incomplete_error(*next(iter(self._incomplete.values())))


def apply_accesses(
    store: StateStore, space: Space, accesses: Sequence[CacheAccess], may_overwrite_last: bool
) -> list[list[SequencePages]]:
    """Create and extend the caches, and return each access's sequences.

    With `may_overwrite_last`, the last access need not preserve the tokens that it replaces.
    """
    tables = []
    undo_lengths: dict[str, int] = {}
    for access in accesses:
        sequences = []
        for name, position, length in zip(access.names, access.positions, access.lengths, strict=True):
            cache = store.caches.get_entries(space).get(name) or store.create_cache(
                space, name, access.format, KVScales()
            )
            if access.appends:
                # An undo needs the first `undo_length` slots of the current pages, and no others.
                undo_length = undo_lengths.get(name, cache.length)
                undo_lengths[name] = min(undo_length, position)
                if cache.length and not position:
                    store.caches.set_ttl(space, name, None)  # That was the previous sequence's deadline.
                in_place = position >= undo_length or (may_overwrite_last and access is accesses[-1])
                cache.reserve_tokens(position, length, access.scales, in_place=in_place)
            sequences.append(SequencePages(cache.pages, position, length))
        tables.append(sequences)
    return tables


def _create_state(call: Call) -> _CacheState:
    return _CacheState(paged.infer_format(call.inputs, call.options), KVScales(), KVScales(), 0)


def _get_identity(access: CacheAccess) -> tuple[object, ...]:
    return access.names, access.scales, access.positions, access.lengths, access.appends


def _make_incomplete_error(access: CacheAccess, missing_layers: set[int]) -> SpecError:
    return SpecError(
        "layer",
        f"the append to cache {access.names[0]!r:.80} lacks layer {min(missing_layers)}; in one request, append "
        f"the same tokens to each of its {access.format.layers} layers before any other use of it",
    )


def _resolve_access(
    step: Step, call: Call, use: CacheUse, states: Sequence[PagedKVCache | _CacheState], index_values: IndexValues
) -> CacheAccess:
    (names, given_positions), format, appends = use, call.cache_format, call.appends
    assert format
    if (sequence_count := paged.count_sequences(call.inputs)) != len(names):
        raise SpecError("cache", f"got {len(names)} for a batch of {sequence_count}; list one cache for each sequence")
    positions = given_positions or [state.length for state in states]
    given_scales = {name: getattr(step.options, name) for name in _SCALE_FIELDS & step.options.model_fields_set}
    scales = None
    for name, state, position in zip(names, states, positions, strict=True):
        if position > state.length:
            raise Conflict(
                f"position: got {position}; cache {name!r:.80} holds {state.length} tokens, so give at most that"
            )
        starts_sequence = appends and not position
        own_scales = state.default_scales if starts_sequence else state.scales
        if given_scales:
            own_scales = _apply_given_scales(name, state, own_scales, given_scales, starts_sequence)
        scales = scales or own_scales
        if state.format != format or own_scales != scales:
            raise SpecError("cache", f"got {names[0]!r:.80} and {name!r:.80}, of two formats; send them separately")
    assert scales
    lengths = positions
    if appends:
        token_counts = paged.count_new_tokens(format, call.inputs, call.options, index_values)
        lengths = [position + count for position, count in zip(positions, token_counts, strict=True)]
    if (max_length := max(lengths)) > MAX_LENGTH:
        raise SpecError("cache", f"would hold {max_length} tokens; the limit is {MAX_LENGTH}")
    if len(names) * max_length > _MAX_PADDED_TOKENS:
        raise SpecError(
            "cache",
            f"cache count ({len(names)}) x longest cache length ({max_length}) exceeds the page table limit of "
            f"{_MAX_PADDED_TOKENS} tokens; split the batch",
        )
    if "mask" in call.inputs and call.inputs["mask"].shape[-1:] not in ((), (1,), (max_length,)):
        paged.check_call(format, call.inputs, call.options, kv_len=max_length)  # Raises the error for such a mask.
    if index_values:
        paged.check_indices(format, call.inputs, call.options, index_values, max_length)
    return CacheAccess(names, format, scales, positions, lengths, appends, [])


def _apply_given_scales(
    name: str, state: PagedKVCache | _CacheState, scales: KVScales, given: Mapping[str, float], starts_sequence: bool
) -> KVScales:
    """A sequence's first append can choose its scales. Any other step can only repeat them."""
    for field, value in given.items():
        if isclose(value, getattr(scales, field), rel_tol=1e-6):
            continue
        if not state.format.dtype.is_float8:
            raise SpecError(
                field,
                f"got {value}, but cache {name!r:.80} is {state.format.dtype}, or is missing and would be created "
                "so; only a float8 cache has scales, so create it with PUT /v1/caches/{name}, again if it has expired",
            )
        if not value:
            raise SpecError(field, "got 0; a float8 cache divides its tokens by the scale")
        if state.length and not starts_sequence:
            raise Conflict(
                f"{field}: got {value}, but the tokens of cache {name!r:.80} were stored with "
                f"{getattr(scales, field)}; omit it, and the cache's applies"
            )
        scales = scales._replace(**{field: value})
    return scales
