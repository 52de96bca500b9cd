"""Both shortcuts, with real processes. Only without replicas does a server take one for a push."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import psrpc
from psrpc.client.driver import Driver
from psrpc.protocol.client.lone_call import LoneCall
from psrpc.protocol.client.session import Session
from psrpc.runtime import loop

KEYS = np.arange(3000, dtype=np.uint64) * 7919


@pytest.fixture(scope="module")
def cluster():
    with psrpc.LocalCluster(servers=2) as unreplicated:
        yield unreplicated


@pytest.fixture
def table(cluster, name, lane):
    with psrpc.connect(cluster.address, transport=lane) as ps:
        opened = ps.table(name, dim=3, optimizer=psrpc.optim.SGD(lr=1))
        assert opened.size() == 0  # Now the lanes are open.
        yield opened


@pytest.fixture
def frozen(cluster):
    """Stops one server. Calling it lets that go on."""
    pid = next(iter(cluster.servers.values())).pid
    os.kill(pid, signal.SIGSTOP)
    os.waitid(os.P_PID, pid, os.WSTOPPED)
    yield lambda: os.kill(pid, signal.SIGCONT)
    os.kill(pid, signal.SIGCONT)


def test_calls_in_turn_go_alone_with_repeats_and_any_layout(table, monkeypatch):
    monkeypatch.delattr(Driver, "run")
    keys, out = np.concatenate([KEYS, KEYS[:5]]), np.empty((3, 3005), np.float32).T
    for step in range(4):
        assert table.pull(keys, out=out)[[0, 5, -1], 1].tolist() == [-2 * step, -step, -2 * step]
        table.push(keys, np.ones((3005, 3), np.float64))


@pytest.mark.parametrize("kind", ["push", "pull"])
def test_a_call_that_one_server_is_slow_to_answer_counts_once(table, kind, request, monkeypatch):
    rows = np.arange(9000, dtype=np.float32).reshape(3000, 3)
    table.push(KEYS, -rows)
    thaw, adopt = request.getfixturevalue("frozen"), Session.adopt_lone
    monkeypatch.setattr(Session, "adopt_lone", lambda *given: (adopt(*given), thaw()))
    if kind == "push":
        table.push(KEYS, -rows)
    assert (table.pull(KEYS) == rows * (1 + (kind == "push"))).all()


def test_a_flush_in_another_thread_waits_for_it(table, request, monkeypatch):
    thaw, send, sent = request.getfixturevalue("frozen"), LoneCall.send, threading.Event()
    monkeypatch.setattr(LoneCall, "send", lambda *given: (send(*given), sent.set())[0])
    with ThreadPoolExecutor(1) as pool:
        pushing = pool.submit(table.push, KEYS, np.ones((3000, 3)))
        assert sent.wait(30)
        flushing = loop.start(table._driver.flush())
        with pytest.raises(TimeoutError):
            flushing.result(0.1)
        thaw()
        assert (flushing.result(30), pushing.result(30)) == (None, None)
    assert (table.pull(KEYS) == -1).all()


def test_out_is_not_written_after_a_timeout(cluster, name, lane, request):
    with psrpc.connect(cluster.address) as patient:
        patient.table(name).push(KEYS, np.ones(3000))
    with psrpc.connect(cluster.address, transport=lane, timeout_s=1.5) as ps:
        table, out = ps.table(name), np.zeros((3000, 1), np.float32)
        assert table.size() == 3000
        thaw = request.getfixturevalue("frozen")
        with pytest.raises(psrpc.DeadlineError) as late_pull:
            table.pull(KEYS, out=out)
        out[:] = 9
        thaw()
        assert (late_pull.value.pending.result(30) == 1).all() and (out == 9).all()


def test_a_refusal_is_raised(cluster, name, lane):
    with psrpc.connect(cluster.address, transport=lane) as ps, psrpc.connect(cluster.address) as other:
        table = ps.table(name)
        other.drop_table(name)
        ps.table(name + "x").size()  # Now every server knows.
        for call in (lambda: table.push([1], [1.0]), lambda: table.pull([1])):
            with pytest.raises(psrpc.InvalidArgumentError, match="dropped"):
                call()


def test_rows_may_replace_their_keys_though_one_server_is_slow(cluster, name, request, monkeypatch):
    with psrpc.connect(cluster.address) as ps:
        table, ids = ps.table(name, dtype="int64"), KEYS.astype(np.int64)
        table.assign(ids, ids + 1)
        thaw, adopt = request.getfixturevalue("frozen"), Session.adopt_lone
        monkeypatch.setattr(Session, "adopt_lone", lambda *given: (thaw(), adopt(*given)))
        table.pull(ids, out=ids[:, None])
        assert (ids == KEYS + 1).all()


def test_a_caller_that_wakes_while_its_answer_is_being_taken_sends_nothing_again(cluster, name, monkeypatch):
    send, taking, returned = LoneCall.send, threading.Event(), threading.Event()

    class Slow(list):
        def append(self, link):
            taking.set()
            returned.wait(0.3)
            super().append(link)

    def sending(lone, *given):
        lone.answered = list(lone.answered) if taking.is_set() else Slow()
        return send(lone, *given)

    with psrpc.connect(cluster.address, transport="grpc") as ps:
        table = ps.table(name)
        assert table.size() == 0
        monkeypatch.setattr(LoneCall, "send", sending)
        table.push([1], [1.0])
        returned.set()
        assert table.pull([1]).item() == 1
