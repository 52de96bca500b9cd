"""How much a session keeps in flight, on a link with a delay and a rate, in virtual time."""

import heapq
import itertools

import numpy as np
import pytest

from psrpc.protocol.client import window
from psrpc.protocol.client.session import Limits
from psrpc.spec import TableSpec
from tests.protocol.rig import Rig, pull, push

CHUNK_BYTES, BYTES_PER_S = 2**13, 1e8
LEAST_BYTES = Limits().window_chunks * CHUNK_BYTES
KEYS = np.arange(8000)

both_ways = pytest.mark.parametrize("step", [push, pull])


class Distant(Rig):
    """Each direction carries one message at a time."""

    def __init__(self, round_trip_s):
        super().__init__()
        self.round_trip_s, self.peak_bytes = round_trip_s, 0

    def deliver(self):
        arrivals, free_s, order = [], {}, itertools.count()
        while self.wire or arrivals:
            while self.wire:
                receive, _, payload = sent = self.wire.popleft()
                free_s[receive] = max(free_s.get(receive, 0), self.now_s) + len(payload) / BYTES_PER_S
                heapq.heappush(arrivals, (free_s[receive] + self.round_trip_s / 2, next(order), sent))
            in_flight = sum(request.nbytes for request in self.sessions[0].outbox.requests)
            self.peak_bytes = max(self.peak_bytes, in_flight)
            self.now_s, _, (receive, message, payload) = heapq.heappop(arrivals)
            self.client_s = self.now_s
            receive(message, memoryview(payload), self.now_s)


def transfer(step, round_trip_s):
    """The share of the link's rate that a second call gets, and the most that was ever in flight."""
    rig = Distant(round_trip_s)
    session, table = rig.connect(TableSpec("t", dim=128), limits=Limits(chunk_bytes=CHUNK_BYTES))
    for _ in range(2):
        started_s, call = rig.now_s, rig.call(session, step(table, KEYS))
        assert call in session.finished and call.error is None
    return len(KEYS) * table.spec.row_bytes / (rig.now_s - started_s) / BYTES_PER_S, rig.peak_bytes


@both_ways
@pytest.mark.parametrize("round_trip_s", [0, 0.0005, 0.002])
def test_the_window_grows_to_what_the_wire_holds_and_no_further(step, round_trip_s):
    share, peak_bytes = transfer(step, round_trip_s)
    wire_bytes = round_trip_s * BYTES_PER_S
    assert share > 0.9  # A window that did not grow would get under a tenth of the longest link.
    assert wire_bytes < peak_bytes < 1.1 * wire_bytes + LEAST_BYTES + CHUNK_BYTES


@both_ways
def test_the_window_has_a_limit_however_long_the_link(step, monkeypatch):
    monkeypatch.setattr(window, "MAX_BYTES", limit_bytes := 2**17)
    assert limit_bytes < transfer(step, 1.0)[1] < limit_bytes + LEAST_BYTES + CHUNK_BYTES
