"""How the scheduler lines up saves and restores."""

import asyncio

import pytest

from psrpc.errors import InvalidArgumentError, ResourceExhaustedError
from psrpc.scheduler import checkpoints
from psrpc.scheduler.checkpoints import Checkpoints, CheckpointSettings
from psrpc.scheduler.state import State
from psrpc.spec import TableSpec
from psrpc.transport.security import Security
from tests.protocol.rig import make_cluster


@pytest.fixture
def state():
    cluster = make_cluster("ab")
    cluster.open_table(TableSpec("t").to_proto())
    return State(cluster, None, Security())


@pytest.fixture
def queue(state, tmp_path):
    return Checkpoints(state, CheckpointSettings(str(tmp_path)))


@pytest.fixture
def runs(monkeypatch):
    """The names of the checkpoints saved or restored, with no server asked."""
    names = []

    async def run(self):
        names.append(self._folder.name)

    monkeypatch.setattr(checkpoints.Save, "run", run)
    monkeypatch.setattr(checkpoints.Restore, "run", run)
    return names


async def test_callers_share_a_save_that_has_yet_to_begin(queue, runs, tmp_path):
    paths = await asyncio.gather(*(queue.save(name) for name in "ab" * 100))
    assert paths[:2] == [str(tmp_path / "a"), str(tmp_path / "b")]
    await queue.save("a")
    assert runs == ["a", "b", "a"]


async def test_the_queue_is_bounded(queue, runs):
    *_, last = await asyncio.gather(*(queue.save(f"n{n}") for n in range(65)), return_exceptions=True)
    assert isinstance(last, ResourceExhaustedError)
    assert len(runs) == 64


async def test_a_save_outlives_its_caller(queue, runs):
    caller = asyncio.create_task(queue.save("a"))
    await asyncio.sleep(0)
    caller.cancel()
    await queue.save("b")
    assert runs == ["a", "b"]


async def test_servers_that_stop_together_get_one_last_checkpoint(queue, runs, state):
    for name in "ab":
        state.cluster.servers.drain(name, True, 0)
    await asyncio.gather(queue.save_last(), queue.save_last())
    await queue.save_last()
    assert len(runs) == 1


async def test_a_restore_that_is_under_way_is_not_done_again(queue, runs, state, tmp_path):
    state.view.restoring = str(tmp_path / "a")
    retry = asyncio.create_task(queue.restore("a"))
    await asyncio.sleep(0)
    state.view.restoring = ""
    assert (await retry, runs) == (str(tmp_path / "a"), [])
    await queue.restore("a")
    assert runs == ["a"]


async def test_saving_needs_a_folder(state):
    with pytest.raises(InvalidArgumentError, match="--checkpoint-dir"):
        await Checkpoints(state, CheckpointSettings()).save("a")
