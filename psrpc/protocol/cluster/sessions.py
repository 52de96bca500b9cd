"""The scheduler's decisions about clients: sessions, their leases, groups and barriers."""

import hashlib
from collections import Counter, OrderedDict
from collections.abc import Iterable

from psrpc.errors import InvalidArgumentError, PermissionDeniedError, ResourceExhaustedError
from psrpc.protocol.cluster.changes import Journal, find
from psrpc.protocol.wire import features
from psrpc.protocol.wire.failures import session_ended
from psrpc.spec import check_count, check_name
from psrpc.v1 import common_pb2 as pb
from psrpc.v1 import scheduler_pb2

AWAITED, ACTIVE = pb.RANK_STATE_AWAITED, pb.RANK_STATE_ACTIVE
IN_BARRIER, LEFT = pb.RANK_STATE_IN_BARRIER, pb.RANK_STATE_LEFT
FINISHED, FAILED = scheduler_pb2.ENDING_UNSPECIFIED, scheduler_pb2.ENDING_FAILED
MAX_SESSIONS = 2**16
"""For writers, and again for readers, who must not crowd them out."""
MAX_SERVER_SESSIONS = 2**13
"""Counted apart, so that clients cannot crowd out a restore. Those of dead servers stay for a lease."""
MAX_GROUPS = 2**12
MAX_RANKS = 2**22
"""Of all groups, so that the view fits a message and the state store."""
LEASE_S = 60.0
MAX_LEASE_S = 3600.0
_WRITER, _READER, _SERVER = range(3)


def late_ranks(group: pb.Group) -> list[int]:
    """Those that a barrier waits for."""
    return [rank for rank, state in enumerate(group.ranks) if state in (AWAITED, ACTIVE)]


def is_reader(session: pb.Session) -> bool:
    return _role(session.of_server, session.read_only) == _READER


def _role(of_server: bool, read_only: bool) -> int:
    return _SERVER if of_server else _READER if read_only else _WRITER


class _Group:
    """A group of the view, with its indexes. Those by rank are byte arrays, which are fast to search."""

    def __init__(self, stored: pb.Group) -> None:
        self.stored = stored
        self.states = bytearray(stored.ranks)
        self.dropped = bytearray(len(stored.ranks))  # 1 if the rank's stream has broken.
        self.members: dict[int, int] = {}  # Sessions, by rank.
        self.tables: set[int] = set()
        self.unfinished: dict[int, scheduler_pb2.Ending] = {}  # Ranks that left so, and have not returned.

    def free_rank(self) -> int:
        """A newcomer to a full group is a retry, so the rank of a worker that finished comes last."""
        unfinished = next(iter(self.unfinished), -1)
        found = self.states.find(AWAITED), unfinished, self.dropped.find(1), self.states.find(LEFT)
        return next((rank for rank in found if rank >= 0), 0)


class Sessions:
    """Changes `view` in place, through `journal`."""

    def __init__(self, view: pb.View, journal: Journal, worker_lease_s: float, now_s: float) -> None:
        self.view = view
        self._journal = journal
        self._worker_lease_s = worker_lease_s
        self._streams: dict[int, int] = {}
        self._deadlines_s: dict[int, float] = {}  # Of the sessions with no stream.
        self._excused: OrderedDict[str, set[int]] = OrderedDict()
        self._index(now_s)

    @property
    def client_count(self) -> int:
        """Readers are left out, since no cluster stays up for them."""
        return self._counts[_WRITER]

    def session(self, session_id: int) -> pb.Session:
        if session_id not in self._sessions:
            raise session_ended(session_id)
        return self._sessions[session_id]

    def is_live(self, session_id: int) -> bool:
        return session_id in self._sessions

    def group(self, group_id: int) -> pb.Group | None:
        return self._groups[group_id].stored if group_id in self._groups else None

    def members(self, group_id: int) -> Iterable[int]:
        return self._groups[group_id].members.values()

    def unfinished(self, group_id: int) -> dict[int, scheduler_pb2.Ending]:
        """How ranks left that did not finish. It stays up to date until the group ends."""
        return self._groups[group_id].unfinished

    def has_tables(self, group_id: int) -> bool:
        return bool(self._groups[group_id].tables)

    def open(
        self, request: scheduler_pb2.OpenSessionRequest, now_s: float
    ) -> scheduler_pb2.OpenSessionResponse:
        # The prefix is not valid UTF-8, so a reader's nonce never finds a writer's session.
        text = (b"\xff" if request.read_only else b"") + request.nonce.encode()
        nonce = int.from_bytes(hashlib.sha256(text).digest()[:8]) if request.nonce else 0
        session = self._by_nonce.get(nonce) or self._add(request, nonce, now_s)
        group = self.group(session.group)
        return scheduler_pb2.OpenSessionResponse(
            session=session.id,
            rank=session.rank,
            group=session.group,
            generation=group.generation if group else 0,
            returning=session.returning,
            read_only=session.read_only,
            follower=bool(self.view.following),
        )

    def renew(self, session_id: int, now_s: float) -> None:
        session = self.session(session_id)
        if session.group:
            self._groups[session.group].dropped[session.rank] = 0
        if session_id in self._streams:
            self._deadlines_s.pop(session_id, None)
        else:
            self._deadlines_s[session_id] = now_s + session.lease_s

    def attach(self, session_id: int, now_s: float) -> None:
        self.session(session_id)
        self._streams[session_id] = self._streams.get(session_id, 0) + 1
        self.renew(session_id, now_s)

    def detach(self, session_id: int, now_s: float) -> None:
        self._streams[session_id] -= 1
        if self._streams[session_id]:
            return
        del self._streams[session_id]
        if session := self._sessions.get(session_id):
            # Others wait for a worker, so it gets less time to come back.
            self._deadlines_s[session_id] = now_s + (
                self._worker_lease_s if session.group else session.lease_s
            )
            if session.group:
                self._groups[session.group].dropped[session.rank] = 1

    def close(self, session_id: int, ending: scheduler_pb2.Ending = FINISHED) -> None:
        if session := self._sessions.get(session_id):
            group, rank = self._groups.get(session.group), session.rank
            self._forget(session_id)
            if group:
                if ending != FINISHED:
                    group.unfinished[rank] = ending
                self._set_rank(group, rank, LEFT)

    def close_all(self) -> None:
        for group in self._groups.values():
            self._disown_tables(group)
        self._journal.remove_all("sessions")
        self._journal.remove_all("groups")
        self._index(0)

    def tick(self, now_s: float) -> None:
        late = [session for session, deadline_s in self._deadlines_s.items() if deadline_s <= now_s]
        for session_id in late:
            self.close(session_id, FAILED)

    def forgive(self, pause_s: float) -> None:
        self._deadlines_s = {
            session: deadline_s + pause_s for session, deadline_s in self._deadlines_s.items()
        }

    def barrier(self, session_id: int, generation: int) -> int | None:
        """Enter the barrier that ends `generation`. Once it is released, return the next generation."""
        session = self.session(session_id)
        if (group := self._groups.get(session.group)) is None:
            raise InvalidArgumentError("a barrier needs a group; connect with rank and workers")
        if group.stored.generation == generation and group.states[session.rank] == ACTIVE:
            self._set_rank(group, session.rank, IN_BARRIER)
        return None if group.stored.generation == generation else group.stored.generation

    def excuse(self, name: str, rank: int, workers: int) -> None:
        """Stop waiting for a rank that will never join."""
        if (group := self._by_name.get(name)) is None:
            self._excused.setdefault(name, set()).add(rank)
            if len(self._excused) > MAX_GROUPS:
                self._excused.popitem(last=False)
        elif len(group.states) == workers and group.states[rank] == AWAITED:
            self._set_rank(group, rank, LEFT)

    def claim(self, table: pb.Table, group_id: int) -> None:
        self._journal.note("tables", table.id)
        table.group, table.claimed = group_id, self.view.version
        self._groups[group_id].tables.add(table.id)

    def release(self, table: pb.Table) -> None:
        """The table is being dropped."""
        if table.group:
            self._groups[table.group].tables.remove(table.id)

    def _index(self, now_s: float) -> None:
        self._groups = {group.id: _Group(group) for group in self.view.groups}
        self._by_name = {group.stored.name: group for group in self._groups.values()}
        self._sessions: dict[int, pb.Session] = {}
        self._by_nonce: dict[int, pb.Session] = {}
        self._deadlines_s = {}
        self._counts: Counter[int] = Counter()  # By role.
        for session in self.view.sessions:
            self._remember(session, now_s)
        for table in self.view.tables:
            if table.group:
                self._groups[table.group].tables.add(table.id)

    def _add(self, request: scheduler_pb2.OpenSessionRequest, nonce: int, now_s: float) -> pb.Session:
        read_only = request.read_only or bool(self.view.following)
        wants_rank = (request.workers or request.HasField("rank")) and not self.view.following
        if request.read_only and (wants_rank or request.restorer):
            raise PermissionDeniedError("a read-only client takes no rank; leave out rank and workers")
        if (role := _role(request.restorer, read_only)) == _READER:
            features.require(self.view, features.READERS, "read-only clients")
        if self._counts[role] >= (most := MAX_SERVER_SESSIONS if role == _SERVER else MAX_SESSIONS):
            raise ResourceExhaustedError(f"a cluster has at most {most} sessions; close some")
        if not 0 <= request.lease_s <= MAX_LEASE_S:
            raise InvalidArgumentError(f"lease_s must be from 0 to {MAX_LEASE_S:g}, not {request.lease_s}")
        group, rank, is_returning = self._join(request) if wants_rank else (0, 0, False)
        session: pb.Session = self._journal.add(
            "sessions",
            group=group,
            rank=rank,
            returning=is_returning,
            lease_s=request.lease_s or LEASE_S,
            nonce=nonce,
            of_server=request.restorer,
            read_only=read_only,
        )
        self._remember(session, now_s)
        return session

    def _join(self, request: scheduler_pb2.OpenSessionRequest) -> tuple[int, int, bool]:
        """The group's id, the rank, and whether that rank has been in the group before."""
        name, workers = request.group or "default", request.workers
        check_name(name, "group")
        check_count("workers", workers, 1, MAX_SESSIONS)
        check_count("rank", request.rank, 0, workers - 1)
        group = self._group_for(name, workers)
        rank = request.rank if request.HasField("rank") else group.free_rank()
        if rank in group.members:
            if not group.dropped[rank]:
                raise InvalidArgumentError(
                    f"rank {rank} of group {name!r} is taken; "
                    "give each worker its own rank, or each job its own group"
                )
            self._forget(group.members[rank])  # Its process has been restarted.
        is_returning = group.states[rank] != AWAITED
        group.unfinished.pop(rank, None)
        self._set_rank(group, rank, ACTIVE)
        return group.stored.id, rank, is_returning

    def _group_for(self, name: str, workers: int) -> _Group:
        if group := self._by_name.get(name):
            if len(group.states) == workers:
                return group
            if group.dropped.count(1) < len(group.members):
                raise InvalidArgumentError(
                    f"group {name!r} has workers={len(group.states)}, not {workers}; "
                    "match it, or use another group"
                )
            for session_id in list(group.members.values()):
                self._forget(session_id)
            self._end(group)
        if len(self._groups) >= MAX_GROUPS:
            raise ResourceExhaustedError(
                f"a cluster has at most {MAX_GROUPS} groups with ranks yet to come or go"
            )
        if workers + sum(len(group.states) for group in self._groups.values()) > MAX_RANKS:
            raise ResourceExhaustedError(
                f"a cluster's groups have at most {MAX_RANKS} ranks in all; end some"
            )
        excused = self._excused.pop(name, set())
        ranks = [LEFT if rank in excused else AWAITED for rank in range(workers)]
        stored = self._journal.add("groups", name=name, ranks=ranks)
        stored.generation = stored.id
        group = self._groups[stored.id] = self._by_name[name] = _Group(stored)
        return group

    def _set_rank(self, group: _Group, rank: int, state: pb.RankState) -> None:
        stored, states = group.stored, group.states
        stored.ranks[rank] = states[rank] = state
        self._journal.note_rank(stored.id, rank)
        if ACTIVE in states or AWAITED in states:
            return
        if IN_BARRIER not in states:
            self._end(group)
            return
        self._journal.note("groups", stored.id)
        stored.generation = self.view.version
        states[:] = states.replace(bytes([IN_BARRIER]), bytes([ACTIVE]))
        stored.ranks[:] = list(states)  # type: ignore[arg-type]

    def _remember(self, session: pb.Session, now_s: float) -> None:
        self._sessions[session.id] = session
        self._deadlines_s[session.id] = now_s + session.lease_s
        self._counts[_role(session.of_server, session.read_only)] += 1
        if session.nonce:
            self._by_nonce[session.nonce] = session
        if session.group:
            self._groups[session.group].members[session.rank] = session.id

    def _forget(self, session_id: int) -> None:
        session = self._sessions.pop(session_id)
        self._deadlines_s.pop(session_id, None)
        self._counts[_role(session.of_server, session.read_only)] -= 1
        self._by_nonce.pop(session.nonce, None)
        if group := self._groups.get(session.group):
            del group.members[session.rank]
            group.dropped[session.rank] = 0
        self._journal.remove("sessions", session_id)

    def _end(self, group: _Group) -> None:
        self._disown_tables(group)
        del self._groups[group.stored.id], self._by_name[group.stored.name]
        self._journal.remove("groups", group.stored.id)

    def _disown_tables(self, group: _Group) -> None:
        for table_id in group.tables:
            find(self.view.tables, table_id).group = 0
            self._journal.note("tables", table_id)
