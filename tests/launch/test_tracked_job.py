"""When the cluster of a tracker's job ends, decided with no processes."""

import asyncio

import pytest

from psrpc.runtime import loop
from psrpc.scheduler import ephemeral
from psrpc.v1 import scheduler_pb2 as pb
from tests.scheduler.desk import Desk, settle

FINISHED, UNCLOSED, FAILED = pb.ENDING_UNSPECIFIED, pb.ENDING_UNCLOSED, pb.ENDING_FAILED


class Tracker:
    def __init__(self):
        self.desk = Desk()
        self.job = ephemeral.TrackedJob(self.desk.state, "default")
        self.following = asyncio.create_task(self.job.follow())

    async def start(self):
        opened = await self.desk.open_session(workers=2)
        await settle()
        return opened

    async def end(self, worker, ending):
        await self.desk.call("CloseSession", pb.CloseSessionRequest(session=worker.session, ending=ending))
        await settle()

    async def run(self, *endings):
        workers = [await self.start() for _ in endings]
        for worker, ending in zip(workers, endings, strict=True):
            await self.end(worker, ending)


@pytest.fixture
async def tracker():
    yield (made := Tracker())
    await loop.cancel(made.following)


async def test_it_ends_at_once_when_all_have_finished(tracker):
    await tracker.run(FINISHED, FINISHED)
    assert tracker.following.done()
    assert not tracker.job.has_failed(True)


@pytest.mark.parametrize(("ending", "has_failed"), [(UNCLOSED, False), (FAILED, True)])
async def test_it_ends_when_no_retry_comes(tracker, monkeypatch, ending, has_failed):
    monkeypatch.setattr(ephemeral, "RETRY_S", 0)
    await tracker.run(FINISHED, ending)
    await tracker.following
    assert tracker.job.has_failed(True) == tracker.job.has_failed(False) == has_failed


async def test_periodic_saves_go_on_while_others_work(tracker):
    first, _ = await tracker.start(), await tracker.start()
    await tracker.end(first, FAILED)
    assert (tracker.job.has_failed(True), tracker.job.has_failed(False)) == (True, False)


@pytest.mark.parametrize("ending", [UNCLOSED, FAILED])
async def test_a_lone_retry_gets_its_rank_and_waits_for_nobody(tracker, ending):
    await tracker.run(FINISHED, ending)
    assert not tracker.following.done()
    retry = await tracker.start()
    assert retry.rank == 1
    await tracker.desk.call("Barrier", pb.BarrierRequest(session=retry.session, generation=retry.generation))
    await tracker.end(retry, FINISHED)
    assert tracker.following.done()
    assert not tracker.job.has_failed(True)


async def test_a_retry_waits_only_a_while_for_another_that_never_comes(tracker, monkeypatch):
    monkeypatch.setattr(ephemeral, "RETRY_S", 0.5)
    await tracker.run(FAILED, FAILED)
    retry = await tracker.start()
    assert tracker.desk.cluster.clients.barrier(retry.session, retry.generation) is None
    await tracker.desk.call("Barrier", pb.BarrierRequest(session=retry.session, generation=retry.generation))
    await tracker.end(retry, FINISHED)
    await tracker.following
    assert tracker.job.has_failed(True)
