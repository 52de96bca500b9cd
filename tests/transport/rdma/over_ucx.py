"""The rdma lane itself. It needs UCX, so test_namespace.py and `make test-rdma` run it, with `pytest --rdma`."""

import asyncio
import contextlib
import json
import random
import time

import numpy as np
import psutil
import pytest

import psrpc
from psrpc.protocol.wire.failures import ProtocolError
from psrpc.runtime import loop
from psrpc.transport import peer, registry
from psrpc.transport.listener import DirectListener
from psrpc.transport.rdma import channel, pool, setup
from psrpc.transport.rdma.context import EAGER_BYTES, UcxError
from psrpc.transport.rdma.worker import Worker
from psrpc.transport.security import Security
from psrpc.v1 import server_pb2 as pb
from tests.failure import tools

PATIENCE_S = 120
CHUNK_BYTES = 2**20


def header(number):
    return pb.ExchangeRequest(epoch=number + 1).SerializeToString()


def numbers(number, size):
    return np.full(size // 8, number, np.uint64)


class Pair:
    """Two channels, which this thread drives by hand."""

    def __init__(self, max_unsent_bytes=float("inf")):
        workers = Worker(), Worker()
        for one, other in (workers, reversed(workers)):
            one.connect(other.address)
        self.near, self.far = self.both = [channel.Channel(worker, max_unsent_bytes) for worker in workers]

    def until(self, condition, near=None, far=None):
        deadline_s = time.monotonic() + PATIENCE_S
        while not condition():
            assert time.monotonic() < deadline_s
            for end, take in zip(self.both, (near, far), strict=True):
                if take is not False:
                    end.deliver(lambda *message, take=take: not (take and take(*message)))

    def close(self):
        for end in self.both:
            end.stop()
            end.release()


@pytest.fixture(autouse=True)
def patient_listener(monkeypatch):
    """An emulated machine may take long to make a worker."""
    monkeypatch.setattr("psrpc.transport.listener.TICKET_S", PATIENCE_S)


@pytest.fixture
def pair():
    with contextlib.closing(Pair()) as made:
        yield made


@pytest.fixture
def registrations(monkeypatch):
    """The sizes that a new pool has registered and not yet given up."""
    live = []

    class Counted(pool.Registered):
        def __init__(self, size):
            super().__init__(size)
            live.append(size)

        def unregister(self):
            super().unregister()
            live.remove(self.size)

    monkeypatch.setattr(pool, "Registered", Counted)
    monkeypatch.setattr(channel, "POOL", pool.Pool())
    return live


def test_messages_arrive_whole_and_in_order_after_their_arrays_are_taken_back(pair, monkeypatch):
    monkeypatch.setattr(channel, "SENDING_BYTES", 2**19)
    rng, seen = random.Random(0), []
    sizes = [rng.choice([0, 8, 5000, EAGER_BYTES - 8, EAGER_BYTES, 2**16, 2**18]) for _ in range(120)]

    def take(head, payload):
        found = np.frombuffer(payload, np.uint64)
        number = pb.ExchangeRequest.FromString(head).epoch - 1
        seen.append((number, len(payload), bool(found.flags.aligned and (found == number).all())))

    for number, size in enumerate(sizes):
        array, head = numbers(number, size), header(number)
        if rng.random() < 0.2:  # One that outgrows the room behind a lent payload.
            head = pb.ExchangeRequest(
                epoch=number + 1, probe={"unanswered": range(30_000)}
            ).SerializeToString()
        if rng.random() < 0.5 and (lent := pair.near.reserve(size)):
            lent[:] = array.view(np.uint8)
            pair.near.send(head, [lent], size)
        else:
            pair.near.send(head, [array[:1], b"", array[1:]], size)
        array[:] = 999
        if rng.random() < 0.1:
            pair.until(lambda number=number: len(seen) > number, far=take)
    pair.until(lambda: len(seen) == len(sizes), far=take)
    assert seen == [(number, size, True) for number, size in enumerate(sizes)]


def test_buffers_are_registered_once_and_are_sent_from_where_they_were_packed(
    registrations, pair, monkeypatch
):
    monkeypatch.setattr(channel, "copy_into", None)
    seen = []
    for number in range(20):
        lent = pair.near.reserve(2**16)
        pair.near.send(header(number), [lent], len(lent))
        pair.until(lambda: not (pair.near._sending or pair.far._arriving), far=lambda *_: seen.append(1))
    assert len(seen) == 20 and registrations == [2**17] * 2


def test_the_next_chunk_is_being_fetched_while_one_is_worked_on(pair):
    behind = []
    for number in range(4):
        pair.near.send(header(number), [numbers(number, CHUNK_BYTES)], CHUNK_BYTES)
    pair.until(lambda: len(behind) == 4, far=lambda *_: behind.append(len(pair.far._arriving)))
    assert behind == [3, 2, 1, 0]


def test_a_peer_that_reads_nothing_pins_little_and_is_not_read_from(registrations, monkeypatch):
    monkeypatch.setattr(channel, "SENDING_BYTES", 2**17)
    size, asked, answered = 2**16 - 64, [], []
    with contextlib.closing(Pair(max_unsent_bytes=2**18)) as pair:

        def answer(head, _):
            asked.append(1)
            pair.far.send(bytes(head), [numbers(0, size)], size)

        monkeypatch.setattr(pair.near, "_next_arrival", lambda: None)
        for number in range(50):
            pair.near.send(header(number), [], 0)
        pair.until(lambda: len(asked) + len(pair.far._arriving) + len(pair.far._announced) == 50, far=answer)
        pair.until(lambda: len(asked) == 6, far=answer)
        pair.far.deliver(answer)
        assert len(asked) == 6 and sum(registrations) == 2**17
        monkeypatch.delattr(pair.near, "_next_arrival")
        pair.until(lambda: len(answered) == 50, lambda head, _: answered.append(bytes(head)), answer)
    assert answered == [header(number) for number in range(50)]


@pytest.mark.parametrize(("size", "tag"), [(16, 0), (16, 17), (16, 4), (16, 2**63)])
def test_a_message_that_misstates_its_header_is_refused(pair, size, tag):
    pair.near._worker.send(data := bytes(size), size, tag)
    with pytest.raises(ProtocolError, match=f"of {len(data)} bytes claims a header of {tag}"):
        pair.until(lambda: False)


def test_the_pool_keeps_a_bounded_amount_idle(registrations, monkeypatch):
    monkeypatch.setattr(pool, "MAX_IDLE_BYTES", 2**18)
    for buffer in [channel.POOL.take(size) for size in (2**17, 2**16, 2**16 + 1, 2**16)]:
        channel.POOL.give(buffer)
    assert sorted(registrations) == [2**16, 2**16, 2**17]


@contextlib.asynccontextmanager
async def lane_to(serve):
    listener = DirectListener("127.0.0.1", {}, Security(), serve)
    try:
        yield await setup.dial("127.0.0.1", listener.offer("rdma"), Security(), None)
    finally:
        await listener.close()


def on_loop(coroutine):
    return loop.start(coroutine).result(PATIENCE_S)


def test_a_server_s_reason_for_ending_a_stream_reaches_the_client():
    async def serve(lane, _):
        await lane.run(lambda *_: lane.close(ProtocolError("that was wrong")))

    async def main():
        async with lane_to(serve) as lane:
            lane.send(header(0), [], 0)
            await lane.run(print)

    with pytest.raises(psrpc.InvalidArgumentError, match="that was wrong"):
        on_loop(main())


def test_memory_that_cannot_be_registered_is_named(monkeypatch):
    def refuse(size):
        raise UcxError(f"UCX could not register {size} bytes")

    async def main():
        async with lane_to(None):
            pass

    monkeypatch.setattr(channel, "POOL", pool.Pool())
    monkeypatch.setattr(pool, "Registered", refuse)
    monkeypatch.setattr(pool.resource, "getrlimit", lambda _: (65536, 65536))
    with pytest.raises(psrpc.Error, match=r"only 64 KiB, so set `ulimit -l unlimited`"):
        on_loop(main())


def test_a_stream_that_runs_out_of_lockable_memory_fails_by_name_and_falls_back_under_auto(
    cluster, name, monkeypatch, caplog
):
    class Scarce(pool.Registered):
        def __init__(self, size):
            if size > 2**16:
                raise UcxError(f"UCX could not register {size} bytes")
            super().__init__(size)

    def lanes():
        return {lane.name for lane in list(ps._driver.dialer.lanes.values())}

    rows = np.ones((len(tools.KEYS), 64))
    monkeypatch.setattr(channel, "POOL", pool.Pool())
    monkeypatch.setattr(pool, "Registered", Scarce)
    with (
        pytest.raises(psrpc.UnavailableError, match="could not register"),
        psrpc.connect(cluster.address) as ps,
    ):
        ps.table(name, 64).pull(tools.KEYS)

    monkeypatch.delenv("PSRPC_TRANSPORT")
    monkeypatch.delitem(registry.LANES, "shm")
    with psrpc.connect(cluster.address) as ps:
        tools.eventually(lambda: lanes() == {"rdma"})
        assert (ps.table(name).push_pull(tools.KEYS, rows) == 1).all()
        assert lanes() == {"grpc"}
    assert caplog.text.count("from now on: UCX could not register") == len(cluster.servers)


def test_a_lane_that_keeps_breaking_gives_way_to_tcp(monkeypatch):
    async def run(lane, _):
        used.append(lane.name)

    used = []
    monkeypatch.delenv("PSRPC_TRANSPORT")
    monkeypatch.delitem(registry.LANES, "shm")
    monkeypatch.setattr(peer, "MOVE_PAUSES_S", (0,) * 10)
    monkeypatch.setattr(setup.RdmaLane, "run", run)
    with psrpc.LocalCluster(1, server_args=["--tcp-port=0"]) as cluster, psrpc.connect(cluster.address) as ps:
        tools.eventually(lambda: [lane.name for lane in list(ps._driver.dialer.lanes.values())] == ["tcp"])
    assert used == ["rdma"] * peer.MAX_BREAKS


def test_lanes_that_close_in_mid_transfer_leave_nothing_behind(registrations):
    async def serve(lane, _):
        def echo(request, payload):
            lane.send(pb.ExchangeResponse(epoch=request.epoch).SerializeToString(), [payload], len(payload))

        await lane.run(echo)

    async def break_after(count):
        async with lane_to(serve) as lane:
            for number in range(6):
                lane.send(header(number), [numbers(number, 2**18)], 2**18)
            if not count:
                asyncio.get_running_loop().call_soon(lane.close)
            await lane.run(lambda response, _: response.epoch == count and lane.close())

    def is_all_idle():
        return sum(registrations) == channel.POOL._idle_bytes

    on_loop(break_after(6))
    tools.eventually(is_all_idle)
    descriptors = psutil.Process().num_fds()
    for count in [0, 1, 2, 3] * 3:
        on_loop(break_after(count))
    tools.eventually(lambda: is_all_idle() and psutil.Process().num_fds() <= descriptors)


def test_every_stream_takes_the_lane_and_idle_ones_use_no_cpu(cluster, name, run_psrpc):
    with psrpc.connect(cluster.address, transport="rdma") as ps:
        table = ps.table(name, 64)
        assert (table.push_pull(tools.KEYS, np.ones((len(tools.KEYS), 64))) == 1).all()
        status = json.loads(run_psrpc("status", "--scheduler", cluster.address, "--json").stdout)
        assert [server["lanes"] for server in status["servers"]] == [{"rdma": 2}] * 3
        processes = [psutil.Process(), *(psutil.Process(server.pid) for server in cluster.servers.values())]
        before_s = [sum(process.cpu_times()[:2]) for process in processes]
        time.sleep(3)
        used_s = [
            sum(process.cpu_times()[:2]) - start_s
            for process, start_s in zip(processes, before_s, strict=True)
        ]
    print("CPU seconds in 3 idle seconds:", *(f"{each:.2f}" for each in used_s))
    assert max(used_s) < 0.3


def test_a_row_larger_than_any_chunk_and_a_call_larger_than_the_window(cluster, name):
    with psrpc.connect(cluster.address, transport="rdma", timeout_s=PATIENCE_S) as ps:
        wide = np.arange(3 * psrpc.spec.MAX_DIM, dtype=np.float64).reshape(3, -1)
        np.testing.assert_array_equal(
            ps.table(name, wide.shape[1], dtype="float64").push_pull([1, 2, 3], wide), wide
        )
        values = np.arange(2**23, dtype=np.int64)
        np.testing.assert_array_equal(
            ps.tensor(f"{name}2", len(values), dtype="int64").push_pull(values), values
        )


@pytest.mark.parametrize("harm", [tools.kill, tools.freeze])
def test_sums_are_exact_when_a_server_fails_in_mid_transfer(harm):
    rows = np.ones((len(tools.KEYS), 64), np.int64)
    with psrpc.LocalCluster(3, 2) as cluster, psrpc.connect(cluster.address, transport="rdma") as ps:
        table, victim = ps.table("sums", 64, dtype="int64"), cluster.servers["server-1"]
        for step in range(40):
            table.push_async(tools.KEYS, rows)
            if step == 20:
                harm(victim)
        assert tools.values_of(table) == {40}
        tools.kill(victim)


def test_a_killed_client_s_lanes_end_at_once(cluster, name):
    def streams():
        return sum(server.lanes.streams["rdma"] for server in tools.status(cluster, skip_rows=False).servers)

    code = f"import psrpc; psrpc.connect({str(cluster.address)!r}).table({name!r}).size(); print(flush=True); input()"
    with tools.python("-c", code) as client:
        client.stdout.readline()
        before = streams()
        tools.kill(client)
        tools.eventually(lambda: streams() == before - 3)


def test_a_script_keeps_its_signals_forks_and_exits_quietly(cluster, name):
    code = f"""
import os, signal, sys, warnings, numpy, psrpc
warnings.filterwarnings("ignore", ".*multi-threaded")  # Python 3.12 warns of any fork beside threads.
signal.signal(signal.SIGHUP, lambda *_: print("hung up", flush=True))
variables = dict(os.environ)
table = psrpc.connect({str(cluster.address)!r}).table({name!r}, 16)
table.push(range(1000), numpy.ones((1000, 16)))
signal.raise_signal(signal.SIGHUP)
print([name for name in os.environ.keys() - variables.keys() if name.startswith("UCX")], flush=True)
if os.fork() == 0:
    sys.exit()
assert os.wait()[1] == 0
for _ in range(50):
    table.push_async(range(1000), numpy.ones((1000, 16)))
"""
    with tools.python("-c", code, stderr=-1) as script:
        assert script.communicate(timeout=PATIENCE_S) == ("hung up\n[]\n", "")
        assert script.returncode == 0
    with psrpc.connect(cluster.address) as ps:
        assert tools.values_of(ps.open_table(name), range(1000)) == {51}


def test_a_server_that_cannot_start_ucx_tells_the_client_why(monkeypatch, capfd):
    with monkeypatch.context() as patch:
        patch.delenv("PSRPC_TRANSPORT")
        patch.setenv("UCX_NET_DEVICES", "absent0")
        patch.setenv("UCX_TLS", "rc")
        cluster = psrpc.LocalCluster(1)
    with cluster:
        with pytest.raises(psrpc.UnavailableError, match=r"server-0.*on the server, .*UCX_NET_DEVICES"):
            psrpc.connect(cluster.address, transport="rdma")
        monkeypatch.delenv("PSRPC_TRANSPORT")
        with psrpc.connect(cluster.address) as ps:
            assert ps.table("t").push_pull([1], [1]).item() == 1
    assert "the rdma lane is not offered" in capfd.readouterr().err


def test_bench_measures_the_lane(cluster, run_psrpc):
    flags = "--transport=rdma", "--workload=embedding", "--seconds=0.2", "--json"
    result = run_psrpc("bench", f"--scheduler={cluster.address}", *flags)
    assert json.loads(result.stdout)["workloads"]["embedding"]["steps_per_s"] > 0
