"""Listening beyond loopback needs a token, mutual TLS or --insecure."""

import pytest

import psrpc
from psrpc.transport.grpc.serving import check_address
from psrpc.transport.security import Security
from tests.security.guarded import security


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0", "192.0.2.1"])
def test_the_rule(authority, host):
    tls = authority.trusted | authority.issue()
    for variables in ({}, tls, {"PSRPC_INSECURE": "0"}, {"PSRPC_TOKEN": ""}):
        with pytest.raises(psrpc.InvalidArgumentError, match="--insecure"):
            check_address(host, 0, security(variables), "--listen")
    for variables in ({"PSRPC_TOKEN": "t"}, tls | {"PSRPC_TLS_MUTUAL": "1"}, {"PSRPC_INSECURE": "1"}):
        check_address(host, 0, security(variables), "--listen")  # With port 0 it binds nothing.


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.8.8", "::1", "localhost"])
def test_loopback_needs_nothing(host):
    check_address(host, 0, Security(), "--listen")


@pytest.mark.parametrize(
    "role", ["scheduler", *(pytest.param(role, marks=pytest.mark.slow) for role in ("server", "worker"))]
)
def test_each_service_follows_the_rule(run_psrpc, with_token, role):
    # No machine has this address, so nothing is exposed even if the rule fails.
    result = run_psrpc(role, "--listen=192.0.2.1:0", env={"PSRPC_SCHEDULER": with_token.cluster.address})
    assert result.returncode == 1
    assert "can be reached from other machines" in result.stderr
    assert len(result.stderr.splitlines()) == 1
