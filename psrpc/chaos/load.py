"""Clients on every lane and in every consistency mode, which record their pushes in ledgers."""

import contextlib
import threading
import time

import numpy as np

from psrpc.chaos.ledger import COUNTERS, DIM, KEYS, ROWS, WORKERS, BrokenPromiseError, Ledger, Push
from psrpc.client.blocking import Client, Table, connect
from psrpc.errors import Error, UnavailableError
from psrpc.protocol.wire.operation import Array
from psrpc.transport import registry
from psrpc.transport.security import Security

MODES = ("async", "bounded", "sync")
STALENESS = 2
BATCH = 256
ASYNC_PUSHES = 3
"""In flight together, so that a fault can fall between them."""
REST_S = 0.01
PATIENCE_S = 60.0


def usable_lanes() -> list[str]:
    return [kind.name for kind in registry.usable(Security.from_environment())]


class Load:
    """Runs while it is entered. Each mode has a table of integers, so that sums are exact, and a group."""

    def __init__(
        self, address: str, seed: int = 0, lanes: list[str] | None = None, rest_s: float = REST_S
    ) -> None:
        self.lanes = lanes or usable_lanes()
        self.pushes = 0
        self.ledgers = {mode: Ledger(mode) for mode in MODES}
        self._address = address
        self._seed = seed
        self._rest_s = rest_s
        self._restores = 0
        self._restore_began_s: float | None = None
        self._changed = threading.Condition()
        self._stopping = threading.Event()
        self._began_s: dict[str, float] = {}  # When each client's last finished step began.
        self._pause_s = 0.0
        self._failure: str | None = None
        self._threads: list[threading.Thread] = []
        self._clients = contextlib.ExitStack()

    def __enter__(self) -> "Load":
        try:
            self._start_clients()
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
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
        self._check_tables()
        return len(MODES) * len(KEYS)

    def expect_restore(self) -> None:
        """From now on a client may find that its session has ended."""
        self._restore_began_s = self._restore_began_s or time.monotonic()

    def resume(self, rows: dict[str, Array]) -> None:
        """After a restore, check that the tables hold just these rows, and go on from them with new clients."""
        assert self._restore_began_s is not None
        for thread in self._threads:
            thread.join(PATIENCE_S)
            self.check()
            if thread.is_alive():
                raise BrokenPromiseError("a session outlived a restore")
        self._clients.close()
        self._pause_s, self._restore_began_s = time.monotonic() - self._restore_began_s, None
        self._restores += 1
        self.ledgers = {mode: Ledger(mode, rows[mode]) for mode in MODES}
        self._check_tables()
        self._start_clients()

    def _check_tables(self) -> None:
        with connect(self._address, workers=0) as ps:
            for mode, ledger in self.ledgers.items():
                ledger.check(ps.table(mode).pull(KEYS))

    def _start_clients(self) -> None:
        self._threads = []
        for mode in MODES:
            for rank in range(WORKERS):
                self._add_client(mode, rank)
        for thread in self._threads:
            thread.start()

    def _add_client(self, mode: str, rank: int) -> None:
        # Counted over all modes, since with rdma there are more lanes than ranks.
        lane = self.lanes[(MODES.index(mode) * WORKERS + rank) % len(self.lanes)]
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
        random = np.random.default_rng([self._seed, MODES.index(mode), rank, self._restores])
        ledger, count = self.ledgers[mode], 0
        try:
            while not self._stopping.is_set():
                # The first push fills the table, so that there are rows to move and to lose.
                keys = random.integers(ROWS, size=BATCH, dtype=np.uint64) if count or rank else KEYS[:ROWS]
                times = ASYNC_PUSHES if mode == "async" and count else 1
                count += times
                began_s = time.monotonic()
                counters, pause_s = _step(table, [Push.of(rank, keys, random) for _ in range(times)], ledger)
                # Once ranks leave, rounds close without them.
                rule = "async" if self._stopping.is_set() else mode
                check_counters(counters - ledger.start[COUNTERS], rule, rank, count)
                with self._changed:
                    self.pushes += times
                    self._began_s[name], self._pause_s = began_s, max(self._pause_s, pause_s)
                    self._changed.notify_all()
                self._stopping.wait(self._rest_s)
            ps.close()
        except Exception as error:
            if not (self._restore_began_s and isinstance(error, UnavailableError)):
                self._stopping.set()
                with self._changed:
                    kind = "" if isinstance(error, BrokenPromiseError) else f"{type(error).__name__}: "
                    self._failure = self._failure or f"{name}: {kind}{error}"
                    self._changed.notify_all()
            with contextlib.suppress(Error):  # Or its group would wait for it.
                ps.close()


def _step(table: Table, pushes: list[Push], ledger: Ledger) -> tuple[Array, float]:
    """Push, then pull the counters. Returns those, and the longer of the two waits."""
    ledger.send(pushes)
    began_s = time.monotonic()
    for future in [table.push_async(push.keys, push.values) for push in pushes]:
        future.result()
    pushed_s = time.monotonic()
    if ledger.mode != "sync":
        ledger.acknowledge(pushes)
    counters = table.pull(COUNTERS)
    pause_s = max(pushed_s - began_s, time.monotonic() - pushed_s)
    if ledger.mode == "sync":  # Only now is its round sure to be complete, and so to be in a checkpoint.
        ledger.acknowledge(pushes)
    return counters, pause_s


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
