"""The scheduler's queue of saves and restores, and a record of what they did."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from psrpc.checkpoint import catalog, manifest, parts
from psrpc.checkpoint.folder import Folder
from psrpc.errors import Error, UnavailableError
from psrpc.kernels.keys import mix64
from psrpc.protocol.cluster.checkpoints import CheckpointQueue
from psrpc.protocol.cluster.membership import LIVE
from psrpc.protocol.server import eviction
from psrpc.protocol.wire.shard_map import head_routes
from psrpc.protocol.wire.shards import from_bitmap, to_flags
from psrpc.spec import TableSpec
from psrpc.store.layout import IDLE
from tests.simulator.shell import VirtualShell

KEEP = 2


@dataclass
class Saved:
    """A checkpoint, as read at the moment when its manifest appeared."""

    url: str
    started_s: float
    finished_s: float
    tables: dict[int, dict[int, np.ndarray]]
    """By the id that each table had then, its rows by key."""


class SchedulerShell(VirtualShell):
    def __init__(self, scheduler):
        super().__init__(scheduler)
        self.cluster, self.publish = scheduler.cluster, scheduler.publish

    def unix_time(self):
        return 2e9 + self.now_s()

    async def ask(self, member, method, request):
        answers, member_id, view = [], member.id, self.cluster.view
        server = self._world.servers[member.incarnation]
        end = self._process.dial(server, answers.append, partial(answers.append, None))
        end.peer.on_message = partial(server.serve, end.peer)
        end.send(method, type(request).FromString(request.SerializeToString()))
        try:
            await self.until(
                lambda: answers or not any(m.id == member_id and m.state == LIVE for m in view.servers)
            )
        finally:
            end.close()
        if not answers or answers[0] is None:
            raise UnavailableError(f"{server.host} stopped answering")
        if isinstance(answers[0], Error):
            raise answers[0]
        return answers[0]


class Queue(CheckpointQueue):
    def __init__(self, scheduler, first):
        world = self._world = scheduler.world
        url, every_s = world.plan.checkpoint_dir, world.plan.checkpoint_every_s
        super().__init__(scheduler.shell, Folder.at(url), [url], first=first, every_s=every_s, keep=KEEP)
        self._save_started_s = None

    def on_commit(self, url):
        world, ids = self._world, {table.spec.name: table.id for table in self._view.tables}
        try:
            found = {name: _rows(columns) for name, _, candidates, columns in _read(url) if not candidates}
        except Error as error:
            raise AssertionError(f"a checkpoint was committed, but {error}") from None
        # A table may be dropped while the manifest is being written.
        tables = {ids[name]: rows for name, rows in found.items() if name in ids}
        world.saved.append(Saved(url, self._save_started_s, world.now_s, tables))
        world.note(f"{url} is committed")

    async def _do(self, job):
        await super()._do(job)
        if isinstance(job.outcome, Exception):
            if not isinstance(job.outcome, Error):
                raise job.outcome
            self._world.note(str(job.outcome))
            self._world.checkpoint_errors.append(job.outcome)

    async def save(self, name):
        ids, called_s = {table.id for table in self._view.tables}, self._world.now_s
        was_restoring, dropped = self.is_restoring, self._world.dropped_ids
        url = await super().save(name)
        saved = [each for each in self._world.saved if each.url == url and each.started_s >= called_s]
        assert saved, "a save reported success and committed nothing"
        assert was_restoring or ids - dropped <= saved[0].tables.keys(), (
            "a save lacks a table of before its call"
        )
        self._world.counts["saves"] += 1
        return url

    async def _save(self, *arguments):
        self._save_started_s = self._world.now_s
        return await super()._save(*arguments)

    async def _save_automatic(self, is_last):
        if self._world.is_work_done:  # Each save changes the view, so the cluster would never settle.
            self._every_s = np.inf
        if url := await super()._save_automatic(is_last):
            self._world.counts["automatic saves"] += 1
        return url

    async def _restore(self, folder, saved):
        await super()._restore(folder, saved)
        self._world.counts["restores"] += 1
        self._check_restored(folder.url)

    def _check_restored(self, url):
        world, view = self._world, self._view
        members, ids = {m.id: m for m in view.servers}, {table.spec.name: table.id for table in view.tables}
        saved = manifest.read(Folder.at(url)).tables
        assert [table.spec for table in view.tables] == [table.spec for table in saved]
        world.restored.update({ids[table.spec.name]: table.lr for table in saved})
        room = min(
            (eviction.share(eviction.LEAST_CANDIDATES, s, view.shards) for s in head_routes(view).values()),
            default=0,
        )
        for name, spec, candidates, columns in _read(url):
            is_crowded = candidates and len(columns[parts.KEYS]) > room
            if spec.max_rows or spec.expire_after_s or is_crowded:  # Some may have been removed since.
                continue
            for chain in view.chains:
                is_here = to_flags(from_bitmap(chain.shards), view.shards)[
                    mix64(columns[parts.KEYS]) % view.shards
                ]
                for server in (world.servers[members[each].incarnation] for each in chain.servers):
                    if server.is_alive and is_here.any():
                        store = server.node.replica.tables[ids[name]].stores()[0 if candidates else -1]
                        found = parts.to_columns(store.spec, [store.export(columns[parts.KEYS][is_here])])
                        for column in found.keys() - {IDLE}:
                            assert np.array_equal(found[column], columns[column][is_here]), (
                                f"{server.host} does not have the checkpoint's {column} of {name!r}"
                            )


def check_storage(world):
    """Whatever looks like a checkpoint is whole, and none that was promised has gone."""
    urls = world.storage.checkpoints()
    for url in urls:
        list(_read(url))
    automatic = list(dict.fromkeys(each.url for each in world.saved if "/auto-" in each.url))
    assert {each.url for each in world.saved} - set(automatic[:-KEEP]) <= set(urls), "a checkpoint has gone"
    if world.saved:
        assert catalog.latest(Folder.at(world.plan.checkpoint_dir)).url == world.saved[-1].url


def _read(url):
    """For each table, its rows and any candidates: (name, spec, are candidates, columns)."""
    folder = Folder.at(url)
    for table in manifest.read_complete(folder).tables:
        spec = TableSpec.from_proto(table.spec)
        for candidates in (False, True)[: 1 + (spec.admit_after > 1)]:
            listed = [part for part in table.parts if part.candidates == candidates]
            if read := [parts.read(folder, part, spec) for part in listed]:
                columns = {name: np.concatenate([each[name] for each in read]) for name in read[0]}
                yield spec.name, spec, candidates, columns
            elif not candidates:
                yield spec.name, spec, False, parts.empty_columns(spec, 0)


def _rows(columns):
    rows = dict(zip(columns[parts.KEYS].tolist(), columns["values"], strict=True))
    assert len(rows) == len(columns[parts.KEYS]), "a checkpoint has a key twice"
    return rows
