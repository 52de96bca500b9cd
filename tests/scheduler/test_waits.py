"""A scheduler that is waiting says for what, before its caller's deadline."""

import asyncio
import socket

import pytest

from psrpc.errors import DeadlineError
from psrpc.protocol.cluster.state import Cluster
from psrpc.scheduler import servers
from psrpc.v1 import common_pb2
from psrpc.v1 import scheduler_pb2 as pb
from psrpc.v1.command_pb2 import SendCommandRequest
from psrpc.v1.server_pb2_grpc import ServerStub
from tests.protocol.rig import TIMEOUT_S, make_cluster
from tests.scheduler.desk import Desk, settle

SOON_S = 0.01


async def test_for_the_first_servers():
    desk = Desk(Cluster(common_pb2.View(shards=16, replicas=1), 2, TIMEOUT_S, 0))
    with pytest.raises(DeadlineError, match=r"0 of the first 2 servers.*compiling.*raise timeout_s"):
        await desk.open_table("t", timeout_s=SOON_S)


async def test_for_a_server_to_compile():
    desk = Desk()
    desk.may_compile.clear()
    with pytest.raises(DeadlineError, match=r"server a \(a:1\) to compile for table 't'.*raise timeout_s"):
        await desk.open_table("t", timeout_s=0.3)
    desk.may_compile.set()
    await desk.open_table("t")
    assert desk.counts["preparations"] == 1


@pytest.mark.parametrize(
    ("method", "request_"), [("OpenSession", pb.OpenSessionRequest()), ("DropTable", pb.DropTableRequest())]
)
async def test_for_a_restore(method, request_):
    desk = Desk()
    desk.cluster.clear("/saved/best", 0)
    with pytest.raises(DeadlineError, match="/saved/best is being restored"):
        await desk.call(method, request_, timeout_s=SOON_S)


async def test_for_ranks():
    desk = Desk()
    opened = await desk.open_session(workers=3, rank=1)
    with pytest.raises(DeadlineError, match=r"ranks.*\[0, 2\]"):
        request = pb.BarrierRequest(session=opened.session, generation=opened.generation)
        await desk.call("Barrier", request, timeout_s=SOON_S)


async def test_for_shards_to_move():
    desk = Desk(make_cluster("ab"))
    await desk.open_table("t")
    with pytest.raises(DeadlineError, match="the shards of a to move"):
        await desk.call("Drain", pb.DrainRequest(name="a"), timeout_s=SOON_S)


async def stop_a_beside_silent_b(desk):
    await desk.open_table("t")
    stopping = asyncio.create_task(desk.call("Drain", pb.DrainRequest(name="a", stopping=True)))
    await settle()
    desk.cluster.servers.heartbeat("a", [], TIMEOUT_S)
    desk.cluster.servers.tick(TIMEOUT_S + 1)
    desk.state.publish()
    await settle()
    assert not desk.cluster.servers.eligible()
    return stopping


async def test_a_stopping_server_keeps_its_rows_for_one_that_is_silent_for_a_moment():
    desk = Desk(make_cluster("ab"))
    stopping, now_s = await stop_a_beside_silent_b(desk), TIMEOUT_S + 1
    assert not stopping.done()
    for tenth in range(20):
        for name in "ba":
            moves = [chain for chain in desk.view.chains if chain.since]
            desk.cluster.servers.heartbeat(name, moves, now_s + tenth / 10)
        desk.cluster.servers.tick(now_s + tenth / 10)
        desk.state.publish()
        await settle()
    await stopping
    assert not desk.cluster.servers.holds_shards(desk.cluster.servers.find("a").id)


async def test_but_not_for_ever(monkeypatch):
    monkeypatch.setattr(servers, "RETURN_S", SOON_S)
    desk = Desk(make_cluster("ab"))
    await (await stop_a_beside_silent_b(desk))
    assert desk.cluster.servers.holds_shards(desk.cluster.servers.find("a").id)


async def test_status_and_commands_answer_when_a_server_leaves_during_their_call():
    desk = Desk()
    with socket.create_server(("127.0.0.1", 0)) as mute:
        channel = desk.state.open_channel(f"127.0.0.1:{mute.getsockname()[1]}")
        desk.state.stub = lambda _: ServerStub(channel)
        status = asyncio.create_task(desk.call("GetStatus", pb.GetStatusRequest()))
        command = asyncio.create_task(desk.call("SendCommand", SendCommandRequest(name="any", to="servers")))
        await settle()
        await channel.close()
    assert (await status).servers and not any(server.HasField("rows") for server in (await status).servers)
    assert {reply.error.rpartition(": ")[2] for reply in (await command).replies} == {
        "it cannot be reached (it has left the cluster)"
    }
