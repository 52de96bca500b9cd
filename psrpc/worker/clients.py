"""The clients through which a worker's shifts reach the servers."""

import contextlib
import threading
from collections.abc import Iterator

from psrpc.client.blocking import Client, connect
from psrpc.errors import Error
from psrpc.v1 import worker_pb2

_LINGER_S = 2.0


class Clients:
    """On small data, connecting takes as long as a pass. So a client with no group waits for the next one."""

    def __init__(self, scheduler: str) -> None:
        self.scheduler = scheduler
        self._lock = threading.Lock()
        self._idle: dict[Client, threading.Timer] = {}

    @contextlib.contextmanager
    def borrow(self, place: worker_pb2.Assignment) -> Iterator[Client]:
        if place.group:
            with connect(self.scheduler, rank=place.rank, workers=place.workers, group=place.group) as ps:
                yield ps
            return
        with contextlib.ExitStack() as on_error:
            ps = on_error.enter_context(self._take() or connect(self.scheduler, workers=0))
            yield ps
            on_error.pop_all()
        with self._lock:
            timer = self._idle[ps] = threading.Timer(_LINGER_S, self._expire, [ps])
            timer.daemon = True
            timer.start()

    def forget(self) -> None:
        """Close the idle clients, whose sessions may have ended. Does not block."""
        while ps := self._take():
            threading.Thread(target=_close, args=[ps], daemon=True).start()

    def _take(self) -> Client | None:
        with self._lock:
            if not self._idle:
                return None
            ps, timer = self._idle.popitem()
        timer.cancel()
        return ps

    def _expire(self, ps: Client) -> None:
        with self._lock:
            if self._idle.get(ps) is not threading.current_thread():
                return
            del self._idle[ps]
        _close(ps)


def _close(ps: Client) -> None:
    with contextlib.suppress(Error):  # It has nothing unacknowledged, so nothing can be lost.
        ps.close()
