"""Maps an API key to an owner, and a space to the worker that holds it."""

import hashlib
from zlib import crc32

from tilewire.jobs.types import Space

DEFAULT_SPACE = "default"


def hash_api_key(key: str) -> str:
    """Return the owner: an identifier of the key that is safe to pass to workers."""
    return hashlib.sha256(key.encode()).hexdigest()


def get_worker_index(space: Space, worker_count: int) -> int:
    return crc32(f"{space.owner}/{space.name}".encode()) % worker_count
