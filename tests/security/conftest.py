import contextlib
import os
import tempfile
from unittest import mock

import pytest

import psrpc
from tests.security.certificates import Authority
from tests.security.guarded import READ_TOKEN, TOKEN, Guarded


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="session")
def stranger(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("stranger"))


@contextlib.contextmanager
def guarded(variables, folder, *flags):
    """All three services, with every row on both servers, logging all that they can into a file."""
    with tempfile.NamedTemporaryFile() as log, contextlib.ExitStack() as stack:
        stderr = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            with mock.patch.dict(os.environ, variables | {"PS_VERBOSE": "2"}):
                cluster = psrpc.LocalCluster(
                    2,
                    2,
                    workers=1,
                    scheduler_args=[f"--checkpoint-dir={folder}/checkpoints", *flags],
                    server_args=flags,
                    worker_args=[f"--data-root={folder}", *flags],
                )
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
        yield Guarded(stack.enter_context(cluster), variables, folder, log.name)


@pytest.fixture(scope="package")
def with_token(tmp_path_factory):
    folder, file = tmp_path_factory.mktemp("token"), tmp_path_factory.mktemp("read") / "token"
    file.write_text(READ_TOKEN)
    with guarded({"PSRPC_TOKEN": TOKEN}, folder, f"--read-token-file={file}") as cluster:
        yield cluster


@pytest.fixture(scope="package")
def with_mutual_tls(tmp_path_factory, authority):
    variables = authority.trusted | authority.issue() | {"PSRPC_TLS_MUTUAL": "1"}
    with guarded(variables, tmp_path_factory.mktemp("tls")) as cluster:
        yield cluster
