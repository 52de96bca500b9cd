"""A signal's handler may raise, or use the client, wherever the main thread happens to be."""

import signal
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest

import psrpc
from psrpc.client.outcome import Outcome
from psrpc.protocol.client.request import SessionRequest
from psrpc.protocol.wire.outbox import Outbox
from psrpc.runtime import loop, signals
from psrpc.transport.socket.lane import SocketLane

PLACES = [
    ("push", SocketLane, "_write"),
    ("push", Outbox, "receive"),
    ("push_pull", Outbox, "submit"),
    ("push_pull", SessionRequest, "on_done"),
    ("push_pull", SocketLane, "_deliver"),
]


@pytest.fixture
def handle():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    yield signal.signal
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture
def signal_in(monkeypatch):
    """Send a signal the first time that the main thread enters a method."""

    def arrange(owner, method, number):
        original, unsent = getattr(owner, method), deque([number])

        def signalling(*arguments):
            if unsent and not loop.is_current():
                signal.raise_signal(unsent.pop())
            return original(*arguments)

        monkeypatch.setattr(owner, method, signalling)

    return arrange


@pytest.mark.parametrize(("call", "owner", "method"), PLACES)
def test_ctrl_c_leaves_the_client_usable(cluster, name, handle, signal_in, call, owner, method):
    handle(signal.SIGINT, signal.default_int_handler)
    with psrpc.connect(cluster.address, transport="tcp") as ps:
        table, pushes = ps.table(name), 0
        signal_in(owner, method, signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            for pushes in range(1, 1000):  # noqa: B007  The loop reads an answer that is slow.
                getattr(table, call)([1], [1.0])
        assert table.pull([1]).item() == pushes
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize(("call", "owner", "method"), PLACES)
def test_a_handler_may_use_the_client(cluster, name, handle, signal_in, call, owner, method):
    with psrpc.connect(cluster.address, transport="tcp") as ps:
        table, seen, pushes = ps.table(name), [], 0
        handle(signal.SIGTERM, lambda *_: (ps.flush(), seen.append(table.pull([1]).item())))
        signal_in(owner, method, signal.SIGTERM)
        while not seen and pushes < 1000:
            pushes += 1
            getattr(table, call)([1], [1.0])
        assert seen == [pushes]


def test_every_held_signal_is_handled_though_the_first_raises(handle):
    seen = []
    handle(signal.SIGINT, signal.default_int_handler)
    handle(signal.SIGTERM, lambda number, _: seen.append(number))
    assert signals.hold()
    signal.raise_signal(signal.SIGINT)
    signal.raise_signal(signal.SIGTERM)
    early = list(seen)
    with pytest.raises(KeyboardInterrupt):
        signals.release()
    assert (early, seen) == ([], [signal.SIGTERM])


def test_a_thread_mistaken_for_the_main_one_holds_nothing(handle, monkeypatch):
    handle(signal.SIGINT, signal.default_int_handler)
    with ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(signals, "_main", pool.submit(threading.get_ident).result())
        assert pool.submit(signals.hold).result() is False
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_waiting_for_a_future_never_takes_its_lock():
    outcome = Outcome()
    with ThreadPoolExecutor(2) as pool, outcome._condition:
        assert isinstance(pool.submit(outcome.result, 0.01).exception(10), TimeoutError)
        waits = [pool.submit(outcome.result) for _ in range(2)]
        outcome.set_result(7)
        assert [wait.result(10) for wait in waits] == [7, 7]
