"""How a server reads the scheduler's stream."""

import asyncio
from types import SimpleNamespace

import grpc
import pytest

from psrpc.server import views
from psrpc.v1.common_pb2 import Session, View
from psrpc.v1.scheduler_pb2 import RegisterServerResponse, ViewChange


def opened(session):
    return RegisterServerResponse(changes=[ViewChange(version=session, sessions=[Session(id=session)])])


def test_changes_are_passed_on_unless_a_whole_view_came_between():
    first = View(version=1)
    view, changes = views.catch_up(first, [opened(2), opened(3)])
    assert ([session.id for session in view.sessions], len(changes), first.version) == ([2, 3], 2, 1)
    whole = RegisterServerResponse(view=View(version=5, sessions=[Session(id=5)]))
    view, changes = views.catch_up(view, [opened(4), whole, opened(6)])
    assert ([session.id for session in view.sessions], changes) == ([5, 6], [])


@pytest.mark.parametrize(("work_s", "expected"), [(0, [[1], [2], [3]]), (30, [[1], [2, 3]])])
async def test_slow_work_gathers_a_batch_and_a_broken_stream_loses_none_of_it(monkeypatch, work_s, expected):
    now_s, waiting, batches = 0, [1, 2, 3], []

    async def read():
        await asyncio.sleep(0)
        if not waiting:
            raise grpc.RpcError
        return waiting.pop(0)

    monkeypatch.setattr(views, "time", SimpleNamespace(monotonic=lambda: now_s))
    monkeypatch.setattr(views, "MAX_GATHER_S", 60)
    with pytest.raises(grpc.RpcError):
        async for batch in views.in_batches(SimpleNamespace(read=read, cancel=lambda: None)):
            batches.append(batch)
            now_s += work_s
    assert batches == expected
