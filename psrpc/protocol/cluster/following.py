"""A follower: keep a read-only cluster's tables equal to the newest checkpoints in a folder.

It serves the latest complete checkpoint, overlaid with the partial ones that were saved after it. It never goes back
to one that was saved earlier, so storage that is away or damaged changes nothing. A rollback arrives as a later save.
"""

import copy
import logging
import math

from psrpc.checkpoint import chain, manifest
from psrpc.checkpoint.catalog import Catalog, Entry
from psrpc.checkpoint.folder import Folder
from psrpc.errors import DataLostError, Error, InvalidArgumentError, ResourceExhaustedError, UnavailableError
from psrpc.protocol.cluster import loading
from psrpc.protocol.cluster.heads import UNITS_AT_ONCE, lost_shards
from psrpc.protocol.cluster.loading import Source
from psrpc.protocol.cluster.membership import LIVE
from psrpc.protocol.cluster.restoring import clear
from psrpc.protocol.cluster.shell import SchedulerShell, ready_count
from psrpc.protocol.cluster.state import MAX_TABLES
from psrpc.protocol.shell import share_out
from psrpc.protocol.wire.shard_map import last_holders
from psrpc.spec import TableSpec, units
from psrpc.v1 import common_pb2
from psrpc.v1.scheduler_pb2 import FollowerStatus

POLL_S = 0.1
RETRY_S, LONGEST_RETRY_S = 1.0, 60.0
RETURN_S = 10.0
"""How long shards wait for their last server, or for another, before the rest of the servers load them."""
SKEW_S = 60.0
"""A checkpoint that is dated further ahead than this shows that some clock is wrong."""
STEPS_BACK = 16
"""If the newest is damaged at the start: how many before it to try, and then how many full ones."""
SERVED_OPTIONS = ("name", "dim", "dtype", "init", "shape", "max_length", "storage")
"""A follower's tables keep only these, which are all that a pull needs."""
log = logging.getLogger(__name__)


def _served(definition: common_pb2.TableSpec) -> common_pb2.TableSpec:
    spec = TableSpec.from_proto(definition)
    return TableSpec(**{option: getattr(spec, option) for option in SERVED_OPTIONS}).to_proto()


class Follower:
    def __init__(self, shell: SchedulerShell, directory: Folder) -> None:
        self._shell, self._view, self._catalog = shell, shell.cluster.view, Catalog(directory)
        self._started_at = shell.unix_time()
        self._served: Entry | None = None
        self._held: dict[str, str] = {}
        """By a unit's first name: the id of the checkpoint that all of its shards equal."""
        self._problem = ""
        self._unserved_since_s = math.inf

    @property
    def is_empty(self) -> bool:
        """It does not know yet which tables there are."""
        return not self._served and not self._view.tables

    def status(self) -> FollowerStatus:
        entry = self._served
        age_s = max(self._shell.unix_time() - (entry.saved_at if entry else self._started_at), 0)
        return FollowerStatus(
            checkpoint=entry.folder.url if entry else "", age_s=age_s, problem=self._problem
        )

    async def run(self) -> None:
        while await self._shell.until(lambda: self._view.epoch):
            await self._shell.sleep(await self.poll())

    async def poll(self) -> float:
        """Load what is new. Returns how long to pause, so that looking and failing take a small share of the time."""
        shell, started_s = self._shell, self._shell.now_s()
        try:
            await shell.blocking(self._catalog.scan)
            pause_s = max(POLL_S, 2 * (shell.now_s() - started_s))
            problem = await self._catch_up()
        except Error as error:
            problem, pause_s = str(error), min(max(RETRY_S, 2 * (shell.now_s() - started_s)), LONGEST_RETRY_S)
        if problem and not self._problem:
            log.warning("cannot follow %s: %s", self._catalog.directory.url, problem)
        self._problem = problem
        return pause_s

    async def _catch_up(self) -> str:
        """Returns what is wrong with the folder, if anything."""
        if not (entries := self._catalog.named()):
            directory = self._catalog.directory
            if await self._shell.blocking(directory.size, manifest.FILE) is not None:
                return f"{directory.url} is one checkpoint; give --follow the folder that holds it"
            return f"there is no checkpoint in {directory.url}"
        if self._has_lost_shards():
            log.warning("some shards have no server, so every table is loaded again")
            self._served, self._held, self._started_at = None, {}, self._shell.unix_time()
            clear(self._shell)
        elif self._view.tables and (lost := lost_shards(self._view)):
            holders = last_holders(self._view, lost)
            return f"shards have gone with {holders}; every table is loaded again once servers are there"
        later = [e for e in entries if not self._served or e.saved_at > self._served.saved_at]
        # After a restart, it cannot tell whether an earlier one is older than its rows.
        is_unsure = bool(self._view.tables and not self._served and entries[-1].problem)
        if not is_unsure and (readable := [entry for entry in later if not entry.problem]):
            try:
                await self._serve(readable)
            except (DataLostError, InvalidArgumentError):
                if await self._shell.blocking(self._has_gone, readable[-1]):
                    return (
                        f"checkpoint {readable[-1].folder.url} was pruned or replaced while it was loaded; "
                        "if that goes on, give the training cluster --checkpoint-incremental or a higher "
                        "--checkpoint-keep"
                    )
                if self.is_empty:  # Anything is better than nothing.
                    await self._serve_earlier(readable)
                raise
        if self._served and (ahead_s := self._served.saved_at - self._shell.unix_time()) > SKEW_S:
            return f"its checkpoint is dated {ahead_s:.0f} s ahead, so its age is unknown; correct the clocks"
        return later[-1].problem if later else ""

    def _has_gone(self, entry: Entry) -> bool:
        self._catalog.note_change(entry.folder.name)
        return (
            bool(others := self._catalog.scan().named())
            and others[-1].saved_at > entry.saved_at
            and entry not in others
        )

    async def _serve_earlier(self, entries: list[Entry]) -> None:
        ends = range(len(entries) - 1, 0, -1)
        full = [end for end in ends[STEPS_BACK:] if not entries[end - 1].parents]
        for end in [*ends[:STEPS_BACK], *full[:STEPS_BACK]]:
            try:
                return await self._serve(entries[:end])
            except (DataLostError, InvalidArgumentError):
                continue

    def _has_lost_shards(self) -> bool:
        view, servers, now_s = self._view, self._shell.cluster.servers, self._shell.now_s()
        live = {member.id for member in view.servers if member.state == LIVE}
        ready = ready_count(self._shell.cluster)
        if not view.tables or not ready or all(live.intersection(each.servers) for each in view.chains):
            self._unserved_since_s = math.inf
            return False
        self._unserved_since_s = min(self._unserved_since_s, now_s)
        is_replaced = bool(lost_shards(view)) and ready >= servers.first_servers
        return is_replaced or now_s > self._unserved_since_s + RETURN_S

    async def _serve(self, entries: list[Entry]) -> None:
        """`entries` were saved after the one that is served, the oldest first. Nothing changes until all is checked."""
        shell, cluster = self._shell, self._shell.cluster
        start = max((at for at, entry in enumerate(entries) if not entry.is_partial), default=None)
        sources = await shell.blocking(_trace, entries[start or 0 :], dict(self._held))
        names = {table.spec.name for source in sources for table in source.tables}
        leaving = [t.spec.name for t in self._view.tables if start is not None and t.spec.name not in names]
        if len(names.union(table.spec.name for table in self._view.tables)) - len(leaving) > MAX_TABLES:
            raise ResourceExhaustedError(f"the checkpoints have over {MAX_TABLES} tables")
        for source in sources:
            live = [cluster.table(table.spec.name) for table in source.tables]
            if all(
                each and not each.restoring and each.spec == t.spec
                for each, t in zip(live, source.tables, strict=True)
            ):
                source.tables = [copy.copy(each) for each in live if each]
        new = [source for source in sources if not source.tables[0].id]
        changed = [source for source in sources if not source.tables[0].id or not self._is_unchanged(source)]
        await loading.check(shell, changed, f"checkpoint {entries[-1].folder.url}", leaving)
        # One that an earlier attempt left unfinished goes too.
        leaving += [table.spec.name for table in self._view.tables if table.restoring]
        leaving += [table.spec.name for source in new for table in source.tables]
        for unit in units(self._view.tables, [name for name in leaving if cluster.table(name)]):
            self._held.pop(unit[0].spec.name, None)
        cluster.drop_tables(leaving, shell.now_s())
        loading.begin(shell, new)
        shell.publish()
        await share_out(shell, changed, range(UNITS_AT_ONCE), lambda _, source: self._load(source))
        self._held |= {source.tables[0].spec.name: source.chain[0].id for source in sources}
        if new:
            cluster.end_restore()
        if new or not self._served or self._problem:
            log.info("serving checkpoint %s", entries[-1].folder.url)
        self._served = entries[-1]
        shell.publish()

    def _is_unchanged(self, source: Source) -> bool:
        is_held = source.chain[0].id == (self._held.get(source.tables[0].spec.name) or None)
        return is_held or (not source.nbytes and all(map(chain.inherits_all, source.chain)))

    async def _load(self, source: Source) -> None:
        name = source.tables[0].spec.name
        self._held.pop(name, None)  # If this fails, the table equals no checkpoint.
        await loading.load(self._shell, source)
        if not source.tables[0].restoring:
            self._held[name] = source.chain[0].id


def _trace(entries: list[Entry], held: dict[str, str]) -> list[Source]:
    """Each unit's chain from the newest of the checkpoints that has it, back to what is held."""
    sources, found = list[Source](), set[str]()
    for entry in reversed(entries):
        if (saved := entry.read()).partial != entry.is_partial:
            raise UnavailableError(f"checkpoint {entry.folder.url} was replaced while it was read")
        new = [[table.spec.name for table in unit] for unit in units(saved.tables)]
        new = [names for names in new if found.isdisjoint(names)]
        found.update(*new)
        sources += map(Source, chain.trace(entry.folder, saved, new, held))
    for table in (table for source in sources for table in source.tables):
        table.spec.CopyFrom(_served(table.spec))
    return sources
