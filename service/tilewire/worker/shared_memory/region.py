"""Part of a POSIX shared memory object, mapped into the worker."""

import errno
import fcntl
import mmap
import os
import stat
import struct
from pathlib import Path

from tilewire.errors import Conflict, Forbidden, Invalid, NotFound, OutOfMemory, ServiceError
from tilewire.jobs.regions import RegisterRegion

_SHM_DIRECTORY = Path("/dev/shm")
_FLOCK = struct.Struct("hhqqi4x")
_LOCK_BASE = 1 << 62
"""Each API key locks one byte at or after this offset, which is far past the end of any object."""


class Region:
    """It stays mapped while anything refers to it, even after it is unregistered."""

    def __init__(self, request: RegisterRegion, owner: str) -> None:
        self.request = request
        self.start = request.offset % mmap.PAGESIZE
        """The region's offset in `memory`, which must begin at a page boundary."""
        try:
            # With these flags, a symbolic link or a FIFO in that directory cannot redirect or block the worker.
            descriptor = os.open(_SHM_DIRECTORY / request.key.lstrip("/"), os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                self._map_object(descriptor, owner)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise _convert_error(request, error) from None

    def _map_object(self, descriptor: int, owner: str) -> None:
        key, offset, nbytes = self.request.key, self.request.offset, self.request.nbytes
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise Invalid(f"key: {key!r} is not a shared memory object")
        if owner and not _claim_object(descriptor, owner):
            raise Forbidden(f"key: {key!r} is registered under another API key")
        if offset + nbytes > status.st_size:
            raise Invalid(f"byte_size: got {nbytes} from offset {offset}, but {key!r} has {status.st_size} bytes")
        os.posix_fallocate(descriptor, offset, nbytes)  # Touching a page that /dev/shm cannot back is SIGBUS.
        self._mapping = mmap.mmap(descriptor, self.start + nbytes, offset=offset - self.start)
        self.memory = memoryview(self._mapping)
        self.inode = status.st_ino

    def check_size(self) -> None:
        """Touching a page past the end of the object would raise SIGBUS."""
        request = self.request
        if (size := self._mapping.size()) < request.offset + request.nbytes:
            raise Conflict(f"region {request.name!r:.80} has shrunk to {size} bytes; unregister and register it again")


def _claim_object(descriptor: int, owner: str) -> bool:
    """Lock the object for this key, and return False if another key has. All workers see the lock until the unmap."""
    lock_offset = _LOCK_BASE + int(owner[:15], 16) + 1
    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, lock_offset, 1, 0))
    others = [
        _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, *span, 0)
        for span in ((_LOCK_BASE, lock_offset - _LOCK_BASE), (lock_offset + 1, 0))
    ]
    return all(_FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, span))[0] == fcntl.F_UNLCK for span in others)


def _convert_error(request: RegisterRegion, error: OSError) -> ServiceError:
    if error.errno == errno.ENOENT:
        return NotFound(
            f"key: the service sees no object {request.key!r}; create it first, in a {_SHM_DIRECTORY} that both share"
        )
    if error.errno in (errno.ENOSPC, errno.ENOMEM):
        return OutOfMemory(
            f"byte_size: {_SHM_DIRECTORY} has less than {request.nbytes} bytes free; in Docker, raise --shm-size"
        )
    return Invalid(f"key: the service cannot map {request.key!r} for reading and writing: {error.strerror}")
