"""`--preload`: the tensors that a worker starts with."""

import hashlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from tilewire.errors import Invalid, ServiceError
from tilewire.jobs.parse import validate_model
from tilewire.jobs.state import NameField
from tilewire.jobs.types import Space
from tilewire.logs import log_event
from tilewire.pool.messages import ResourceKey
from tilewire.pool.routing import DEFAULT_SPACE, get_worker_index, hash_api_key
from tilewire.worker.context import WorkerContext
from tilewire.worker.state.store import StateStore
from tilewire.worker.state.tensor import StoredTensor
from tilewire_kernels.errors import SpecError
from tilewire_kernels.runtime.arrays import StridedView
from tilewire_kernels.specs.checks import check_shape

Digests = Mapping[ResourceKey, bytes]


def preload_tensors(store: StateStore, context: WorkerContext, directory: Path, expected: Digests | None) -> None:
    """Load the directory's files into the default space, and those of each subdirectory into the space of its name.

    A replacement worker gets `expected`: the preloaded tensors that no client had changed or deleted. It loads only
    those, and only if their contents are the same. The others are lost, whatever has happened to the directory.
    """
    files = list(_list_files(directory))
    if not files and expected is None:
        raise Invalid(f"--preload: {directory} has no .safetensors files")
    for key in expected or ():
        context.name_registry.lost[key] = "its --preload file has changed since the service started, or is unreadable"
    owners = dict.fromkeys(map(hash_api_key, context.settings.api_key)) or [""]
    for space_name, path in files:
        spaces = [Space(owner, space_name) for owner in owners]
        if spaces := [
            space for space in spaces if get_worker_index(space, context.worker_count) == context.worker_index
        ]:
            try:
                _load_file(store, path, spaces, expected)
            except (OSError, SafetensorError, SpecError, ServiceError) as error:
                if expected is None:
                    raise Invalid(f"--preload: {path}: {error}") from None
                log_event("preload failed", logging.ERROR, path=str(path), cause=str(error))


def _list_files(directory: Path) -> Iterator[tuple[str, Path]]:
    for path in sorted([*directory.glob("*"), *directory.glob("*/*")]):
        *parents, _ = parts = path.relative_to(directory).parts
        if path.suffix.lower() == ".safetensors" and not any(part.startswith(".") for part in parts):
            # The bytes of a Tilewire-Space header are decoded as Latin-1.
            yield parents[0].encode().decode("latin-1") if parents else DEFAULT_SPACE, path


def _load_file(store: StateStore, path: Path, spaces: Sequence[Space], expected: Digests | None) -> None:
    with safe_open(path, "pt") as file, store.undo_log:
        for name in file.keys():  # noqa: SIM118
            validate_model(NameField, {"name": name})
            if expected is None and name in store.tensors.get_entries(spaces[0]):
                raise SpecError(name, "is in another file as well; give each tensor its own name")
            source, layout = StridedView.from_tensor(file.get_tensor(name), name)
            check_shape(name, layout.shape)
            data = source.reshape(-1).view(torch.uint8)
            digest = repr(layout).encode() + hashlib.sha256(data.numpy().data).digest()
            targets = [s for s in spaces if expected is None or expected.get(ResourceKey(s, "tensor", name)) == digest]
            if targets:
                tensor = StoredTensor(store.quota, layout)
                tensor.data.copy_(data)
                tensor.ref_count, tensor.preload_digest = len(targets), digest
                for space in targets:
                    store.tensors.add_entry(space, name, tensor)
