"""What a program does around its calls must not end its session, hang it or fill its memory."""

import asyncio
import gc
import pickle
import queue
import socket
import weakref

import numpy as np
import pytest

import psrpc
from psrpc.client.control import Control
from psrpc.transport.security import Security
from psrpc.v1.scheduler_pb2 import GetStatusRequest


@pytest.fixture
def pair(cluster, name):
    options = {"workers": 2, "group": name}
    with (
        psrpc.connect(cluster.address, rank=0, **options) as first,
        psrpc.connect(cluster.address, rank=1, **options) as second,
    ):
        yield first, second


def test_a_callback_that_waits_for_a_future_gets_an_error(pair, name):
    mine, theirs = (ps.table(name, consistency="sync") for ps in pair)
    errors = queue.SimpleQueue()

    def wait(_):
        try:
            mine.pull_async([1]).result(5)
        except Exception as error:
            errors.put(error)

    mine.push([1], [1])
    mine.pull_async([1]).add_done_callback(wait)
    theirs.push([1], [1])
    assert "a callback cannot wait" in str(errors.get(timeout=30))


def test_a_sync_ragged_table_shows_lengths_with_their_round(pair, name):
    first, second = (ps.ragged_table(name, 20, consistency="sync") for ps in pair)
    first.push([1], [1, 2, 3], [3])
    assert second.pull([1])[1].tolist() == [0]
    second.push([], [], [])
    assert [part.tolist() for part in second.pull([1])] == [[1, 2, 3], [3]]


@pytest.mark.parametrize("codec", [None, "fp16"])
def test_numpy_set_to_raise_does_not_stop_a_push(ps, name, codec):
    table = ps.table(name, 2, codec=codec)
    with np.errstate(all="raise"):
        table.push([1, 2], [[1e-300, 1], [1e-9, 1]])
        table.push_async([1], [[1e-300, 1]]).result()
    assert table.pull([1]).tolist() == [[0, 2]]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_out_may_be_a_subclass_of_ndarray(ps, name):
    table, rows = ps.table(name, 2), np.arange(40).reshape(20, 2)
    table.push(range(20), rows)
    out = np.matrix(np.zeros((20, 2), np.float32))
    assert table.pull(range(20), out) is out and np.array_equal(out, rows)


def test_failed_pushes_that_were_seen_are_let_go(ps, name):
    table, kept = ps.table(name), []
    ps.drop_table(name)
    for _ in range(10):
        values = np.ones(3, np.float32)
        kept.append(weakref.ref(values))
        with pytest.raises(psrpc.InvalidArgumentError):
            table.push([1, 2, 3], values)
    gc.collect()
    assert not any(reference() is not None for reference in kept[:-2])


def test_an_error_with_a_pending_future_can_leave_its_process(ps, name):
    error = psrpc.DeadlineError("waited for rank 1")
    error.applied, error.pending = "unknown", ps.table(name).push_async([1], [1])
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.applied, copy.pending) == (type(error), str(error), "unknown", None)


@pytest.mark.parametrize("dtype", ["f4,(", ("f4", -1)])
def test_a_dtype_that_numpy_cannot_read_is_refused(ps, name, dtype):
    with pytest.raises(psrpc.InvalidArgumentError, match="dtype must be one of"):
        ps.table(name, dtype=dtype)


def test_a_command_needs_a_timeout(cluster):
    with pytest.raises(psrpc.InvalidArgumentError, match="timeout_s"):
        psrpc.commands.send("any", to="all", scheduler=cluster.address, timeout_s=None)


async def test_a_call_to_the_scheduler_that_a_close_cuts_short_is_unavailable():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        control = Control(f"127.0.0.1:{mute.getsockname()[1]}", Security())
        call = asyncio.create_task(control.call("GetStatus", GetStatusRequest(), 60))
        await asyncio.sleep(0)  # The task begins its call.
        await control.close()
        with pytest.raises(psrpc.UnavailableError, match="this client is closed"):
            await call
