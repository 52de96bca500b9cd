"""A signal's handler may raise, or use the client, wherever the main thread happens to be."""

import asyncio
import ctypes
import faulthandler
import signal
import struct
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import psrpc
import psrpc.aio
from psrpc.client.outcome import Outcome
from psrpc.protocol.client.request import SessionRequest
from psrpc.protocol.wire.outbox import Outbox
from psrpc.runtime import loop, signals
from psrpc.transport import spin
from psrpc.transport.socket.lane import SocketLane

PLACES = [
    ("push", SocketLane, "_write"),
    ("push", Outbox, "receive"),
    ("push_pull", Outbox, "submit"),
    ("push_pull", SessionRequest, "on_done"),
    ("push_pull", SocketLane, "_deliver"),
]
READING = [(SocketLane, "_deliver"), (SessionRequest, "on_done")]


@pytest.fixture
def handle():
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)}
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


@pytest.mark.parametrize(("owner", "method"), READING)
def test_ctrl_c_while_a_future_reads_its_answer_loses_nothing(
    cluster, name, handle, signal_in, owner, method
):
    handle(signal.SIGINT, signal.default_int_handler)
    with psrpc.connect(cluster.address, transport="tcp") as ps:
        table, futures = ps.table(name), []
        signal_in(owner, method, signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            for _ in range(1000):  # The loop may read an answer first.
                futures.append(table.push_pull_async([1], [1.0]))
                futures[-1].result()
        assert futures[-1].result(30).item() == table.pull([1]).item() == len(futures)


def run_bare(coroutine):
    """Unlike `asyncio.run`, which cancels its task on Ctrl-C, this lets the handler raise within the task."""
    events = asyncio.new_event_loop()
    try:
        return events.run_until_complete(coroutine)
    finally:
        events.close()


@pytest.mark.parametrize("run", [asyncio.run, run_bare])
@pytest.mark.parametrize(("owner", "method"), [(Outbox, "submit"), *READING])
def test_ctrl_c_in_an_awaited_call_loses_nothing(
    cluster, name, handle, signal_in, monkeypatch, run, owner, method
):
    for patience in ("SPIN_S", "_CONTESTED_S"):  # So that the task goes on polling, even on a busy machine.
        monkeypatch.setattr(spin, patience, 30)
    handle(signal.SIGINT, signal.default_int_handler)
    ps, pushes = run(psrpc.aio.connect(cluster.address, transport="tcp")), []

    async def push():
        for _ in range(1000):  # The loop may read an answer first.
            pushes.append(1)
            await table.push_pull([1], [1.0])

    try:
        table = run(ps.table(name))
        signal_in(owner, method, signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            run(push())
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert run(table.pull([1])).item() == len(pushes)
    finally:
        run(ps.close())


@pytest.mark.parametrize("run", [asyncio.run, run_bare])
def test_out_is_not_written_after_ctrl_c_in_an_awaited_call(cluster, name, handle, signal_in, run):
    handle(signal.SIGINT, signal.default_int_handler)
    group, out = {"workers": 2, "group": name, "transport": "tcp"}, np.full((1, 1), 9, np.float32)
    ps = run(psrpc.aio.connect(cluster.address, rank=0, **group))
    try:
        with psrpc.connect(cluster.address, rank=1, **group) as other:
            mine, theirs = run(ps.table(name, consistency="sync")), other.table(name)
            run(mine.push([1], [1.0]))
            signal_in(Outbox, "submit", signal.SIGINT)
            with pytest.raises(KeyboardInterrupt):
                run(mine.pull([1], out=out))  # Its answer waits for the other's push.
            theirs.push([1], [1.0])
            assert (run(mine.pull([1])).item(), out.item()) == (2, 9)
    finally:
        run(ps.close())


def action(number):
    """The system's handler for a signal, its mask, and its flags."""
    found = ctypes.create_string_buffer(256)
    assert ctypes.CDLL(None).sigaction(number, None, found) == 0
    return struct.unpack_from("PQ120xi", found)


def push_blocking(address, name):
    with psrpc.connect(address, transport="tcp") as ps:
        ps.table(name).push([1], [1.0])


def push_async(address, name):
    with psrpc.connect(address, transport="tcp") as ps:
        ps.table(name).push_async([1], [1.0]).result()


def push_awaited(address, name):
    async def push():
        async with psrpc.aio.connect(address, transport="tcp") as ps:
            await (await ps.table(name)).push([1], [1.0])

    run_bare(push())


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's struct sigaction")
@pytest.mark.parametrize("push", [push_blocking, push_async, push_awaited])
def test_a_call_leaves_the_signal_set_up_as_it_was(cluster, name, handle, monkeypatch, tmp_path, push):
    numbers, handled, seen, submit = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1), [], [], Outbox.submit

    def handler(number, _):
        handled.append(number)

    def look():
        signal.raise_signal(signal.SIGUSR1)
        seen.append(
            ([action(number) for number in numbers], dump.read_text().count("most recent call first"))
        )

    for number in numbers:
        handle(number, handler)
    signal.siginterrupt(signal.SIGTERM, False)
    monkeypatch.setattr(Outbox, "submit", lambda *given: (look(), submit(*given)))
    with (dump := tmp_path / "dump").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file, all_threads=False, chain=True)
        try:
            look()
            push(cluster.address, name)
            look()
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert seen == [(seen[0][0], dumps) for dumps in (1, 2, 3)]
    assert handled == [signal.SIGUSR1] * 3
    assert [signal.getsignal(number) for number in numbers] == [handler] * 3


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


@pytest.mark.parametrize("at", [1, 2])
def test_the_handlers_are_put_back_though_one_raises_meanwhile(handle, monkeypatch, at):
    numbers, set_handler, swaps = (signal.SIGINT, signal.SIGUSR1), signals._set_handler, []
    for number in numbers:
        handle(number, signal.default_int_handler)

    def interrupted(number, handler):
        swaps.append(number)
        if len(swaps) == at:
            signal.raise_signal(signal.SIGINT)
        set_handler(number, handler)

    with pytest.raises(KeyboardInterrupt):
        signals.uninterrupted(monkeypatch.setattr, signals, "_set_handler", interrupted)
    assert [signal.getsignal(number) for number in numbers] == [signal.default_int_handler] * 2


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
