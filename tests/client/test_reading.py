"""A waiting caller reads its own answer. Nobody else may notice."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import psrpc
from psrpc.runtime import loop
from psrpc.transport.socket.lane import SocketLane


def test_callbacks_run_on_the_loop_whoever_read_the_answer(cluster, name):
    with psrpc.connect(cluster.address, transport="tcp", rank=0, workers=2, group=name) as first:
        with psrpc.connect(cluster.address, rank=1, workers=2, group=name) as second:
            mine, theirs = (ps.table(name, consistency="sync") for ps in (first, second))
            places, called = [], threading.Event()
            mine.push([1], [1.0])
            mine.pull_async([1]).add_done_callback(lambda _: (places.append(loop.is_current()), called.set()))
            theirs.push_async([1], [1.0])
            assert mine.pull([1]).tolist() == [[2.0]]
            assert called.wait(30)
        assert places == [True]


def test_threads_that_take_turns_all_get_their_own_answers(cluster, name, lane):
    with psrpc.connect(cluster.address, transport=lane) as ps, ThreadPoolExecutor(4) as pool:
        table = ps.table(name, dtype="int64")

        def count(key):
            return [table.push_pull([key], [key]).item() for _ in range(100)]

        for key, seen in enumerate(pool.map(count, range(1, 5)), 1):
            assert seen == [key * step for step in range(1, 101)]


def test_ctrl_c_while_reading_loses_and_doubles_nothing(cluster, name, monkeypatch):
    deliver = SocketLane._deliver

    def interrupted(lane, filled):
        if not loop.is_current():
            raise KeyboardInterrupt
        deliver(lane, filled)

    with psrpc.connect(cluster.address, transport="tcp") as ps:
        table, pushes = ps.table(name), 0
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(SocketLane, "_deliver", interrupted)
            for pushes in range(1, 1000):  # noqa: B007  The loop reads an answer that is slow.
                table.push([1], [1.0])
        ps.flush()
        assert table.pull_async([1]).result(30).item() == pushes
