"""A running service's part in a trace: it keeps spans for as long as a collector keeps asking for them."""

import json
import threading
import zlib
from collections import deque

from psrpc.errors import Error
from psrpc.observe import trace
from psrpc.runtime.handlers import Place

COMMAND = "psrpc/trace"
LEASE_S = 15.0


class Recording:
    """The handler of COMMAND. Its body has the trace's `id`, a `limit` on the reply's bytes, and `stop`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._id: str | None = None
        self._lines: deque[str] = deque()
        self._lease: threading.Timer | None = None

    def __call__(self, place: Place, body: bytes) -> bytes:
        request = json.loads(body)
        with self._lock:
            if request["id"] != self._id:
                if request["stop"]:
                    return b""
                if trace.is_on:
                    raise Error("it is recording another trace")
                self._id, self._lines = request["id"], deque()
                # In containers, every process has the same id.
                trace.record_with(self._lines.append, zlib.crc32(place.name.encode()) % trace.MAX_PID + 1)
            elif request["stop"]:
                trace.record_with(None)
            self._renew()
            taken = bytearray()
            while self._lines and len(taken) < request["limit"]:
                taken += self._lines.popleft().encode()
            return bytes(taken)

    def _renew(self) -> None:
        if self._lease:
            self._lease.cancel()
        self._lease = threading.Timer(LEASE_S, self._expire)
        self._lease.daemon = True
        self._lease.start()

    def _expire(self) -> None:
        with self._lock:
            if threading.current_thread() is self._lease:
                trace.record_with(None)
                self._id, self._lines = None, deque()
