"""Tokens and certificates that change in their files, with both ends in this process."""

import asyncio
import contextlib
import datetime
import gc
import os
import threading

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

import psrpc
from psrpc.transport import tokens
from psrpc.transport.grpc.channels import open_blocking_channel, open_channel
from psrpc.transport.grpc.serving import listen
from psrpc.transport.lane import LaneRefusedError
from psrpc.transport.security import Security
from psrpc.transport.tokens import GRACE_S, Tokens
from tests.security.guarded import call, run, security
from tests.security.mounts import Mount, identity, trust
from tests.security.test_tcp_lane import Echo

CHECK = health_pb2.HealthCheckRequest()
OLD, NEW = trustme.CA(), trustme.CA()


def serving(settings):
    return listen("127.0.0.1:0", settings, None, "none", lambda *_: None)


def role(service, token):
    try:
        return "reader" if service.is_read_token(Security(token).metadata) else "writer"
    except psrpc.PermissionDeniedError:
        return None


def talk(one, other):
    return one.admit(other.metadata) and other.admit(one.metadata)


def test_a_replaced_token_bridges_the_change_until_its_grace_ends():
    old, fresh = Tokens(("old",)), Tokens(("new",))
    changed = old.renewed(("new",), 0).renewed(("new",), GRACE_S - 1)
    assert talk(changed, old) and talk(changed, fresh) and not talk(old, fresh)
    assert changed.metadata[0] == ("authorization", "Bearer new")
    assert changed.renewed(("new",), GRACE_S) == fresh


@pytest.mark.parametrize("history", [[("old", "new")], [("new",), ("new", "old")]])
def test_a_token_that_leaves_its_successor_behind_is_retired_at_once(history):
    both = Tokens(("old",))
    for given in history:
        both = both.renewed(given, 0)
    assert talk(both, Tokens(("old",))) and talk(both, Tokens(("new",)))
    assert both.renewed(("new",), 1) == Tokens(("new",))


def test_half_a_token_does_not_cost_the_old_one_its_grace():
    assert talk(Tokens(("old",)).renewed(("ne",), 0).renewed(("new",), 1), Tokens(("old",)))


def test_the_most_tokens_of_the_greatest_length_fit_a_call(tmp_path):
    mount = Mount(tmp_path / "mount", {"token": "first"})
    caller = security(mount.variables)
    for one, other in ("ab", "cd", "ef", "gh", "ij"):
        mount.swap({"token": f"{one * 1024}\n{other * 1024}\n"})
        caller.renew()
    assert [value[-1] for _, value in caller.metadata] == list("ijefgh")

    async def statuses():
        async with serving(Security("h" * 1024)) as listener:  # Near its limit, gRPC refuses at random.
            return {(await asyncio.to_thread(call, listener.address, caller, "/a/b"))[0] for _ in range(10)}

    assert run(statuses()) == {grpc.StatusCode.UNIMPLEMENTED}


def test_a_service_hears_when_a_grace_has_ended_even_if_its_file_has_gone(tmp_path, monkeypatch):
    monkeypatch.setattr("psrpc.transport.security.RENEW_S", 0.01)
    monkeypatch.setattr(tokens, "GRACE_S", 0.2)
    mount = Mount(tmp_path / "mount", {"token": "old"})
    service = security(mount.variables)

    async def retire():
        retired = asyncio.Event()
        watching = asyncio.create_task(service.on_each_retirement(retired.set))
        await asyncio.sleep(0)
        mount.swap({"token": "new"})
        service.renew()
        mount.swap({"token": None})
        await retired.wait()
        watching.cancel()

    run(retire())
    assert (role(service, "old"), role(service, "new")) == (None, "writer")


@pytest.mark.parametrize("bad", [None, "", "\ufeff\n", "a\nb\nc", "# a comment\nb", "caf\xe9", "read"])
def test_a_bad_token_file_changes_nothing_and_is_reported_once(tmp_path, caplog, bad):
    mount = Mount(tmp_path / "mount", {"token": "write", "read-token": "read"})
    service = security(mount.variables)
    mount.swap({"token": bad})
    service.renew()
    assert security(mount.variables) is service
    assert [role(service, each) for each in ("write", "read", "b", None)] == ["writer", "reader", None, None]
    assert caplog.text.count("keeping the earlier token") == 1
    mount.swap({"token": "\ufeffwrite\r\n\r\n next \r\n", "read-token": "read\nbrowse"})
    service.renew()
    assert [role(service, each) for each in ("next", "browse")] == ["writer", "reader"]


def test_a_relative_path_is_followed_after_a_change_of_directory(tmp_path, monkeypatch):
    mount = Mount(tmp_path / "mount", {"token": "old"})
    monkeypatch.chdir(mount.folder)
    client = security({"PSRPC_TOKEN_FILE": "token"})
    monkeypatch.chdir(tmp_path)
    mount.swap({"token": "new"})
    client.renew()
    assert client.token == "new"


def test_a_pipe_is_read_once(caplog):
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "w") as file:
            file.write("piped")
        client = security({"PSRPC_TOKEN_FILE": f"/dev/fd/{reader}"})
        client.renew()
    assert client.token == "piped" and "dev/fd" not in caplog.text


def test_the_thread_ends_with_the_settings(tmp_path, monkeypatch):
    monkeypatch.setattr("psrpc.transport.security.RENEW_S", 0.01)
    before = set(threading.enumerate())
    client = security(Mount(tmp_path / "mount", {"token": "any"}).variables)
    (thread,) = [each for each in set(threading.enumerate()) - before if each.name == "psrpc-renewal"]
    del client
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()


def test_tls_files_that_do_not_fit_change_nothing(tmp_path, caplog):
    good, later = trust(OLD) | identity(OLD), trust(OLD, NEW) | identity(NEW)
    mount = Mount(tmp_path / "mount", good)
    service = security(mount.variables)
    first = service.certificates
    halves = [later | {name: text[:-100]} for name, text in later.items()]
    for bad in [later | {"key": good["key"]}, later | {"cert": None}, later | {"ca": ""}, *halves]:
        mount.swap(bad)
        service.renew()
        assert service.certificates is first
    assert "keeping the earlier TLS files" in caplog.text
    mount.swap(later)
    service.renew()
    assert service.certificates.content == tuple(later[name].encode() for name in ("ca", "cert", "key"))


class Ends:
    def __init__(self, folder, **options):
        self.mounts = [Mount(folder / end, trust(OLD) | identity(OLD, **options)) for end in "ab"]
        self.service, self.caller = (security(mount.variables) for mount in self.mounts)

    def renew(self, end, authority):
        self.mounts[end].swap(trust(authority) | identity(authority))
        (self.service, self.caller)[end].renew()


@pytest.mark.parametrize("api", ["asyncio", "blocking", "tcp"])
@pytest.mark.parametrize("authority", [OLD, NEW], ids=["same CA", "new CA"])
def test_both_ends_take_up_certificates_in_place_of_expired_ones(tmp_path, api, authority):
    ends = Ends(tmp_path, not_after=datetime.datetime(2020, 1, 1))

    async def outcomes():
        async with (
            serving(ends.service) as listener,
            contextlib.aclosing(Echo(ends.mounts[0].variables)) as echo,
        ):
            channel = (open_channel if api == "asyncio" else open_blocking_channel)(
                listener.address, ends.caller
            )
            check = health_pb2_grpc.HealthStub(channel).Check

            async def connects():
                try:
                    if api == "tcp":
                        (await echo.dial(ends.mounts[1].variables)).close()
                    else:
                        await (check(CHECK) if api == "asyncio" else asyncio.to_thread(check, CHECK))
                except (grpc.RpcError, LaneRefusedError, ConnectionError):
                    return False
                return True

            seen = [await connects()]
            for end in range(2):
                ends.renew(end, authority)
                seen.append(await connects())
            await (channel.close() or asyncio.sleep(0))
            return seen

    assert run(outcomes()) == [False, False, True]


def test_a_connection_that_works_is_kept_while_its_peer_has_the_old_ca(tmp_path):
    ends = Ends(tmp_path)

    async def check_twice():
        async with serving(ends.service) as listener:
            stub = health_pb2_grpc.HealthStub(channel := open_channel(listener.address, ends.caller))
            await stub.Check(CHECK)
            ends.renew(1, NEW)
            status = (await stub.Check(CHECK)).status
            await channel.close()
            return status

    assert run(check_twice()) == health_pb2.HealthCheckResponse.SERVING


def test_a_call_outlives_the_channel_that_was_replaced_until_all_is_closed(tmp_path):
    ends = Ends(tmp_path)

    async def watch():
        async with serving(ends.service) as listener:
            stub = health_pb2_grpc.HealthStub(channel := open_channel(listener.address, ends.caller))
            watching = stub.Watch(health_pb2.HealthCheckRequest(service="none"))  # It has yet to connect.
            ends.renew(1, OLD)
            await stub.Check(CHECK)
            assert await watching.read()
            await channel.close()
            assert watching.cancelled()

    run(watch())
