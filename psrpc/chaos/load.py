"""Clients on every lane and in every consistency mode, and a ledger of all that they were told is applied."""

import contextlib
import threading
import time

import numpy as np

from psrpc.client.blocking import Client, Table, connect
from psrpc.errors import Error
from psrpc.protocol.wire.operation import Array
from psrpc.transport import registry
from psrpc.transport.security import Security

MODES = ("async", "bounded", "sync")
WORKERS = 3
STALENESS = 2
DIM = 8
ROWS = 50_000
BATCH = 256
ASYNC_PUSHES = 3
"""In flight together, so that a fault can fall between them."""
REST_S = 0.01
COUNTERS = np.arange(ROWS, ROWS + 64, dtype=np.uint64)
"""Rows in which each rank counts its pushes in a column of its own. They are enough to reach every server."""
_KEYS = np.arange(ROWS + len(COUNTERS), dtype=np.uint64)


class BrokenPromiseError(Error):
    """The cluster did what it must not."""


def usable_lanes() -> list[str]:
    return [kind.name for kind in registry.usable(Security.from_environment())]


class Load:
    """Runs while it is entered. Each mode has a table of integers, so that sums are exact, and a group."""

    def __init__(
        self, address: str, seed: int = 0, lanes: list[str] | None = None, rest_s: float = REST_S
    ) -> None:
        self.lanes = lanes or usable_lanes()
        self.pushes = 0
        self._address = address
        self._seed = seed
        self._rest_s = rest_s
        self._ledger = {mode: np.zeros((len(_KEYS), DIM), np.int64) for mode in MODES}
        self._changed = threading.Condition()
        self._stopping = threading.Event()
        self._began_s: dict[str, float] = {}  # When each client's last finished step began.
        self._pause_s = 0.0
        self._failure: str | None = None
        self._threads: list[threading.Thread] = []
        self._clients = contextlib.ExitStack()

    def __enter__(self) -> "Load":
        try:
            for mode in MODES:
                for rank in range(WORKERS):
                    self._add_client(mode, rank)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: object) -> None:
        self._stopping.set()
        self._clients.__exit__(kind, error, None)  # This ends any call that still waits.
        for thread in self._threads:
            if thread.is_alive():
                thread.join()

    def check(self) -> None:
        """Raise if a client has failed."""
        if self._failure:
            raise BrokenPromiseError(self._failure)

    def wait_for_steps(self) -> None:
        """Return once every client has made a whole new step. One that is stuck fails at its timeout."""
        asked_s = time.monotonic()
        with self._changed:
            self._changed.wait_for(lambda: self._failure or min(self._began_s.values()) > asked_s)
        self.check()

    def longest_pause_s(self) -> float:
        """The longest call since this was last asked, those now under way included."""
        self.wait_for_steps()
        with self._changed:
            pause_s, self._pause_s = self._pause_s, 0.0
        return pause_s

    def finish(self) -> int:
        """Stop the clients, and compare every row with the ledger. Returns the number of rows."""
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        self.check()
        with connect(self._address, workers=0) as ps:
            for mode, expected in self._ledger.items():
                found = ps.table(mode).pull(_KEYS)
                if len(wrong := np.flatnonzero((found != expected).any(axis=1))):
                    key = wrong[0]
                    raise BrokenPromiseError(
                        f"{len(wrong)} rows of the {mode} table differ from the sum of their pushes; "
                        f"key {key} has {found[key].tolist()}, not {expected[key].tolist()}"
                    )
        return len(MODES) * len(_KEYS)

    def _add_client(self, mode: str, rank: int) -> None:
        lane = self.lanes[rank % len(self.lanes)]
        ps = connect(self._address, rank=rank, workers=WORKERS, group=mode, transport=lane)
        self._clients.enter_context(ps)
        staleness = STALENESS if mode == "bounded" else None
        table = ps.table(mode, DIM, dtype="int64", consistency=mode, max_staleness=staleness)
        name = f"{mode} rank {rank} on {lane}"
        self._began_s[name] = 0.0
        self._threads.append(
            threading.Thread(target=self._run, args=(name, ps, table, mode, rank), daemon=True)
        )

    def _run(self, name: str, ps: Client, table: Table, mode: str, rank: int) -> None:
        random = np.random.default_rng([self._seed, MODES.index(mode), rank])
        count = 0
        try:
            while not self._stopping.is_set():
                # The first push fills the table, so that there are rows to move and to lose.
                keys = [random.integers(ROWS, size=BATCH, dtype=np.uint64) if count or rank else _KEYS[:ROWS]]
                keys *= ASYNC_PUSHES if mode == "async" and count else 1
                pushes = [_push(some, rank, random) for some in keys]
                count += len(pushes)
                began_s = time.monotonic()
                for future in [table.push_async(*push) for push in pushes]:
                    future.result()
                pushed_s = time.monotonic()
                counters = table.pull(COUNTERS)
                pause_s = max(pushed_s - began_s, time.monotonic() - pushed_s)
                # Once ranks leave, rounds close without them.
                check_counters(counters, "async" if self._stopping.is_set() else mode, rank, count)
                with self._changed:
                    for push in pushes:
                        np.add.at(self._ledger[mode], *push)
                    self.pushes += len(pushes)
                    self._began_s[name], self._pause_s = began_s, max(self._pause_s, pause_s)
                    self._changed.notify_all()
                self._stopping.wait(self._rest_s)
            ps.close()
        except Exception as error:
            self._stopping.set()
            with self._changed:
                kind = "" if isinstance(error, BrokenPromiseError) else f"{type(error).__name__}: "
                self._failure = self._failure or f"{name}: {kind}{error}"
                self._changed.notify_all()
            with contextlib.suppress(Error):  # Or its group would wait for it.
                ps.close()


def check_counters(counters: Array, mode: str, rank: int, count: int) -> None:
    """Raise unless a rank that has pushed `count` times may see these counters."""
    low, high = np.zeros(WORKERS), np.full(WORKERS, np.inf)
    if mode == "bounded":
        low[:] = count - STALENESS
    elif mode == "sync":
        low[:] = high[:] = count
    low[rank] = high[rank] = count
    counts = counters[:, :WORKERS]
    if (wrong := ((counts < low) | (counts > high)).any(axis=1)).any():
        raise BrokenPromiseError(
            f"after {count} pushes, key {COUNTERS[wrong][0]} counts {counts[wrong][0].tolist()} from the ranks"
        )


def _push(keys: Array, rank: int, random: np.random.Generator) -> tuple[Array, Array]:
    values = random.integers(1, 2**30, size=(len(keys) + len(COUNTERS), DIM))
    values[len(keys) :] = np.arange(DIM) == rank
    return np.concatenate([keys, COUNTERS]), values
