"""What a scheduler lets readers do, and what it does as a follower."""

import asyncio

import pytest

from psrpc.errors import DeadlineError, InvalidArgumentError, PermissionDeniedError
from psrpc.v1 import checkpoint_pb2, common_pb2, job_pb2
from psrpc.v1 import scheduler_pb2 as pb
from tests.scheduler.desk import Context, Desk, settle

CHANGES = {
    "DropTable": pb.DropTableRequest(name="t"),
    "SaveCheckpoint": checkpoint_pb2.SaveCheckpointRequest(name="c"),
    "Save": None,
    "RestoreCheckpoint": checkpoint_pb2.RestoreCheckpointRequest(path="c"),
    "Restore": checkpoint_pb2.RestoreRequest(path="c"),
}


def find(desk, *names, timeout_s=None, **options):
    return desk.call("FindTables", pb.FindTablesRequest(names=names, **options), timeout_s=timeout_s)


@pytest.mark.parametrize("is_follower", [False, True])
async def test_readers_and_followers_change_nothing(is_follower):
    desk = Desk()
    await desk.open_table("t")
    session = (await desk.open_session(read_only=not is_follower)).session
    desk.view.following = "folder" * is_follower
    version, text = desk.view.version, "follower" if is_follower else "read-only"
    for method, request in CHANGES.items():
        with pytest.raises(PermissionDeniedError, match=text):
            await desk.call(method, request, desk.now(session))
    with pytest.raises(PermissionDeniedError, match=text):
        await desk.servicer.Train(job_pb2.TrainRequest(), Context(desk.now(session)))
    with pytest.raises(PermissionDeniedError, match=f"{text}.* no table 'tt'; the tables are 't'"):
        await desk.open_table("tt", session)
    with pytest.raises(InvalidArgumentError, match="dim=1"):
        await desk.open_table("t", session, dim=2)
    assert (await desk.open_table("t", session)).table.spec.name == "t"
    assert desk.view.version == version


async def test_a_follower_ignores_the_options_for_training():
    desk = Desk()
    await desk.open_table("t", dim=2)
    options = {
        "optimizer": {"name": "sgd"},
        "consistency": "sync",
        "reduce": "mean",
        "codec": "x",
        "max_rows": 5,
    }
    desk.view.following = "folder"
    assert not (await desk.open_table("t", dim=2, **options)).table.spec.HasField("optimizer")
    with pytest.raises(InvalidArgumentError, match="storage"):
        await desk.open_table("t", storage="float16")


async def test_a_follower_admits_clients_at_once_and_opens_tables_once_loaded():
    desk = Desk()
    desk.view.following = "/saved"
    desk.cluster.clear("/saved/first", 0)
    await desk.open_session()
    with pytest.raises(DeadlineError, match="first checkpoint from /saved"):
        await find(desk, "t", timeout_s=0.01)
    desk.cluster.end_restore()
    (table,) = desk.cluster.begin_restore([common_pb2.TableSpec(name="t")], "")
    with pytest.raises(DeadlineError, match="follower to load table 't'"):
        await find(desk, "t", timeout_s=0.01)
    assert len((await find(desk, "t", "absent", missing_ok=True)).tables) == 1
    finding = asyncio.create_task(find(desk, "t"))
    await settle()
    desk.cluster.end_restore()
    desk.state.publish()
    assert (await finding).tables[0].id == table.id


async def test_a_missing_table_is_answered_with_the_nearest_names():
    desk = Desk()
    with pytest.raises(InvalidArgumentError, match="no table 'uesrs', nor any other"):
        await find(desk, "uesrs")
    await desk.open_table("history", max_length=4)
    for name in ("history/from-0", "users", *(f"a{number}" for number in range(30))):
        await desk.open_table(name)
    with pytest.raises(InvalidArgumentError, match=r"tables are 'users', 'history', 'a0', .* and 12 more$"):
        await find(desk, "uesrs")
    assert len(desk.view.tables) == 33


async def test_finding_a_sync_table_claims_it_for_a_workers_group():
    desk = Desk()
    await desk.open_table("t", consistency="sync")
    worker = await desk.open_session(workers=1)
    assert not (await find(desk, "t")).tables[0].group
    assert (await find(desk, "t", session=worker.session)).tables[0].group == worker.group
