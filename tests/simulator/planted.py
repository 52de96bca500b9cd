"""Faults to plant in the protocol, each of which the simulator must find."""

import math
import re
from typing import NamedTuple
from unittest.mock import patch

from psrpc import optim
from psrpc.checkpoint import cleanup
from psrpc.checkpoint.catalog import Catalog
from psrpc.checkpoint.folder import Folder
from psrpc.protocol.client import session
from psrpc.protocol.client.call import Call
from psrpc.protocol.client.session import Session
from psrpc.protocol.cluster import checkpoints, detection, membership, placement, saving
from psrpc.protocol.cluster.archive import Archive
from psrpc.protocol.cluster.checkpoints import CheckpointQueue
from psrpc.protocol.cluster.detection import Detector
from psrpc.protocol.cluster.election import Term
from psrpc.protocol.cluster.membership import LIVE, Membership
from psrpc.protocol.cluster.restoring import Restore, TableRestore, drop_unfinished
from psrpc.protocol.cluster.saving import Save
from psrpc.protocol.server import pieces
from psrpc.protocol.server.changes import Changes
from psrpc.protocol.server.dedup import Dedup
from psrpc.protocol.server.eviction import Eviction
from psrpc.protocol.server.loading import ShardLoad
from psrpc.protocol.server.node import Node
from psrpc.protocol.server.reads import Reads
from psrpc.protocol.server.rounds import Rounds
from psrpc.protocol.server.saving import ShardSave
from psrpc.protocol.server.table_replica import TableReplica
from psrpc.protocol.wire import clocks
from psrpc.protocol.wire.inbox import Inbox
from psrpc.protocol.wire.link import Link
from psrpc.protocol.wire.operation import DELETE, NO_KEYS, Operation
from psrpc.protocol.wire.resend import ResendPolicy
from psrpc.spec import TableSpec
from psrpc.store.limited import LimitedStore, ShardTimes
from psrpc.store.table import TableStore
from tests.simulator.memory import ROUNDS_NOT_COUNTED
from tests.simulator.plan import CHURNED, CHURNED_RAGGED, LEDGER_COLUMNS, MODEL
from tests.simulator.scenarios import chains, followed, rollback
from tests.simulator.simulation import simulate
from tests.simulator.storage import DISK


class Planted(NamedTuple):
    plant: object
    symptom: str
    overrides: dict
    """Of the plan, so that a few seeds are enough."""
    first_seed: int = 0
    """Where the search begins, for a fault that stays rare. A stale one makes the test slow, not wrong.

    `python -m tests.simulator --planted NAME` finds a new one.
    """


def _take_any_index(take):
    def take_batch(inbox, index, batch, *rest):
        if not inbox._stream.early and inbox._handler.is_ready_for(inbox._stream.epoch, batch, rest[0]):
            inbox._stream.next_index = max(inbox._stream.next_index, index)
        take(inbox, index, batch, *rest)

    return take_batch


def _acknowledge_at_once(node, reply, entry, now_s):
    node._order(entry, now_s)


def _reorder_at_once(step):
    return lambda *arguments: moved.at_rest(moved.target) if (moved := step(*arguments)).paused else moved


def _hold_in_arrival_order(hold):
    return lambda table, held: hold(table, held._replace(rank=0))


def _overlook_detached_servers(tick):
    def tick_membership(membership, now_s):
        membership.detached = list
        tick(membership, now_s)
        del membership.detached

    return tick_membership


def _keep_moving_from_the_dead(without_failed):
    def keep_moving(membership, chain, *rest):
        after = without_failed(membership, chain, *rest)
        can_join = any(m.id == chain.joining and m.state == LIVE for m in membership.view.servers)
        return chain if can_join and after.servers == chain.servers else after

    return keep_moving


def _overlook_a_smaller_share(set_duties):
    def overlook(eviction, duties):
        eviction._headed = duties.headed
        set_duties(eviction, duties)

    return overlook


def _reuse_keys_under_any_policy(transmit):
    return lambda link, index, part, _, now_s: transmit(link, index, part, True, now_s)


async def _do_nothing(*_):
    pass


def _first_part_only(requests):
    def cut_short(restore, check_only):
        for request in requests(restore, check_only):
            del request.parts[1:]
            yield request

    return cut_short


def _keep_baselines_past_the_limit(note_removal):
    def note(changes, keys):
        kept = changes._is_tracking, changes._baselines
        note_removal(changes, keys)
        changes._is_tracking, changes._baselines = kept

    return note


def _keep_retired(remove):
    return lambda entry: entry.is_retired or remove(entry)


def _overlook_restores(is_due):
    return lambda reads, shards, rounds, _: is_due(reads, shards, rounds, None)


async def _return_at_once(restore, head, shards):
    return shards


async def _give_up(queue, *_):
    drop_unfinished(queue._shell)


async def _find_nothing_gone(_):
    return NO_KEYS


def _delete_before_each_load(alone):
    def in_two_steps(table_id, keys, *rest):
        yield [Operation(table_id, DELETE, keys)]
        yield from alone(table_id, keys, *rest)

    return in_two_steps


def _one_table_at_a_time(together):
    return lambda *arguments: ([operation] for piece in together(*arguments) for operation in piece)


def _ledger(consistency="async", **overrides):
    return {"tables": [TableSpec("t", LEDGER_COLUMNS, "int32", consistency=consistency)], **overrides}


def _limited(**limits):
    joins = {"faults": ["join", "join"], "workers": 3, "servers": 1, "replicas": 2}
    return {"tables": [TableSpec("t", LEDGER_COLUMNS, "int32", **limits)], **joins}


def _model(**overrides):
    optimizer = optim.SGD(lr=0.5, momentum=0.5)
    return {"tables": [TableSpec(MODEL, 40, optimizer=optimizer, consistency="sync")], **overrides}


_LOSSY = {"loss": 0.2, "resend": ResendPolicy(), "faults": [], "servers": 1, "replicas": 1}
_JOINS = {"faults": ["join", "join"], "workers": 3, "servers": 1, "replicas": 1}
_LAST_COPY = {"servers": 1, "replicas": 1, "loss": 0}
_SMALL = {"shards": 4, "workers": 3, "latency_s": 0.02}
_SAVES = _SMALL | {"checkpoint_dir": DISK, "slice_keys": 1, "part_bytes": 0, "servers": 2, "phases": 2}
_NO_RESENDS = {"loss": 0, "resend": ResendPolicy(enabled=False), "faults": []}
_REFUSE_THEN_DRAIN = {"servers": 2, "replicas": 2, "faults": ["squeeze_memory", "drain"], "phases": 1}


def _zoned(*faults):
    sound = {"loss": 0, "released_servers": range(0), "shards": 12, "workers": 2, "phases": 2}
    return _ledger(zones=2, servers=4, replicas=2, faults=list(faults), **sound)


def _knock_only_to_judge(inquire):
    return lambda detector, parties, referees, *rest: inquire(
        detector, parties, referees * (len(parties) - 1), *rest
    )


def _unfenced(term, wanted):
    return term._transact(wanted._replace(modified={}))


def _fenced_by_term_alone(fenced):
    return lambda term, wanted: fenced(term, wanted._replace(modified={}))


PLANTED = {
    "no fence on a leader's writes": Planted(
        patch.object(Term, "_fenced", _unfenced),
        "a deposed scheduler has changed the cluster|etcd does not hold",
        {"schedulers": 2, "faults": ["depose_scheduler", "pause_scheduler", "join"]},
    ),
    "no fence on a late copy of a write": Planted(
        patch.object(Term, "_fenced", _fenced_by_term_alone(Term._fenced)),
        "etcd has lost|etcd does not hold",
        {"schedulers": 2, "faults": ["join", "crash_scheduler"]},
    ),
    "no fence on a leader's checkpoint folder": Planted(
        patch.object(Term, "confirm", lambda _: None),
        "a deposed scheduler has changed the checkpoints",
        chains("slow_storage", "depose_scheduler", "save_changes", "save_changes", schedulers=2),
    ),
    "a ring in the order of joining": Planted(
        patch.object(membership, "arrange", lambda _, members, __: ([m.id for m in members], {})),
        "share a zone",
        _zoned("join"),
    ),
    "a move that drops the wrong replica": Planted(
        patch.object(placement, "_spread", lambda *_: 0), "in fewer zones", _zoned("join", "drain", "join")
    ),
    "cut links never looked into": Planted(
        patch.object(Detector, "_judge_link", lambda *_: None), "in vain", _zoned("cut_link")
    ),
    "a complaint taken at its word": Planted(
        patch.object(Detector, "_blame", lambda _, inquiry, server, __: server == inquiry.parties[1]),
        "wrongly blamed",
        _zoned("cut_server"),
    ),
    "a half-dead server let back in untried": Planted(
        patch.object(Detector, "_inquire", _knock_only_to_judge(Detector._inquire)),
        "came back while it was cut off",
        _zoned("cut_server"),
    ),
    "a stuck loop overlooked": Planted(
        patch.object(detection, "BLOCKED", 99), "in vain", _zoned("block_loop")
    ),
    "long work taken for a stuck loop": Planted(
        patch.object(detection, "COMPUTING", detection.BLOCKED), "evicted with no cause", _zoned("busy_loop")
    ),
    "a cluster that stays lost": Planted(
        patch.object(CheckpointQueue, "_comeback_s", lambda _: math.inf),
        "did not come back",
        chains("stop_servers", increments=False, tables=_ledger()["tables"], churned=()),
    ),
    "a checkpoint restored over silent servers": Planted(
        patch.object(checkpoints, "SILENCE_S", 0), "could all come back", chains("pause_server")
    ),
    "no duplicate detection": Planted(
        patch.object(Dedup, "unseen", lambda dedup, session, sequence, shards: shards),
        "applied twice",
        _ledger(**_LOSSY),
    ),
    "batches applied past a gap": Planted(
        patch.object(Inbox, "_take_batch", _take_any_index(Inbox._take_batch)), "lacks", _ledger(**_LOSSY)
    ),
    "acks before replication": Planted(
        patch.object(Node, "_order_for", _acknowledge_at_once),
        "lacks",
        _ledger(faults=["crash_server"], replicas=2, servers=2, workers=3, loss=0.2, resend=ResendPolicy()),
    ),
    "dedup records left behind in a move": Planted(
        patch.object(Dedup, "export", lambda *_: None), "applied twice", _ledger(**_LOSSY | _JOINS)
    ),
    "held pushes left behind in a move": Planted(
        patch.object(Rounds, "export", lambda *_: []), "lacks", _ledger("sync", **_JOINS)
    ),
    "chains reordered without a pause": Planted(
        patch.object(placement, "step", _reorder_at_once(placement.step)),
        "applied twice|disagree|lacks",
        _ledger(faults=["join"], replicas=3, servers=2, workers=3, phases=2),
    ),
    "refusals forgotten early": Planted(
        patch.object(Dedup, "settle", lambda dedup, session, _: dedup._refusals.pop(session, None)),
        "lacks",
        _ledger(**_LOSSY | {"faults": ["squeeze_memory"] * 3}),
    ),
    "dedup records kept for ended sessions": Planted(
        patch.object(Dedup, "keep_only", lambda *_: None), "outlived", _ledger(faults=[])
    ),
    "staleness one too high": Planted(
        patch.object(clocks, "behind", lambda clock, steps: (clock[0], max(clock[1] - steps - 1, 0))),
        "lacks",
        _ledger("bounded", workers=3, faults=[]),
    ),
    "sync pushes sent before pulls are answered": Planted(
        patch.object(Session, "_must_wait", lambda *_: False), "must not have", _ledger("sync", **_LOSSY)
    ),
    "rounds summed in arrival order": Planted(
        patch.object(Rounds, "hold", _hold_in_arrival_order(Rounds.hold)),
        "differs from one machine",
        _model(workers=3, faults=[], servers=1, replicas=1, phases=1),
    ),
    "candidates left behind in a move": Planted(
        patch.object(LimitedStore, "load_candidates", lambda *_: None), "disagree", _limited(admit_after=3)
    ),
    "ages by a server's own count": Planted(
        patch.object(ShardTimes, "at", lambda times, *_: times.state[0] + id(times) % 9973),
        "disagree",
        _limited(expire_after_s=60),
    ),
    "no eviction": Planted(
        patch.object(Eviction, "evict", lambda *_: None), "too many rows", _limited(max_rows=3)
    ),
    "held rounds not counted against the limit": Planted(
        ROUNDS_NOT_COUNTED,
        "past its limit",
        _ledger("sync", **_LAST_COPY, **_SMALL, faults=[], room_bytes=8000),
        first_seed=32,
    ),
    "lost shards skipped in silence": Planted(
        patch.object(session.SessionRequest, "on_unrouted", lambda *_: None),
        "lacks|lost rows gave None",
        _ledger(faults=["crash_server"], replicas=1),
    ),
    "a restarted server revived by its own late message": Planted(
        patch.object(Membership, "tick", _overlook_detached_servers(Membership.tick)),
        "stuck before .* shards wait for server",
        _ledger(**_LAST_COPY, faults=["partition_server", "crash_server"], workers=1, latency_s=0.002),
        first_seed=215,  # About one seed in 250.
    ),
    "a copy kept when its source is lost": Planted(
        patch.object(Membership, "_without_failed", _keep_moving_from_the_dead(Membership._without_failed)),
        "a round that will never close|stray rows",
        _ledger("sync", **_LAST_COPY, **_SMALL, faults=["join", "crash_server"], phases=2, piece_bytes=500),
    ),
    "no eviction after paused shards leave": Planted(
        patch.object(Eviction, "set_duties", _overlook_a_smaller_share(Eviction.set_duties)),
        "too many rows",
        _limited(max_rows=3) | {"faults": ["join"], "shards": 4, "loss": 0, "phases": 1},
    ),
    "keys left out where nothing is resent": Planted(
        patch.object(Link, "transmit", _reuse_keys_under_any_policy(Link.transmit)),
        "stuck before the work ends",
        _ledger("sync", **_NO_RESENDS, reordering=0.3, workers=3, servers=3, replicas=1, phases=2),
    ),
    "pulls answered past a refusal that a new head may overturn": Planted(
        patch.object(Node, "_open_refusals", lambda node: []),
        "lacks",
        _ledger(**_LOSSY | _SMALL | _REFUSE_THEN_DRAIN, has_outsider=False, limits=session.Limits()),
        first_seed=195,  # About one seed in 70.
    ),
    "a save that does not stop the rounds": Planted(
        patch.object(Save, "_cut", _do_nothing),
        "at no one round",
        _ledger("sync", **_SAVES, faults=["save"] * 3),
    ),
    "rounds that went on without the scheduler, saved unnoticed": Planted(
        patch.object(ShardSave, "_has_passed_ceiling", lambda *_: False),
        "at no one round",
        _ledger("sync", **_SAVES, faults=["slow_storage", "save", "pause_scheduler"]),
        first_seed=65,  # About one seed in 60.
    ),
    "a shard saved by a server that has handed it over": Planted(
        patch.object(ShardSave, "_check_head", lambda *_: None),
        "lacks .* saved from",
        _ledger(**_SAVES, faults=["slow_storage", "save", "drain", "save", "join"]),
        first_seed=238,  # About one seed in 150.
    ),
    "a ragged table saved part by part": Planted(
        patch.object(saving, "units", lambda tables, *_: [[table] for table in tables]),
        "is torn",
        _ledger(**_SAVES, has_ragged=True, faults=["save"] * 3),
    ),
    "a manifest written in place on a disk": Planted(
        patch.object(Folder, "replace", Folder.write),
        "was committed, but",
        _ledger(**_SAVES, faults=["save", "save", "fill_storage"]),
    ),
    "a restore that loads only a table's first parts": Planted(
        patch.object(Restore, "_requests", _first_part_only(Restore._requests)),
        "does not have the checkpoint's",
        _ledger(**_SAVES, faults=["join", "join", "save", "restore"]),
    ),
    "writes that leave no mark": Planted(
        patch.object(TableStore, "track", lambda _: None), "as its head never had it", chains("save_changes")
    ),
    "removals lost when their log overflows": Planted(
        patch.object(Changes, "note_removal", _keep_baselines_past_the_limit(Changes.note_removal)),
        "differs from a full save",
        chains("save_changes", least_removals=0),
        first_seed=4,
    ),
    "inherited rows that do not age": Planted(
        patch.object(TableReplica, "restart_changes", lambda t, *given: t.changes.restart(*given, None)),
        "as its head never had it",
        chains("save_changes", churned=(TableSpec(CHURNED, 2, "int32", admit_after=2),)),
    ),
    "a new head that vouches for its shards' changes": Planted(
        patch.object(Changes, "since", lambda _, since: 0b1111 * bool(since)),
        "as its head never had it",
        chains("join", "save_changes"),
        first_seed=2,
    ),
    "pruning that overlooks ancestors": Planted(
        patch.object(Catalog, "needed_by", lambda *_: set()), "looks whole", chains("save_automatic")
    ),
    "a parent replaced with no copy of its manifest": Planted(
        patch.object(Archive, "_retire", lambda *_: None),
        "was committed, but",
        chains("save_changes"),
    ),
    "replaced parents never removed": Planted(
        patch.object(cleanup, "_remove", _keep_retired(cleanup._remove)),
        "left for good",
        chains("save_changes", "save", "save"),
    ),
    "a restored table that keeps its newer rows": Planted(
        patch.object(TableStore, "drop", lambda *_: None), "does not have the checkpoint's", rollback()
    ),
    "held rounds that outlive a restore": Planted(
        patch.object(Rounds, "forget", lambda *_: None),
        "does not have the checkpoint's",
        rollback(consistency="sync"),
        first_seed=6,
    ),
    "pulls answered from a half-loaded table": Planted(
        patch.object(Reads, "is_due", _overlook_restores(Reads.is_due)),
        "lacks",
        rollback(),
        first_seed=4,
    ),
    "a pull answered from both sides of a restore": Planted(
        patch.object(Call, "is_torn", property(lambda _: False, lambda *_: None)),
        "neither old nor restored",
        rollback(servers=3, view_skipping=0.6),
        first_seed=8,
    ),
    "a restore that returns while heads still drop pushes": Planted(
        patch.object(TableRestore, "_await_view", _return_at_once),
        "lacks",
        rollback(view_skipping=0.6),
    ),
    "a restore of chosen tables that a crash ends": Planted(
        patch.object(CheckpointQueue, "_resume", _give_up), "did not go on", rollback("crash_scheduler")
    ),
    "a follower that keeps removed rows": Planted(
        patch.object(ShardLoad, "_survey", _find_nothing_gone),
        "does not have the checkpoint's",
        followed(),
        first_seed=3,
    ),
    "a follower that removes a row before it loads it": Planted(
        patch.object(pieces, "_alone", _delete_before_each_load(pieces._alone)),
        "a follower served",
        followed(),
        first_seed=1,
    ),
    "a follower that loads a ragged table part by part": Planted(
        patch.object(pieces, "_together", _one_table_at_a_time(pieces._together)),
        "a follower served",
        followed(churned=CHURNED_RAGGED),
        first_seed=2,
    ),
}


def find_seed(planted, first, count):
    """The first seed that fails with the fault's symptom and passes without the fault, or None."""
    for seed in range(first, first + count):
        try:
            with planted.plant:
                simulate(seed, **planted.overrides)
        except AssertionError as error:
            simulate(seed, **planted.overrides)
            if re.search(planted.symptom, str(error)):
                return seed
    return None
