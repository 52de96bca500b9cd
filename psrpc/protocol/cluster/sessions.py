"""The scheduler's decisions about clients: sessions, their leases, groups and barriers."""

import math
from collections import OrderedDict

from psrpc.errors import InvalidArgumentError, ResourceExhaustedError
from psrpc.protocol.wire.failures import session_ended
from psrpc.spec import check_count, check_name
from psrpc.v1 import common_pb2 as pb
from psrpc.v1 import scheduler_pb2

AWAITED, ACTIVE = pb.RANK_STATE_AWAITED, pb.RANK_STATE_ACTIVE
IN_BARRIER, LEFT = pb.RANK_STATE_IN_BARRIER, pb.RANK_STATE_LEFT
MAX_SESSIONS = 2**16
MAX_GROUPS = 2**12
LEASE_S = 60.0
MAX_LEASE_S = 3600.0


class Sessions:
    """Changes `view` in place, raising its version each time. Ids are versions, so they only rise."""

    def __init__(self, view: pb.View, worker_lease_s: float, now_s: float) -> None:
        self.view = view
        self._worker_lease_s = worker_lease_s
        self._streams: dict[int, int] = {}
        self._leases_s = {session.id: session.lease_s for session in view.sessions}
        self._deadlines_s = {session: now_s + lease_s for session, lease_s in self._leases_s.items()}
        self._dropped: set[int] = set()  # Sessions whose stream has broken.
        self._excused: OrderedDict[str, set[int]] = OrderedDict()

    def session(self, session_id: int) -> pb.Session:
        for session in self.view.sessions:
            if session.id == session_id:
                return session
        raise session_ended(session_id)

    def group(self, group_id: int) -> pb.Group | None:
        return next((group for group in self.view.groups if group.id == group_id), None)

    def open(
        self, request: scheduler_pb2.OpenSessionRequest, now_s: float
    ) -> scheduler_pb2.OpenSessionResponse:
        if len(self.view.sessions) >= MAX_SESSIONS:
            raise ResourceExhaustedError(f"a cluster has at most {MAX_SESSIONS} sessions; close some")
        if not 0 <= request.lease_s <= MAX_LEASE_S:
            raise InvalidArgumentError(f"lease_s must be from 0 to {MAX_LEASE_S:g}, not {request.lease_s}")
        opened = scheduler_pb2.OpenSessionResponse()
        if request.workers or request.HasField("rank"):
            self._join(request, opened)
        self.view.version += 1
        opened.session, lease_s = self.view.version, request.lease_s or LEASE_S
        self.view.sessions.add(id=opened.session, group=opened.group, rank=opened.rank, lease_s=lease_s)
        self._leases_s[opened.session] = lease_s
        self.renew(opened.session, now_s)
        return opened

    def renew(self, session_id: int, now_s: float) -> None:
        if session_id not in self._leases_s:
            raise session_ended(session_id)
        self._dropped.discard(session_id)
        self._deadlines_s[session_id] = (
            math.inf if session_id in self._streams else now_s + self._leases_s[session_id]
        )

    def attach(self, session_id: int, now_s: float) -> None:
        self.session(session_id)
        self._streams[session_id] = self._streams.get(session_id, 0) + 1
        self.renew(session_id, now_s)

    def detach(self, session_id: int, now_s: float) -> None:
        self._streams[session_id] -= 1
        if self._streams[session_id]:
            return
        del self._streams[session_id]
        if session_id in self._leases_s:
            # Others wait for a worker, so it gets less time to come back.
            lease_s = self._worker_lease_s if self.session(session_id).group else self._leases_s[session_id]
            self._deadlines_s[session_id] = now_s + lease_s
            self._dropped.add(session_id)

    def is_live(self, session_id: int) -> bool:
        return session_id in self._leases_s

    def close(self, session_id: int) -> None:
        if not self.is_live(session_id):
            return
        session = self.session(session_id)
        group, rank = self.group(session.group), session.rank
        self._forget(session)
        if group:
            self._set_rank(group, rank, LEFT)

    def close_all(self) -> None:
        for session in list(self.view.sessions):
            self._forget(session)
        del self.view.groups[:]
        self._disown_tables()

    def tick(self, now_s: float) -> None:
        for session_id in [
            session for session, deadline_s in self._deadlines_s.items() if deadline_s <= now_s
        ]:
            self.close(session_id)

    def forgive(self, pause_s: float) -> None:
        self._deadlines_s = {
            session: deadline_s + pause_s for session, deadline_s in self._deadlines_s.items()
        }

    def barrier(self, session_id: int, generation: int) -> int | None:
        """Enter the barrier that ends `generation`. Once it is released, return the next generation."""
        session = self.session(session_id)
        if (group := self.group(session.group)) is None:
            raise InvalidArgumentError("a barrier needs a group; connect with rank and workers")
        if group.generation == generation and group.ranks[session.rank] == ACTIVE:
            self._set_rank(group, session.rank, IN_BARRIER)
        return None if group.generation == generation else group.generation

    def excuse(self, name: str, rank: int, workers: int) -> None:
        """Stop waiting for a rank that will never join."""
        group = next((group for group in self.view.groups if group.name == name), None)
        if group is None:
            self._excused.setdefault(name, set()).add(rank)
            if len(self._excused) > MAX_GROUPS:
                self._excused.popitem(last=False)
        elif len(group.ranks) == workers and group.ranks[rank] == AWAITED:
            self._set_rank(group, rank, LEFT)

    def _join(
        self, request: scheduler_pb2.OpenSessionRequest, opened: scheduler_pb2.OpenSessionResponse
    ) -> None:
        name, workers = request.group or "default", request.workers
        check_name(name, "group")
        check_count("workers", workers, 1, MAX_SESSIONS)
        check_count("rank", request.rank, 0, workers - 1)
        group = self._group_for(name, workers)
        members = {session.rank: session for session in self.view.sessions if session.group == group.id}
        rank = request.rank
        if not request.HasField("rank"):
            ranks = sorted(range(workers), key=lambda r: (group.ranks[r] != AWAITED, r in members))
            rank = next((r for r in ranks if r not in members or members[r].id in self._dropped), 0)
        if previous := members.get(rank):
            if previous.id not in self._dropped:
                raise InvalidArgumentError(
                    f"rank {rank} of group {name!r} is taken; "
                    "give each worker its own rank, or each job its own group"
                )
            self._forget(previous)  # Its process has been restarted.
        opened.returning = group.ranks[rank] != AWAITED
        group.ranks[rank] = ACTIVE
        opened.rank, opened.group, opened.generation = rank, group.id, group.generation

    def _group_for(self, name: str, workers: int) -> pb.Group:
        group = next((group for group in self.view.groups if group.name == name), None)
        if group and len(group.ranks) == workers:
            return group
        if group:
            members = [session for session in self.view.sessions if session.group == group.id]
            if any(member.id not in self._dropped for member in members):
                raise InvalidArgumentError(
                    f"group {name!r} has workers={len(group.ranks)}, not {workers}; "
                    "match it, or use another group"
                )
            for member in members:
                self._forget(member)
            self._end(group)
        if len(self.view.groups) >= MAX_GROUPS:
            raise ResourceExhaustedError(
                f"a cluster has at most {MAX_GROUPS} groups with ranks yet to come or go"
            )
        self.view.version += 1
        excused, version = self._excused.pop(name, set()), self.view.version
        ranks = [LEFT if rank in excused else AWAITED for rank in range(workers)]
        return self.view.groups.add(id=version, name=name, generation=version, ranks=ranks)

    def _set_rank(self, group: pb.Group, rank: int, state: pb.RankState) -> None:
        self.view.version += 1
        group.ranks[rank] = state
        states = set(group.ranks)
        if states == {LEFT}:
            self._end(group)
        elif states <= {IN_BARRIER, LEFT}:
            group.generation = self.view.version
            group.ranks[:] = [LEFT if state == LEFT else ACTIVE for state in group.ranks]

    def _forget(self, session: pb.Session) -> None:
        self.view.version += 1
        self._dropped.discard(session.id)
        del self._leases_s[session.id], self._deadlines_s[session.id]
        self.view.sessions.remove(session)

    def _end(self, group: pb.Group) -> None:
        self.view.groups.remove(group)
        self._disown_tables()

    def _disown_tables(self) -> None:
        self.view.version += 1
        for table in self.view.tables:
            if self.group(table.group) is None:
                table.group = 0
