"""A server's tables, with the rows that do not fit --max-memory on disk.

Kernels work only on rows in memory. So a batch waits until its cold rows have been read, while other batches go on. A
call that comes without having asked reads them itself, and waits. Rows leave memory only between two batches.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from psrpc.kernels import jit
from psrpc.kernels.jit import Array
from psrpc.store.batches import Rows
from psrpc.store.disk import entries, frames, transfer
from psrpc.store.disk.cache import Cache
from psrpc.store.disk.files import BUFFER_BYTES, Files
from psrpc.store.disk.jobs import Jobs
from psrpc.store.table import Fetch, TableStore
from psrpc.store.tables import Batch, Tables, lookup_of
from psrpc.store.threads import Team

RETRY_S = 0.5
"""Between tries at a full disk, and between looks at a busy one."""
HUNG_S = 60.0
"""A disk that takes this long for one job has failed. Only looks count, so a paused process is not fooled."""
MOST_ASKED_BYTES = 2**26
"""A batch that names more cold rows than this is too large to be admitted, so they are not read."""
_STEPS_AT_ONCE = 4
_LOADS_KEPT = 8  # The keys of about so many loads are remembered for `evict_first`.
_NOTHING = bytearray()


def prepare() -> None:
    jit.prepare(*frames.KERNELS, entries.largest, entries.seal, entries.verify, transfer.transfer)


class DiskError(Exception):
    """A row could not be read or written. The tables can no longer be trusted."""


class _Request(NamedTuple):
    fetch: Fetch
    rows: Rows
    purpose: int
    caches: Mapping[int, Cache]
    stores: object
    """These two own the memory that `rows` names, though a table be dropped meanwhile."""


class SpillingTables(Tables):
    spills = True

    def __init__(
        self,
        files: Files,
        jobs: Jobs,
        max_memory_bytes: int,
        max_disk_bytes: int = 0,
        team: Team | None = None,
    ) -> None:
        self.files, self.jobs = files, jobs
        self.blocking_reads = 0
        """The calls that had to wait for the disk."""
        self._max_disk_bytes = max_disk_bytes
        # Frames are evicted down to one slack below their room. With the holes between them, they may pass it by one.
        self._slack_bytes = max_memory_bytes // 32
        # Lanes and the allocator hold about 30 MiB under load, which is too much to leave out of a small limit.
        buffers = 2 * BUFFER_BYTES + min(max(30 * 2**20 - max_memory_bytes // 8, 0), max_memory_bytes // 3)
        self._usable_bytes = max_memory_bytes - self._slack_bytes - buffers
        self.step_bytes = max(min(self._slack_bytes // 2, 2**21), 1)
        self._queue: deque[_Request] = deque()
        self._reading: deque[_Request] = deque()
        # These rows stay in memory for as long as the caller keeps their `Fetch`.
        self._borrowed = WeakKeyDictionary[Fetch, tuple[Rows, object]]()
        self._reading_bytes = self._waiting_bytes = 0
        self._active: dict[int, Cache] = {}  # Those that have work of their own.
        self._victims: deque[tuple[Cache, Array]] = deque()
        self._victim_bytes = self._idle_laps = 0
        self._is_due = self._has_fetched = False
        self._retry_s = math.inf
        self._watched: tuple[int | None, float] = None, 0
        self._failure: DiskError | None = None
        super().__init__(team=team)

    def set_stores(self, stores: Mapping[int, TableStore]) -> None:
        super().set_stores(stores)
        for store in stores.values():
            if store.spec.may_spill and not store.tier:
                store.set_tier(Cache(store, self))
        self.caches = {
            store.address: store.tier for store in stores.values() if isinstance(store.tier, Cache)
        }
        self._addresses = np.array([at for store in stores.values() for at in store.addresses], np.int64)
        self._holes = np.zeros_like(self._addresses)
        self._active = {at: cache for at, cache in self._active.items() if at in self.caches}
        self._victims = deque(each for each in self._victims if each[0].address in self.caches)
        self._victim_bytes = sum(len(keys) * cache.frame_bytes for cache, keys in self._victims)
        self._hand, self._page = deque[Cache](), 0
        self._packing: Cache | None = None
        self.schedule()

    def is_ready(self, batch: Batch) -> bool:
        if batch.fetch and not batch.fetch.is_done:
            return False
        batch.keys = bytes(batch.keys)  # Its sender can still write memory that was lent.
        cold, _, asked, new = frames.visit.run(*(rows := self._rows(batch)), frames.LOOK, _NOTHING)
        if asked > MOST_ASKED_BYTES or not (cold or (new and not batch.fetch and self._is_crowded())):
            return True
        batch.fetch = self._enqueue(None, rows, frames.FETCHED)
        return False

    def keep(self, batch: Batch) -> None:
        frames.visit.run(*self._rows(batch), frames.KEEP, _NOTHING)

    def read(self, batch: Batch, out: Any) -> None:
        self.bring(None, self._rows(batch), frames.READ)
        super().read(batch, out)

    def write(self, batch: Batch, first: int) -> int:
        if not first:
            self.bring(None, self._rows(batch), frames.WRITE)
        if (stop := super().write(batch, first)) >= 0:
            self.schedule()  # It may be held for a round, which takes memory too.
        return stop

    def shortage(self) -> str:
        cause = next((cache.refusal for cache in self._active.values() if cache.is_full), "")
        # Just after an eviction, memory is not quite full.
        return cause if cause and self._measure()[0] < self._slack_bytes + 4 * self.step_bytes else ""

    def finish(self) -> bool:
        self._finish(self.jobs.end_reads)
        has_fetched, self._has_fetched = self._has_fetched, False
        return has_fetched

    def tend(self, now_s: float) -> float:
        self._finish(self.jobs.end_writes)
        if now_s >= self._retry_s:
            self._retry_s, self._idle_laps, self._is_due = math.inf, 0, True
            self._finish(self._check_progress)
            for cache in [cache for cache in self._active.values() if cache.refusal]:
                cache.retry()
        if self._is_due:
            self._waiting_bytes, self._is_due = self.waiting_bytes(), False
            self._evict()
            self._start_reads()
            self._tidy()
            is_refused = any(cache.refusal for cache in self._active.values())
            if is_refused or self._is_stuck or self.jobs.oldest is not None:
                self._retry_s = min(self._retry_s, now_s + RETRY_S)
        return self._retry_s

    def request(self, cache: Cache, rows: Rows, purpose: int) -> Fetch | None:
        """Have the cold rows read, if there are any."""
        cold, *_ = frames.visit.run(*rows, frames.LOOK, _NOTHING)
        return self._enqueue(cache, rows, purpose) if cold else None

    def bring(self, cache: Cache | None, rows: Rows, action: int) -> None:
        """Count the rows' use. If some are cold, wait for them."""
        cold, _, _, new = frames.visit.run(*rows, action, _NOTHING)
        while cold:
            self.blocking_reads += 1
            self._start(
                self._request(cache, rows, frames.BORROWED if action == frames.LOOK else frames.FETCHED)
            )
            self._finish(partial(self.jobs.end_reads, waits=True))
            cold = frames.visit.run(*rows, action, _NOTHING)[0]
        if new:
            self._note_growth()

    def evict_first(self, cache: Cache, keys: Array) -> None:
        """Nobody has asked for these rows, so they must not push out others."""
        self._add_victims(cache, keys)
        while self._victim_bytes > 4 * self._slack_bytes + _LOADS_KEPT * len(keys) * cache.frame_bytes:
            self._take_victims()
        self._note_growth()

    def schedule(self, address: int = 0) -> None:
        """Have `tend` called soon, and see to this table too."""
        if address in self.caches:
            self._active[address] = self.caches[address]
        if not self._is_due:
            self._is_due = True
            self.jobs.wake()

    def room_on_disk(self) -> int:
        if not self._max_disk_bytes:
            return 2**62
        return self._max_disk_bytes - sum(cache.disk_bytes for cache in self.caches.values())

    @property
    def _is_stuck(self) -> bool:
        """All that is in memory is about to be used, or has no room on disk. Nothing waits for room then."""
        return self._idle_laps > frames.MOST_WEIGHT + 1

    def _note_growth(self) -> None:
        self._idle_laps = 0
        self.schedule()

    def _rows(self, batch: Batch) -> Rows:
        return Rows(batch.headers, batch.keys, self._tables, lookup_of(batch))

    def _measure(self) -> tuple[int, int]:
        """The room left for frames once the reads in progress have arrived, and the holes between frames."""
        fixed, used, holes = frames.measure.run(self._addresses, self._holes)
        room = max(self._usable_bytes - fixed - self._waiting_bytes, 2 * self._slack_bytes)
        return room - used - self._reading_bytes, holes

    def _is_crowded(self) -> bool:
        return not self._is_stuck and self._measure()[0] < 0

    def _request(self, cache: Cache | None, rows: Rows, purpose: int) -> _Request:
        return _Request(
            Fetch(), rows, purpose, {cache.address: cache} if cache else self.caches, self._stores
        )

    def _enqueue(self, cache: Cache | None, rows: Rows, purpose: int) -> Fetch:
        self._queue.append(request := self._request(cache, rows, purpose))
        self._start_reads()
        self.schedule()  # Rows can leave while these are read.
        return request.fetch

    def _start_reads(self) -> None:
        while self._queue and self._reading_bytes <= self._slack_bytes and not self._is_crowded():
            self._start(self._queue.popleft())

    def _start(self, request: _Request) -> None:
        listed = entries.new_list(memoryview(request.rows.keys).nbytes // 8)
        count, size, _, _ = frames.visit.run(*request.rows, frames.KEEP, listed)
        if not count:
            self._end(request)
            return
        listed, copies = listed[:count], np.empty(size, np.uint8)
        listed[:, entries.COPY] += copies.ctypes.data
        self._reading.append(request)
        self._reading_bytes += size
        self.jobs.read(partial(self._read, listed, copies), self._install)

    def _read(self, listed: Array, copies: Array) -> tuple[Array, Array, OSError | None]:
        """In the reading thread."""
        ordered = listed[np.argsort(listed[:, entries.WHERE])]
        error = self.files.read(ordered)
        entries.verify.run(ordered)
        return ordered, copies, error

    def _install(self, outcome: tuple[Array, Array, OSError | None]) -> None:
        (listed, copies, error), request, position = outcome, self._reading.popleft(), 0
        self._reading_bytes -= len(copies)
        while (position := frames.install.run(listed, position, request.purpose)) >= 0:
            cache = request.caches[listed[position, entries.TABLE]]
            if not listed[position, entries.COPY]:
                cause = error.strerror if error else "it does not match its checksum"
                key = listed.view(np.uint64)[position, entries.KEY]
                raise OSError(0, f"cannot read the row of key {key} in table {cache.name!r}: {cause}")
            cache.index.records.reserve(1)
        if request.purpose == frames.MOVING and (address := listed[0, entries.TABLE]) in self.caches:
            self.evict_first(self.caches[address], listed[:, entries.KEY].astype(np.uint64))
        self._note_growth()
        self._end(request)

    def _end(self, request: _Request) -> None:
        if request.purpose == frames.BORROWED:
            self._borrowed[request.fetch] = request.rows, request.caches
        request.fetch.is_done = self._has_fetched = True
        self.schedule()

    def _finish(self, end_jobs: Callable[[], None]) -> None:
        try:
            if not self._failure:
                end_jobs()
        except OSError as error:
            self._failure = DiskError(f"the disk under {self.files.folder} has failed: {error.strerror}")
            self.jobs.wake()  # This caller may be one that cannot stop the server.
        if self._failure:
            raise self._failure

    def _check_progress(self) -> None:
        oldest, (watched, waited_s) = self.jobs.oldest, self._watched
        self._watched = oldest, waited_s + RETRY_S if oldest == watched and oldest is not None else 0
        if self._watched[1] >= HUNG_S:
            raise OSError(0, f"it has not answered for {HUNG_S:g} s")

    def _evict(self) -> None:
        for _ in range(_STEPS_AT_ONCE):
            leaving = sum(cache.writing_bytes for cache in self._active.values())
            if self._is_stuck or self._measure()[0] + leaving >= self._slack_bytes:
                return
            if not self._victims:
                self._sweep()
            elif self._victims[0][0].is_writing:
                return
            elif Cache.evict(*self._take_victims()):
                self._idle_laps = 0
        self.schedule()

    def _add_victims(self, cache: Cache, keys: Array) -> None:
        step = max(self.step_bytes // cache.frame_bytes, 1)
        self._victims.extend((cache, keys[start : start + step]) for start in range(0, len(keys), step))
        self._victim_bytes += len(keys) * cache.frame_bytes

    def _take_victims(self) -> tuple[Cache, Array]:
        """About a step of the oldest, all of one table."""
        cache, found, size = self._victims[0][0], [], 0
        while self._victims and self._victims[0][0] is cache and size < self.step_bytes:
            found.append(self._victims.popleft()[1])
            size += len(found[-1]) * cache.frame_bytes
        self._victim_bytes -= size
        return cache, np.concatenate(found)

    def _begin_lap(self) -> None:
        """A lap of the CLOCK takes one weight from each row. So a row that is given one before each lap stays."""
        self._hand.extend(
            cache for cache in self.caches.values() if cache.may_evict and cache.index.records.live
        )
        self._idle_laps += 1
        borrowed = [rows for rows, _ in self._borrowed.values()]
        for rows in [request.rows for request in self._reading] + borrowed:
            frames.visit.run(*rows, frames.KEEP, _NOTHING)
        for table_id, keys in self.waiting_keys() if self._hand else ():
            if (store := self._stores.get(table_id)) and isinstance(store.tier, Cache):
                store.tier.keep(keys)

    def _sweep(self) -> None:
        if not self._hand:
            self._begin_lap()
        if self._hand:
            keys, self._page = self._hand[0].sweep(self._page)
            self._add_victims(self._hand[0] if self._page else self._hand.popleft(), keys)

    def _tidy(self) -> None:
        """Give back the memory of holes, and the disk of removed rows."""
        free, holes = self._measure()
        if not self._packing and holes > self._slack_bytes + max(free, 0):
            self._packing = self.caches[self._addresses[self._holes.argmax()]]
            self._packing.index.pack()
        if self._packing:
            self._packing = self._packing if self._packing.index.tidy() else None
            self.schedule()
        for address, cache in list(self._active.items()):
            if not cache.shorten() and not cache.refusal:
                del self._active[address]
