"""Blocking calls on two real servers, one of which may be slow."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import psrpc
from psrpc.client import driver
from psrpc.protocol.client.session import Session
from psrpc.protocol.wire.resend import ProbeTimer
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


@pytest.fixture
def slow_down(request, monkeypatch):
    """Stops one server until a client asks after an answer that is overdue."""

    def stop():
        thaw, probed = request.getfixturevalue("frozen"), ProbeTimer.probed
        monkeypatch.setattr(ProbeTimer, "probed", lambda *given: (probed(*given), thaw())[0])

    return stop


def test_calls_in_turn_take_repeats_and_any_layout(table):
    keys, out = np.concatenate([KEYS, KEYS[:5]]), np.empty((3, 3005), np.float32).T
    for step in range(4):
        assert table.pull(keys, out=out)[[0, 5, -1], 1].tolist() == [-2 * step, -step, -2 * step]
        table.push(keys, np.ones((3005, 3), np.float64))


@pytest.mark.parametrize("kind", ["push", "pull"])
def test_a_call_that_one_server_is_slow_to_answer_counts_once(table, kind, slow_down):
    rows = np.arange(9000, dtype=np.float32).reshape(3000, 3)
    table.push(KEYS, -rows)
    slow_down()
    if kind == "push":
        table.push(KEYS, -rows)
    assert (table.pull(KEYS) == rows * (1 + (kind == "push"))).all()


def test_a_flush_in_another_thread_waits_for_a_push(table, request, monkeypatch):
    thaw, submit, sent = request.getfixturevalue("frozen"), Session.submit, threading.Event()
    monkeypatch.setattr(Session, "submit", lambda *given: (submit(*given), sent.set()))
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


def test_rows_may_replace_their_keys_though_one_server_is_slow(cluster, name, slow_down):
    with psrpc.connect(cluster.address) as ps:
        table, ids = ps.table(name, dtype="int64"), KEYS.astype(np.int64)
        table.assign(ids, ids + 1)
        slow_down()
        table.pull(ids, out=ids[:, None])
        assert (ids == KEYS + 1).all()


def test_a_full_queue_holds_back_async_calls_but_not_for_ever(cluster, name, monkeypatch, request):
    monkeypatch.setattr(driver, "MAX_QUEUED_BYTES", 2**20)
    with psrpc.connect(cluster.address, timeout_s=1.5) as ps:
        table, rows, futures = ps.table(name, 256), np.ones((3000, 256), np.float32), []
        for _ in range(10):
            table.push_async(KEYS, rows)
            assert ps._driver.session.queued_bytes < 2 * rows.nbytes
        ps.flush()
        thaw = request.getfixturevalue("frozen")
        with pytest.raises(psrpc.DeadlineError, match="nothing was sent, since earlier calls are stuck"):
            for _ in range(20):
                futures.append(table.push_async(KEYS, rows))
        assert (ps.pull_many({}), ps.push_many({})) == ({}, None)  # These have no queue to wait in.
        thaw()
        assert (table.pull(KEYS) == 10 + len(futures)).all()
