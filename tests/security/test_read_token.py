import contextlib
import os
from unittest import mock

import grpc
import numpy as np
import pytest
from google.protobuf.message_factory import GetMessageClass

import psrpc
from psrpc.client.driver import Driver
from psrpc.protocol.client.call import Call
from psrpc.protocol.client.steps import Write
from psrpc.protocol.wire.operation import PUSH
from psrpc.runtime import loop
from psrpc.transport.grpc.channels import open_blocking_channel
from psrpc.transport.grpc.serving import listen
from psrpc.transport.security import Security
from psrpc.transport.settings import Settings
from psrpc.v1 import scheduler_pb2 as pb
from psrpc.v1.scheduler_pb2_grpc import SchedulerStub
from tests.security.guarded import READ_TOKEN, SERVICES, TOKEN, call, path_of, security

READER, DENIED = Security(READ_TOKEN), grpc.StatusCode.PERMISSION_DENIED
OPEN = {
    "Scheduler": {"OpenSession", "WatchSession", "RenewSession", "CloseSession"}
    | {"OpenTable", "FindTables", "GetStatus", "WatchLeader"},
    "Server": {"Exchange", "OpenLane", "Pull"},
    "Worker": set(),
}


def as_reader(cluster, service, method, /, **fields):
    method = SERVICES[service].methods_by_name[method]
    request = GetMessageClass(method.input_type)(**fields).SerializeToString()
    return call(cluster.addresses[service], READER, path_of(method), request)


@pytest.mark.parametrize("service", SERVICES)
def test_every_method_is_closed_unless_it_is_listed_here(with_token, service):
    answers = {
        method.name: as_reader(with_token, service, method.name) for method in SERVICES[service].methods
    }
    assert {name for name, (code, _) in answers.items() if code is not DENIED} == OPEN[service]
    assert grpc.StatusCode.UNAUTHENTICATED not in [code for code, _ in answers.values()]


def test_it_reads_on_each_lane_and_cannot_write_there_in_a_writers_name(with_token, lane, name):
    with with_token.connect() as ps, with_token.connect(token=READ_TOKEN, transport=lane) as reader:
        (table := ps.table(name)).push(range(50), [1] * 50)
        served = reader.open_table(name)
        assert served.size() == 50 == sum(rows.sum() for _, rows in served.items())
        with pytest.raises(psrpc.PermissionDeniedError, match="read-only"):
            served.push([1], [1])

        async def push():  # With a session that does not know that it only reads.
            driver = Driver(ps._driver.session.id, lane, 30, READER, Settings.from_environment())
            driver.set_view(ps._driver.session.view)
            target, ones = driver.session.adopt(table._table.id, table._spec), np.ones((50, 1), np.float32)
            try:
                for _ in range(3):  # Past the writer's own sequence.
                    step = Write(target.id, PUSH, np.arange(50, dtype=np.uint64), ones, ones.dtype)
                    with pytest.raises(psrpc.PermissionDeniedError):
                        await driver.perform(Call([target], [step]))
            finally:
                await driver.dialer.close()

        loop.run(push())
        assert table.push_pull(range(50), [1] * 50).sum() == 100 == served.pull(range(50)).sum()


def test_it_cannot_act_for_a_writer(with_token, name):
    with with_token.connect(workers=1, group=name) as ps:
        session = ps._driver.session.id
        with with_token.connect() as outsider:
            outsider.table(name, consistency="sync")
        for method in ("WatchSession", "RenewSession", "CloseSession"):
            assert as_reader(with_token, "Scheduler", method, session=session)[0] is DENIED
        for asked in ({"workers": 2}, {"restorer": True}):
            assert as_reader(with_token, "Scheduler", "OpenSession", **asked)[0] is DENIED
        assert (
            as_reader(with_token, "Scheduler", "OpenTable", spec={"name": name + "2"}, session=session)[0]
            is DENIED
        )
        assert as_reader(with_token, "Server", "Pull", table=name, keys=[1])[0] is grpc.StatusCode.OK
        with contextlib.closing(open_blocking_channel(with_token.cluster.address, READER)) as channel:
            stub = SchedulerStub(channel)
            assert not stub.OpenTable(pb.OpenTableRequest(spec={"name": name}, session=session)).table.group
            assert not stub.FindTables(pb.FindTablesRequest(names=[name], session=session)).tables[0].group
        table = ps.open_table(name)
        assert (
            as_reader(with_token, "Server", "Pull", table=name, session=session, clock={"step": 9})[0]
            is DENIED
        )
        assert table.push_pull([1], [1]).item() == 1


@pytest.mark.parametrize("variable", ["PSRPC_READ_TOKEN", "PSRPC_READ_TOKEN_FILE", "PSRPC_TOKEN"])
def test_a_client_that_has_only_the_read_token_is_a_reader_even_under_a_launcher(
    with_token, variable, tmp_path
):
    (file := tmp_path / "token").write_text(READ_TOKEN + "\n")
    variables = {
        variable: str(file) if variable.endswith("FILE") else READ_TOKEN,
        "RANK": "0",
        "WORLD_SIZE": "2",
    }
    with mock.patch.dict(os.environ, variables), psrpc.connect(with_token.cluster.address) as ps:
        assert ps.rank is None
        with pytest.raises(psrpc.PermissionDeniedError, match="cannot create"):
            ps.table("absent")
        with pytest.raises(psrpc.PermissionDeniedError, match="no rank"):
            psrpc.connect(with_token.cluster.address, rank=0, workers=2)
    assert READ_TOKEN not in with_token.log.read_text() + repr(security(variables))


@pytest.mark.parametrize("token", [None, TOKEN])
async def test_a_service_refuses_a_read_token_that_would_write(token):
    with pytest.raises(psrpc.InvalidArgumentError, match="would let its holders write"):
        async with listen("127.0.0.1:0", Security(token, read_token=TOKEN), None, "", None):
            pass
