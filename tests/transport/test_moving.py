"""`auto` between hosts. Under TLS there is no shm lane, so one machine behaves like several."""

import asyncio
import json
import logging
import os
import queue
import socket
import threading
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from rich.console import Console

import psrpc
from psrpc.cli.dashboard import draw
from psrpc.runtime import loop
from psrpc.transport import peer
from psrpc.transport.dialer import Dialer
from psrpc.transport.socket import setup
from psrpc.transport.socket.lane import SocketLane
from tests.security.certificates import Authority

KEYS, ONES = np.arange(2000), np.ones(2000)
PATIENCE_S = 30


@pytest.fixture(scope="module")
def offering(tmp_path_factory):
    authority = Authority(tmp_path_factory.mktemp("authority"))
    with (
        mock.patch.dict(os.environ, authority.trusted | authority.issue() | {"PSRPC_TLS_MUTUAL": "1"}),
        psrpc.LocalCluster(2, 2, server_args=["--tcp-port=0"]) as cluster,
    ):
        yield cluster


@pytest.fixture
def opened(monkeypatch):
    """Gives the names of the next lanes that clients of this process open."""
    names, carry = queue.Queue(), Dialer._carry

    def announce(dialer, member, lane):
        asyncio.get_running_loop().call_soon(names.put, lane.name)
        return carry(dialer, member, lane)

    monkeypatch.setattr(Dialer, "_carry", announce)
    return lambda count: sorted(names.get(timeout=PATIENCE_S) for _ in range(count))


def lanes(ps):
    return list(ps._driver.dialer.lanes.values())


def test_clients_and_replication_move_to_tcp_and_status_shows_it(offering, opened, name, run_psrpc):
    with psrpc.connect(offering.address) as ps:
        assert opened(4) == ["grpc", "grpc", "tcp", "tcp"]
        assert (ps.table(name).push_pull(KEYS, ONES) == 1).all()
        with psrpc.connect(offering.address, transport="grpc") as other:
            assert other.table(name).size() == len(KEYS)
            status = json.loads(run_psrpc("status", "--scheduler", offering.address, "--json").stdout)
    assert [server["lanes"] for server in status["servers"]] == [{"grpc": 1, "tcp": 2}] * 2
    with (console := Console(width=80)).capture() as shown:
        console.print(draw(status))
    assert "streams by lane: 2 grpc, 4 tcp" in shown.get()
    assert shown.get().count("1 grpc, 2 tcp") == 2


def test_sums_are_exact_while_streams_move_back_and_forth(offering, name, monkeypatch):
    monkeypatch.setattr(peer, "MOVE_PAUSES_S", (0.01,) * 1000)
    with psrpc.connect(offering.address) as ps:
        table, pushes, breaks = ps.table(name), 0, 0
        while breaks < 8:
            assert pushes < 50_000, "the streams no longer move"
            for _ in range(5):
                table.push_async(KEYS, ONES)
            for lane in lanes(ps):
                if lane.name == "tcp":
                    loop.call(lane.close)
                    breaks += 1
            assert (table.pull(KEYS) == (pushes := pushes + 5)).all()


def test_a_port_that_never_answers_causes_no_pause(offering, opened, name, monkeypatch):
    dial, dialed = setup.dial, threading.Semaphore(0)
    monkeypatch.setattr(peer, "TICKET_S", 3600)
    with socket.create_server(("127.0.0.1", 0)) as silent:

        def dial_the_silent_port(host, offer, *rest):
            offer.port = silent.getsockname()[1]
            dialed.release()
            return dial(host, offer, *rest)

        monkeypatch.setattr(setup, "dial", dial_the_silent_port)
        with psrpc.connect(offering.address, timeout_s=PATIENCE_S) as ps:
            assert dialed.acquire(timeout=PATIENCE_S) and dialed.acquire(timeout=PATIENCE_S)
            assert (ps.table(name).push_pull(KEYS, ONES) == 1).all()
            assert opened(2) == ["grpc", "grpc"] == [lane.name for lane in lanes(ps)]


def test_attempts_are_bounded_and_the_last_one_warns(offering, name, monkeypatch):
    attempts, warnings = [], queue.Queue()

    async def hang(host, offer, *_):
        attempts.append(offer.port)
        await asyncio.Future()

    def log(level, text, *arguments):
        if level == logging.WARNING:
            warnings.put(text % arguments)

    monkeypatch.setattr(setup, "dial", hang)
    monkeypatch.setattr(peer, "TICKET_S", 0.01)
    monkeypatch.setattr(peer, "MOVE_PAUSES_S", (0, 0.01, 0.02))
    monkeypatch.setattr(peer.log, "log", log)
    with psrpc.connect(offering.address) as ps:
        for _ in range(2):
            assert "let it through the firewall" in warnings.get(timeout=PATIENCE_S)
        assert (ps.table(name).push_pull(KEYS, ONES) == 1).all()
    assert list(Counter(attempts).values()) == [3, 3]


def test_a_black_holed_lane_falls_back_and_is_tried_again(offering, opened, name, monkeypatch):
    monkeypatch.setattr(peer, "MOVE_PAUSES_S", (0, 0.05))
    with psrpc.connect(offering.address, timeout_s=PATIENCE_S) as ps:
        table = ps.table(name)
        assert opened(4) == ["grpc", "grpc", "tcp", "tcp"]
        holed = lanes(ps)
        for lane in holed:
            lane._socket.sendmsg = lambda *_: 0
        pushed = table.push_async(KEYS, ONES)
        monkeypatch.setattr(SocketLane, "is_black_holed", lambda lane: lane in holed)
        pushed.result(PATIENCE_S)
        assert opened(4) == ["grpc", "grpc", "tcp", "tcp"]
        assert (table.pull(KEYS) == 1).all()


def test_the_variable_keeps_a_client_on_grpc(offering, name, monkeypatch):
    monkeypatch.setenv("PSRPC_TRANSPORT", "grpc")
    monkeypatch.setattr(peer.Peer, "_open", None)  # Any attempt would end the session.
    with psrpc.connect(offering.address) as ps:
        assert (ps.table(name).push_pull(KEYS, ONES) == 1).all()
        assert [lane.name for lane in lanes(ps)] == ["grpc", "grpc"]
