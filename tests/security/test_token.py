import contextlib
import socket
import sys

import grpc
import psutil
import pytest

import psrpc
from psrpc.transport.grpc.channels import open_blocking_channel
from psrpc.transport.listener import DirectListener
from psrpc.transport.security import Security
from psrpc.transport.socket import setup
from psrpc.v1 import server_pb2, server_pb2_grpc
from tests.security.guarded import SERVICES, TOKEN, call, path_of, security

REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"


@pytest.mark.parametrize("token", [None, "wrong", TOKEN[:-1], TOKEN + "x"])
@pytest.mark.parametrize("service", SERVICES)
def test_every_method_but_health_needs_the_token(with_token, service, token):
    address = with_token.addresses[service]
    for path in [*map(path_of, SERVICES[service].methods), REFLECTION]:
        assert call(address, Security(token), path)[0] is grpc.StatusCode.UNAUTHENTICATED, path
    assert call(address, Security(token), "/grpc.health.v1.Health/Check")[0] is grpc.StatusCode.OK


def test_each_lane_works_with_the_token_and_not_without(with_token, lane, name):
    with pytest.raises(psrpc.PermissionDeniedError, match="PSRPC_TOKEN"):
        psrpc.connect(with_token.cluster.address, transport=lane)
    with psrpc.connect(with_token.cluster.address, transport=lane, token=TOKEN) as ps:
        assert ps.table(name).push_pull(range(50), [1] * 50).sum() == 50


@pytest.mark.parametrize("kind", ["tcp", "shm"] if sys.platform == "linux" else ["tcp"])
def test_a_direct_lane_admits_one_connection_for_each_ticket(with_token, kind):
    with contextlib.closing(
        open_blocking_channel(with_token.addresses["Server"], with_token.security)
    ) as channel:
        offer = server_pb2_grpc.ServerStub(channel).OpenLane(
            server_pb2.OpenLaneRequest(lane=kind), timeout=30
        )

    def is_admitted(ticket):
        with socket.socket(socket.AF_UNIX if offer.socket else socket.AF_INET) as connection:
            connection.settimeout(30)
            connection.connect(f"\0{offer.socket}" if offer.socket else ("127.0.0.1", offer.port))
            connection.sendall(ticket)
            return bool(connection.recv(8))

    assert [is_admitted(ticket) for ticket in (bytes(32), offer.ticket, offer.ticket)] == [False, True, False]


async def test_a_ticket_expires(monkeypatch):
    listener = DirectListener("127.0.0.1", {}, Security(), serve=None)
    with monkeypatch.context() as patch:
        patch.setattr("psrpc.transport.listener.TICKET_S", -1)
        offer = listener.offer("tcp")
    try:
        with pytest.raises(ConnectionResetError):
            await setup.dial("127.0.0.1", offer, Security(), None)
    finally:
        await listener.close()


@pytest.mark.parametrize(
    "role",
    [
        pytest.param("server", marks=pytest.mark.slow),
        "status",
        pytest.param("worker", marks=pytest.mark.slow),
    ],
)
def test_a_command_with_the_wrong_token_says_so_and_hides_it(with_token, run_psrpc, role):
    variables = {"PSRPC_TOKEN": "the-wrong-one", "PS_VERBOSE": "2"}
    result = run_psrpc(role, "--scheduler", with_token.cluster.address, env=variables)
    assert result.returncode == 1
    assert "token is missing or wrong" in result.stderr
    assert "the-wrong-one" not in result.stderr + with_token.log.read_text()


def test_the_token_is_in_no_log_command_line_status_or_checkpoint(with_token, name):
    with with_token.connect() as ps:
        ps.table(name).push([1], [1])
        ps.checkpoint(name)
    log = with_token.log.read_text()
    assert "received batch" in log
    lines = [psutil.Process(process.pid).cmdline() for process in with_token.processes]
    files = [path.read_bytes() for path in with_token.folder.rglob("*") if path.is_file()]
    assert TOKEN not in str([log, lines, files, with_token.status(), with_token.security])


def test_a_token_file_may_have_a_mark_and_a_line_end(tmp_path):
    (tmp_path / "token").write_text("\ufeffsecret\r\n")
    assert security({"PSRPC_TOKEN_FILE": str(tmp_path / "token")}).token == "secret"


@pytest.mark.parametrize(
    "variables", [{"PSRPC_TOKEN": "secret\nsecret"}, {"PSRPC_TOKEN": " "}, {"PSRPC_TOKEN_FILE": "secret"}]
)
def test_a_bad_token_is_refused_and_not_shown(variables):
    with pytest.raises(psrpc.InvalidArgumentError) as refusal:
        security(variables)
    assert "secret" not in str(refusal.value)


def test_an_empty_token_file_does_not_turn_the_token_off(tmp_path):
    (tmp_path / "token").write_text("\ufeff")
    with pytest.raises(psrpc.InvalidArgumentError):
        security({"PSRPC_TOKEN_FILE": str(tmp_path / "token")})
