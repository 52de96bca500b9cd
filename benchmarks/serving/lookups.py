"""Lookups from a follower."""

from typing import Any

from benchmarks.serving.following import follower, open_rows
from benchmarks.serving.reads import Reads, System
from benchmarks.serving.saves import trainers
from psrpc.bench.drivers import Sparse, keys_of


class Lookups(System):
    def launch(self, load: Any) -> int:
        _, ps, folder = trainers(self.stack)
        Sparse(ps, "rows", load).fill()
        ps.checkpoint("base")
        self._follower = follower(self.stack, folder)
        return self._follower.servers["server-0"].pid

    def connect(self, load: Any, lane: str) -> Reads:
        table = open_rows(self.stack, self._follower.address, lane)
        return Reads(load, [keys_of(batch) for batch in load.batches], table.pull)
