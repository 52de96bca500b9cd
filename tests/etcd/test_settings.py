"""One etcd member: its TLS and passwords, its limits, and moving a SQLite state there."""

import contextlib
import random
import shutil
import subprocess
import time
from functools import partial
from pathlib import Path

import grpc
import pytest
import trustme
from aetcd import rpc

import psrpc
from benchmarks.etcd_cluster import Cluster, Etcd, psrpc_service
from psrpc.protocol.cluster.election import Card, Term, Transaction
from psrpc.protocol.cluster.membership import MAX_SERVERS
from psrpc.protocol.cluster.sessions import MAX_GROUPS, MAX_RANKS, MAX_SERVER_SESSIONS, MAX_SESSIONS
from psrpc.protocol.cluster.state import MAX_TABLES
from psrpc.scheduler import etcd as client
from psrpc.scheduler.checkpoints import CheckpointSettings
from psrpc.scheduler.etcd import EtcdSettings
from psrpc.scheduler.service import SchedulerSettings
from psrpc.scheduler.standby import _shared_flags
from psrpc.spec import TableSpec
from psrpc.transport.grpc.options import MAX_MESSAGE_BYTES
from psrpc.v1 import common_pb2
from psrpc.v1 import scheduler_pb2 as pb
from psrpc.v1.scheduler_pb2_grpc import SchedulerStub
from tests.failure.tools import KEYS, ONES, PATIENCE_S, counts, eventually, kill, values_of

READ = Transaction([("head", "")])


@pytest.fixture(scope="module")
def etcd(shared, tmp_path_factory):
    return Etcd([shared], tmp_path_factory.mktemp("etcd"))


@pytest.fixture(scope="module")
def guarded(shared, tmp_path_factory):
    """Its settings. It needs a certificate, and admits the user psrpc to the keys under /psrpc/."""
    folder, authority = tmp_path_factory.mktemp("guarded"), trustme.CA()
    ca, certificate, key, password = (folder / name for name in ("ca", "certificate", "key", "password"))
    authority.cert_pem.write_to_path(ca)
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(certificate)
    issued.private_key_pem.write_to_path(key)
    password.write_text("pass word\r\n")
    flags = f"--trusted-ca-file={ca}", f"--cert-file={certificate}", f"--key-file={key}", "--client-cert-auth"
    etcd = Etcd([shared], folder, *flags, "--bcrypt-cost=4", scheme="https")
    credentials = grpc.ssl_channel_credentials(*(path.read_bytes() for path in (ca, key, certificate)))
    with grpc.secure_channel(etcd.urls.removeprefix("https://"), credentials) as channel:
        auth, how = rpc.AuthStub(channel), {"timeout": PATIENCE_S, "wait_for_ready": True}
        for user, secret in (("root", "other"), ("psrpc", "pass word")):
            auth.UserAdd(rpc.AuthUserAddRequest(name=user, password=secret), **how)
            auth.RoleAdd(rpc.AuthRoleAddRequest(name=user), **how)
            auth.UserGrantRole(rpc.AuthUserGrantRoleRequest(user=user, role=user), **how)
        keys = rpc.Permission(permType="READWRITE", key=b"/psrpc/", range_end=b"/psrpc0")
        auth.RoleGrantPermission(rpc.AuthRoleGrantPermissionRequest(name="psrpc", perm=keys), **how)
        auth.AuthEnable(rpc.AuthEnableRequest(), **how)
    return etcd, EtcdSettings(etcd.urls, "/psrpc", ca, certificate, key, "psrpc", password)


def transact(settings, wanted=READ, patience_s=PATIENCE_S):
    with contextlib.closing(client.Etcd(settings)) as etcd:
        return etcd.transact(wanted, time.monotonic() + patience_s)


@pytest.mark.parametrize(
    ("urls", "members"),
    [
        ("http://a:1, HTTP://b:2/,", ["a:1", "b:2"]),
        ("a,[::1]:5,a:2379", ["a:2379", "[::1]:5"]),
    ],
)
def test_urls_are_read_as_people_type_them(urls, members):
    assert client._parse(EtcdSettings(urls, "/p")) == (False, members)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"urls": "http://a,https://b"}, "all http or all https"),
        ({"urls": "etcd://a"}, "all http or all https"),
        ({"urls": ","}, "takes URLs such as"),
        ({"urls": "http://me:secret@a"}, "takes no password; give --etcd-user and --etcd-password-file$"),
        ({"urls": "http://a", "ca": Path("ca")}, "need https"),
        ({"urls": "https://a", "ca": Path("absent")}, "TLS files cannot be used"),
        ({"urls": "a", "user": "me"}, "go together"),
        ({"urls": "a", "key": Path("key")}, "go together"),
    ],
)
def test_bad_settings_are_named(options, text):
    with pytest.raises(psrpc.InvalidArgumentError, match=text):
        client.Etcd(EtcdSettings(prefix="/p", **options))


def test_every_flag_that_a_takeover_would_change_is_compared():
    def card(**saves):
        return Card(
            "a:1", _shared_flags(SchedulerSettings("", checkpoints=CheckpointSettings("/c", **saves)))
        )

    found = card(keep=9, incremental=True).differences(card())
    assert list(found) == ["--checkpoint-keep", "--checkpoint-incremental"]


def test_a_token_is_asked_for_again_once_etcd_has_forgotten_it(guarded):
    with contextlib.closing(client.Etcd(guarded[1])) as etcd:
        etcd._token = (("token", "forgotten.1"),)
        written = Transaction([("note", "")], puts={"note": b"x"})
        assert etcd.transact(written, time.monotonic() + PATIENCE_S)["note"].value == b"x"


def test_refusals_name_the_flag(guarded, tmp_path):
    settings = vars(guarded[1])
    (tmp_path / "password").write_text("wrong")
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca")
    for change, text in (
        ({"password_file": tmp_path / "password"}, "authentication failed.*--etcd-password-file"),
        ({"user": None, "password_file": None}, "--etcd-user"),
        ({"prefix": "/other"}, "permission denied.*under /other/"),
        ({"ca": tmp_path / "ca"}, "TLS with etcd at .* failed.*--etcd-ca"),
    ):
        with pytest.raises(psrpc.PermissionDeniedError, match=text):
            transact(EtcdSettings(**settings | change))
    with pytest.raises(psrpc.UnavailableError, match="--etcd-cert"):
        transact(EtcdSettings(**settings | {"certificate": None, "key": None}), patience_s=1)
    with pytest.raises(psrpc.InvalidArgumentError, match="cannot read --etcd-password-file") as refusal:
        transact(EtcdSettings(**settings | {"password_file": Path("the-password-itself")}))
    assert "itself" not in str(refusal.value)


@pytest.mark.slow
def test_a_cluster_with_tls_and_tokens_runs_on_an_etcd_with_tls_and_a_password(guarded, machine, monkeypatch):
    etcd, given = guarded
    for name, value in (("CA", given.ca), ("CERT", given.certificate), ("KEY", given.key), ("MUTUAL", 1)):
        monkeypatch.setenv(f"PSRPC_TLS_{name}", str(value))
    monkeypatch.setenv("PSRPC_TOKEN", "writes")
    monkeypatch.setenv("PSRPC_READ_TOKEN", "reads")
    flags = [f"--etcd={given.urls}", f"--etcd-ca={given.ca}", f"--etcd-cert={given.certificate}"]
    flags += [f"--etcd-key={given.key}", "--etcd-user=psrpc", f"--etcd-password-file={given.password_file}"]
    cluster = Cluster([machine] * 3, [machine], *flags)
    cluster.heal()
    with psrpc.connect(cluster.address) as ps:
        counts(ps).push(KEYS, ONES)
        kill(cluster.leader().process, etcd.members[0].process)
        etcd.members[0].start()
        assert values_of(counts(ps)) == {1}
    cluster.heal()
    credentials = grpc.ssl_channel_credentials(
        *(path.read_bytes() for path in (given.ca, given.key, given.certificate))
    )
    with grpc.secure_channel(cluster.standbys()[0].address, credentials) as channel:
        stub, how = (
            SchedulerStub(channel),
            {"metadata": [("authorization", "Bearer reads")], "timeout": PATIENCE_S},
        )
        assert stub.OpenSession(pb.OpenSessionRequest(), **how).read_only, "the standby lent its own token"


def test_a_state_at_every_stated_limit_fits(etcd, name):
    rng, view = random.Random(0), common_pb2.View(cluster_id=name, shards=4096, replicas=8)
    for _ in range(MAX_SERVERS):
        view.servers.add(name=rng.randbytes(64).hex(), address=rng.randbytes(100).hex(), incarnation="i" * 32)
    for shard in range(4096):
        holders = [rng.getrandbits(30) for _ in range(8)]
        view.chains.add(shards=(1 << shard).to_bytes(512, "little"), servers=holders, target=holders[::-1])
    for number in range(MAX_TABLES):
        view.tables.add(
            id=number, spec=TableSpec(rng.randbytes(64).hex(), optimizer=psrpc.optim.Adam()).to_proto()
        )
    for number in range(2 * MAX_SESSIONS + MAX_SERVER_SESSIONS):
        view.sessions.add(id=2**30 + number, group=2**30, rank=number, lease_s=60, nonce=rng.getrandbits(64))
    for _ in range(MAX_GROUPS):
        view.groups.add(
            name=rng.randbytes(64).hex(), ranks=rng.choices([1, 2, 3, 4], k=MAX_RANKS // MAX_GROUPS)
        )
    assert 2**23 < view.ByteSize() < MAX_MESSAGE_BYTES
    store = Term(partial(transact, EtcdSettings(etcd.urls, name)), 0)
    store.load()
    store.save_whole(view)
    assert store.load() == view


@pytest.mark.slow
def test_a_sqlite_state_moves_to_etcd_under_a_client(etcd, machine, tmp_path, name, run_psrpc):
    state, flags = tmp_path / "state", [f"--etcd={etcd.urls}", f"--etcd-prefix={name}"]
    alone = psrpc_service(machine, "scheduler", f"--state-dir={state}")
    psrpc_service(machine, "server", f"--scheduler={alone.address}")
    with psrpc.connect(alone.address, rank=0, workers=1) as ps:
        counts(ps).push(KEYS, ONES)
        refused = run_psrpc("scheduler", "--listen=127.0.0.1:0", f"--state-dir={state}", *flags)
        assert "another scheduler is using" in refused.stderr
        kill(alone.process)
        stale = shutil.copytree(state, tmp_path / "stale")
        first = machine.start(*alone.process.args, *flags)
        counts(ps).push(KEYS, ONES)
        assert [file.name for file in state.iterdir()] == ["scheduler.sqlite.moved"]
        assert run_psrpc("health", alone.address, "--service=psrpc.v1.Scheduler").returncode == 0
        refused = run_psrpc("scheduler", "--listen=127.0.0.1:0", f"--state-dir={state}")
        assert "has moved to etcd; give --etcd" in refused.stderr
        refused = run_psrpc("scheduler", "--listen=127.0.0.1:0", f"--state-dir={stale}", *flags)
        assert "while a scheduler leads there" in refused.stderr
        cluster = Cluster([machine] * 2, [], *flags)
        eventually(lambda: len(ps._connection._control.schedulers.leadership.schedulers) == 3)
        kill(first)
        ps.barrier()
        assert values_of(counts(ps)) == {2}
        assert cluster.status().healthy


@pytest.mark.slow
def test_a_state_does_not_move_onto_another(etcd, tmp_path, name, run_psrpc):
    Term(partial(transact, EtcdSettings(etcd.urls, name)), 0).save_whole(common_pb2.View(cluster_id="other"))
    state = shutil.copytree(Path(__file__).parents[1] / "fixtures/scheduler-v1", tmp_path / "state")
    flags = "--listen=127.0.0.1:0", f"--state-dir={state}", f"--etcd={etcd.urls}"
    refused = run_psrpc("scheduler", *flags, f"--etcd-prefix={name}")
    assert refused.returncode == 1
    assert "holds another" in refused.stderr
    assert (state / "scheduler.sqlite").exists()


@pytest.mark.slow
def test_a_full_etcd_is_named(machine, tmp_path, run_psrpc):
    etcd = Etcd([machine], tmp_path, "--quota-backend-bytes=1000000")
    scheduler = psrpc_service(machine, "scheduler", f"--etcd={etcd.urls}", stderr=subprocess.DEVNULL)
    psrpc_service(machine, "server", f"--scheduler={scheduler.address}")
    with psrpc.connect(scheduler.address, timeout_s=PATIENCE_S) as ps:
        table = counts(ps)
        with pytest.raises(psrpc.UnavailableError, match="etcd is full"):
            for _ in range(1000):
                transact(EtcdSettings(etcd.urls, "/junk"), Transaction([], puts={"junk": bytes(2**17)}))
        with pytest.raises(psrpc.UnavailableError, match="etcd is full"):
            psrpc.connect(scheduler.address, timeout_s=5)
        assert "--auto-compaction-retention" in run_psrpc("status", f"--scheduler={scheduler.address}").stdout
        table.push(KEYS, ONES)
        assert values_of(table) == {1}
