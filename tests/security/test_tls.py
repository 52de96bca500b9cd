import os
import sys
from pathlib import Path
from unittest import mock

import grpc
import psutil
import pytest

import psrpc
from tests.security.guarded import SERVICES, call, security

HEALTH = "/grpc.health.v1.Health/Check"


@pytest.fixture
def callers(authority, stranger):
    """Settings that mutual TLS must refuse, by what the refusal says."""
    return [
        ("uses TLS", {}),
        ("asks for a certificate", authority.trusted),
        ("refused this process's certificate", authority.trusted | stranger.issue()),
        ("refused this process's certificate", authority.trusted | authority.issue(expired=True)),
        ("check the CA", stranger.trusted | authority.issue()),
        ("check the CA", authority.trusted | authority.issue() | {"PSRPC_TLS_SERVER_NAME": "other.test"}),
    ]


def test_all_traffic_between_services_works_and_none_is_in_the_clear(with_mutual_tls, name):
    with with_mutual_tls.connect() as ps:
        table = ps.table(name)
        table.push(range(100), [1] * 100)
        assert (
            with_mutual_tls.call(
                "Server", "Push", table=name, keys=range(100), values={"float32": [1] * 100}
            )[0]
            is grpc.StatusCode.OK
        )
        assert psrpc.read_checkpoint(ps.checkpoint(name))[name].values.sum() == 200
    assert [server.rows for server in with_mutual_tls.status().servers] == [100, 100]
    with (
        mock.patch.dict(os.environ, with_mutual_tls.variables),
        pytest.raises(psrpc.Error, match=r"worker-0.*no handler"),
    ):
        psrpc.commands.send("absent", to="workers", scheduler=with_mutual_tls.cluster.address)
    log = with_mutual_tls.log.read_text()
    assert "opened a grpc lane to server" in log
    assert "shm lane" not in log and "tcp lane" not in log
    assert Path(with_mutual_tls.variables["PSRPC_TLS_KEY"]).read_text().splitlines()[1] not in log


@pytest.mark.parametrize("service", SERVICES)
def test_every_service_refuses_other_callers(with_mutual_tls, callers, service):
    address = with_mutual_tls.addresses[service]
    assert call(address, with_mutual_tls.security, HEALTH)[0] is grpc.StatusCode.OK
    for _, variables in callers:
        assert call(address, security(variables), HEALTH)[0] is grpc.StatusCode.UNAVAILABLE


def test_a_client_is_told_why_it_was_refused(with_mutual_tls, callers):
    for cause, variables in callers:
        with mock.patch.dict(os.environ, variables), pytest.raises(psrpc.PermissionDeniedError, match=cause):
            psrpc.connect(with_mutual_tls.cluster.address, timeout_s=10)


def test_a_client_with_tls_does_not_fall_back(with_token, authority):
    with (
        mock.patch.dict(os.environ, authority.trusted),
        pytest.raises(psrpc.PermissionDeniedError, match="does not use TLS"),
    ):
        with_token.connect(timeout_s=10)


def test_both_ends_refuse_shared_memory(with_mutual_tls):
    with pytest.raises(psrpc.InvalidArgumentError, match="cannot use TLS"):
        with_mutual_tls.connect(transport="shm")
    status, details = with_mutual_tls.call("Server", "OpenLane", lane="shm")
    assert status is grpc.StatusCode.INVALID_ARGUMENT
    assert "cannot use TLS" in details
    for server in with_mutual_tls.cluster.servers.values():
        sockets = psutil.Process(server.pid).net_connections("all")
        assert sum(s.status == psutil.CONN_LISTEN or "psrpc" in str(s.laddr) for s in sockets) == 1


@pytest.mark.slow
@pytest.mark.parametrize("role", ["server", "worker"])
def test_a_service_with_no_tls_does_not_wait_for_ever(with_mutual_tls, run_psrpc, role):
    result = run_psrpc(role, "--scheduler", with_mutual_tls.cluster.address)
    assert result.returncode == 1
    assert "uses TLS" in result.stderr


@pytest.mark.slow
def test_launch_with_tls_a_token_and_one_name_for_all(run_psrpc, authority):
    identity = authority.issue("cluster.test")
    variables = authority.trusted | identity | {"PSRPC_TLS_SERVER_NAME": "cluster.test"}
    flags = [f"--{variable[6:].lower().replace('_', '-')}={value}" for variable, value in variables.items()]
    source = (
        "import os, psrpc; del os.environ['PSRPC_TLS_CERT'], os.environ['PSRPC_TLS_KEY'];"
        "print(psrpc.connect().table('t').push_pull([1], [3]).item()); psrpc.connect(token='wrong')"
    )
    result = run_psrpc("launch", *flags, "--replicas=2", "--", sys.executable, "-c", source)
    assert result.stdout == "[worker-0] 3.0\n"
    assert "token is missing or wrong" in result.stderr


def test_bad_files_and_half_settings_are_refused(authority, tmp_path):
    (tmp_path / "text").write_text("not PEM")
    one, other = authority.issue(), authority.issue()
    for cause, variables in [
        ("go together", {"PSRPC_TLS_CERT": one["PSRPC_TLS_CERT"]}),
        ("fits the certificate", one | {"PSRPC_TLS_KEY": other["PSRPC_TLS_KEY"]}),
        ("PEM files", {"PSRPC_TLS_CA": str(tmp_path / "text")}),
        ("cannot read PSRPC_TLS_CA", {"PSRPC_TLS_CA": str(tmp_path / "absent")}),
        ("mutual TLS needs", one | {"PSRPC_TLS_MUTUAL": "1"}),
        ("must be 1 or 0", {"PSRPC_TLS_MUTUAL": "please"}),
        ("does not turn TLS on", {"PSRPC_TLS_SERVER_NAME": "a"}),
        ("to listen with TLS", authority.trusted),
    ]:
        with pytest.raises(psrpc.InvalidArgumentError, match=cause):
            security(variables).server_credentials()


def test_a_key_given_in_place_of_its_path_is_not_shown(authority):
    identity = authority.issue()
    key = Path(identity["PSRPC_TLS_KEY"]).read_text()
    with pytest.raises(psrpc.InvalidArgumentError, match="path of a file") as refusal:
        security(identity | {"PSRPC_TLS_KEY": key})
    assert key.splitlines()[1] not in str(refusal.value)
