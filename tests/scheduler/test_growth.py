"""The scheduler's work, counted in Python calls, messages and bytes, as a cluster grows."""

import asyncio
import contextlib
import copy
import sys
from collections import Counter
from unittest.mock import Mock

import grpc
import pytest

from psrpc.errors import ResourceExhaustedError
from psrpc.protocol.cluster.changes import apply
from psrpc.scheduler import clients, feeds, pace, preparation, state
from psrpc.v1 import scheduler_pb2 as pb
from tests.protocol.rig import make_cluster, member
from tests.scheduler.desk import Desk, settle


@pytest.fixture
async def make_desk(monkeypatch):
    monkeypatch.setattr(pace, "MAX_PAUSE_S", 0)
    desks = []
    yield lambda servers: desks.append(Desk(make_cluster([f"s{n}" for n in range(servers)]))) or desks[-1]
    for desk in desks:
        await desk.close()


def register(desk, name, takes_changes=True):
    return desk.stream(
        "RegisterServer", pb.RegisterServerRequest(server=member(name), takes_changes=takes_changes)
    )


def last_view(responses):
    for response in responses:
        if response.HasField("view"):
            view = copy.copy(response.view)
        for change in response.changes:
            apply(view, change)
    return view


async def join(desk, workers):
    opened = [await desk.open_session(workers=workers) for _ in range(workers)]
    for each in opened:
        desk.stream("WatchSession", pb.WatchSessionRequest(session=each.session))
    await desk.open_table("weights", opened[0].session, consistency="sync")
    await settle()
    return opened


def enter(desk, opened):
    request = pb.BarrierRequest(
        session=opened.session, generation=opened.generation, known_version=desk.view.version
    )
    return asyncio.create_task(desk.call("Barrier", request))


@contextlib.contextmanager
def counting(desk, to_server):
    work, before, sent = Counter(), desk.counts.copy(), len(to_server)

    def count(frame, event, _):
        work["lines"] += 1
        return count

    tracer = sys.gettrace()
    sys.settrace(count)
    try:
        yield work
    finally:
        sys.settrace(tracer)
    work += desk.counts - before
    work["sent_bytes"] = sum(response.ByteSize() for response in to_server[sent:])


async def test_work_for_a_session_a_table_or_a_rank_does_not_grow_with_their_number(make_desk, monkeypatch):
    monkeypatch.setattr(clients, "ENTRY_DELAY_PER_SERVER_S", 0)  # As if ranks came far apart.

    async def each_step(size):
        desk = make_desk(1)
        to_server = register(desk, "s0")
        with counting(desk, to_server) as joining:
            opened = await join(desk, size)
        with counting(desk, to_server) as making:
            for number in range(size):
                await desk.open_table(f"t{number}")
                await settle()
        with counting(desk, to_server) as passing:
            waiting = []
            for each in opened:
                waiting.append(enter(desk, each))
                await settle()
            await asyncio.gather(*waiting)
        with counting(desk, to_server) as leaving:
            for each in opened:
                await desk.call("CloseSession", pb.CloseSessionRequest(session=each.session))
            await settle()
        assert last_view(to_server) == desk.view
        return joining, making, passing, leaving

    for few, many in zip(await each_step(20), await each_step(160), strict=True):
        assert all(many[what] <= 8 * 1.3 * few[what] for what in ("lines", "stored_bytes", "sent_bytes")), (
            few,
            many,
        )


async def test_a_barrier_is_one_write_and_sends_no_routes(make_desk):
    desk = make_desk(3)
    opened = await join(desk, 50)
    saves = desk.counts["saves"]
    answers = await asyncio.gather(*(enter(desk, each) for each in opened))
    assert desk.counts["saves"] == saves + 1
    assert {(answer.view.version, len(answer.view.servers)) for answer in answers} == {
        (desk.stored_version, 0)
    }


async def test_a_barrier_sends_routes_that_have_changed(make_desk):
    desk = make_desk(1)
    first, second = await join(desk, 2)
    waiting = enter(desk, first)
    register(desk, "s1")
    await settle()
    await enter(desk, second)
    assert len((await waiting).view.servers) == 2


async def test_an_entry_is_stored_before_anyone_is_shown_it(make_desk):
    desk = make_desk(1)
    first, second = await join(desk, 2)
    waiting = enter(desk, first)
    await settle()
    status = await desk.call("GetStatus", pb.GetStatusRequest(skip_rows=True))
    assert status.view.version == desk.stored_version
    await asyncio.gather(waiting, enter(desk, second))


async def test_and_before_a_server_is_asked_to_wait_for_its_version(make_desk, monkeypatch):
    desk = make_desk(1)
    first, second = await join(desk, 2)
    waiting = enter(desk, first)
    await settle()
    monkeypatch.setattr(state, "open_channel", Mock())
    state.State.stub(desk.state, desk.view.servers[0])
    assert desk.stored_version == desk.view.version
    await asyncio.gather(waiting, enter(desk, second))


async def test_a_few_servers_are_sent_a_change_before_its_caller_is_answered(make_desk):
    desk = make_desk(2)
    streams = [register(desk, name) for name in ("s0", "s1")]
    await settle()
    for call in (
        desk.open_session(),
        desk.open_table("t"),
        desk.call("DropTable", pb.DropTableRequest(name="t")),
    ):
        version = (await call).view.version
        assert [last_view(stream).version for stream in streams] == [version] * 2


async def test_sessions_that_arrive_together_share_a_write(make_desk):
    desk = make_desk(1)
    saves = desk.counts["saves"]
    opened = await asyncio.gather(*(desk.open_session() for _ in range(50)))
    assert desk.counts["saves"] == saves + 1 and desk.stored_version >= max(each.session for each in opened)


async def test_callers_that_wait_together_share_a_status_and_a_later_one_gets_a_new_one(make_desk):
    desk = make_desk(3)
    await asyncio.gather(*(desk.call("GetStatus", pb.GetStatusRequest()) for _ in range(50)))
    assert desk.counts["stats"] == 3
    await desk.open_session()
    assert len((await desk.call("GetStatus", pb.GetStatusRequest())).view.sessions) == 1


async def test_a_server_compiles_once_for_a_kind_of_table(make_desk):
    desk = make_desk(3)
    await asyncio.gather(*(desk.open_table(f"t{number % 5}") for number in range(20)))
    assert desk.counts["preparations"] == 3
    register(desk, "s3")
    await settle()
    await desk.open_table("another")
    assert desk.counts["preparations"] == 4
    await desk.open_table("wider", dim=2)
    assert desk.counts["preparations"] == 8


async def test_a_server_that_runs_out_of_memory_soon_refuses_tables_of_every_kind(make_desk):
    async def refuse(request, timeout):
        raise grpc.aio.AioRpcError(grpc.StatusCode.RESOURCE_EXHAUSTED, None, None, "it is out of memory")

    desk = make_desk(1)
    for dim in (1, 2):
        await desk.open_table(f"first-{dim}", dim=dim)
    desk.PrepareTable = refuse
    with pytest.raises(
        ResourceExhaustedError, match=r"server s0 .* cannot hold table .*: it is out of memory"
    ):
        for number in range(preparation.TABLES_PER_CHECK):
            await desk.open_table(f"t{number}", dim=1)
    for dim in (1, 2, 3):
        with pytest.raises(ResourceExhaustedError):
            await desk.open_table("late", dim=dim)
    await desk.open_table("first-1")
    del desk.PrepareTable
    await desk.open_table("late", dim=1)


async def test_an_older_server_gets_whole_views_and_so_does_one_far_behind(make_desk, monkeypatch):
    monkeypatch.setattr(feeds, "KEPT_BYTES", 1000)
    desk = make_desk(2)
    older, present = register(desk, "s0", takes_changes=False), register(desk, "s1")
    await settle()
    await desk.open_session()
    await settle()
    assert older[-1].view == desk.view and not present[-1].HasField("view")
    for _ in range(10):
        desk.cluster.clients.open(pb.OpenSessionRequest(), 0)
        desk.state.publish()
    await settle()
    assert older[-1].view == present[-1].view == desk.view
