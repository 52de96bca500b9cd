"""Shared memory that carries payloads between two processes, one ring for each direction.

The memory has no name, so only a holder of its descriptor can reach it and the kernel frees it with the last one.
"""

import fcntl
import mmap
import os
from collections import deque

from psrpc.kernels.keys import copy_into
from psrpc.protocol.wire.failures import ProtocolError
from psrpc.protocol.wire.operation import Buffer

RING_BYTES = 12 * 2**20
_DATA_START = 4096  # The page before holds the reader's count.


def create() -> int:
    """A descriptor for two rings. It is sealed, since a peer that shrank it would crash its reader."""
    descriptor = os.memfd_create("psrpc", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, 2 * RING_BYTES)
        fcntl.fcntl(
            descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        )
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def attach(descriptor: int) -> tuple["Ring", "Ring"]:
    """The ring towards the server, and the ring from it."""
    memory = memoryview(mmap.mmap(descriptor, 2 * RING_BYTES))
    return Ring(memory[:RING_BYTES]), Ring(memory[RING_BYTES:])


class Ring:
    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self._released = memory[:8].cast("Q")
        self._written = 0
        self._unread: deque[int] = deque()  # The starts of the last payloads written.
        self._end = _DATA_START
        self._lent: tuple[memoryview | None, int] = None, 0  # Some memory and its place.

    def lend(self, size: int) -> memoryview | None:
        """Memory that need not be copied, if it is all of the next payload."""
        place = self._find_room(size)
        self._lent = self._memory[place : place + size] if place else None, place
        return self._lent[0]

    def write(self, payload: list[Buffer], size: int) -> int:
        """Copy a payload in and return its place, or 0 if there is no room."""
        (lent, place), self._lent = self._lent, (None, 0)
        if payload[0] is lent:
            assert size == len(lent), "nothing may follow lent memory"
            end = place + size
        elif place := self._find_room(size):
            end = place
            for piece in payload:
                end = copy_into.run(self._memory, end, piece)
        else:
            return 0
        self._end = end + -end % 64
        self._unread.append(place)
        self._written += 1
        return place

    def read(self, place: int, size: int) -> memoryview:
        if place < _DATA_START or place % 8 or place + size > RING_BYTES:
            raise ProtocolError(f"{size} bytes at {place} are not a payload in the ring")
        return self._memory[place : place + size]

    def release(self) -> None:
        """The oldest payload has been read."""
        self._released[0] = (self._released[0] + 1) % 2**64

    def _find_room(self, size: int) -> int:
        while len(self._unread) > max(self._written - self._released[0], 0):
            self._unread.popleft()
        oldest = self._unread[0] if self._unread else RING_BYTES
        is_wrapped = bool(self._unread) and self._unread[-1] < oldest
        if not is_wrapped and _DATA_START + size <= oldest:  # The start is the likeliest to be cached.
            return _DATA_START
        if self._unread and self._end + size <= (oldest if is_wrapped else RING_BYTES):
            return self._end
        return 0
