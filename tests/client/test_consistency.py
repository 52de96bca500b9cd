from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import psrpc
from psrpc.optim import SGD, Adagrad


@pytest.fixture
def join(cluster, name):
    with ExitStack() as stack:
        yield lambda rank, workers, **options: stack.enter_context(
            psrpc.connect(cluster.address, rank=rank, workers=workers, group=name, **options)
        )


def batch(rank, step):
    rng = np.random.default_rng([rank, step])
    return rng.integers(0, 40, 25), rng.normal(size=(25, 3)).astype(np.float32)


def train_in_sync(address, name, steps, lane):
    def work(rank):
        with psrpc.connect(address, rank=rank, workers=len(steps), group=name, transport=lane) as ps:
            table = ps.table(name, 3, optimizer=Adagrad(lr=0.3), consistency="sync")
            for step in range(steps[rank]):
                keys, targets = batch(rank, step)
                table.push(keys, table.pull(keys) - targets)
            ps.barrier()
            return table.pull(np.arange(40))

    with ThreadPoolExecutor(len(steps)) as pool:
        results = list(pool.map(work, range(len(steps))))
    assert all(result.tobytes() == results[0].tobytes() for result in results)
    return results[0]


def test_sync_equals_one_machine_and_repeats_on_any_cluster(cluster, name):
    steps = [12, 5, 9]
    rows, squares = np.zeros((40, 3)), np.zeros((40, 3))
    for step in range(max(steps)):
        gradient = np.zeros_like(rows)
        for keys, targets in (batch(rank, step) for rank in range(3) if step < steps[rank]):
            np.add.at(gradient, keys, rows[keys] - targets)
        squares += gradient**2
        rows -= 0.3 * gradient / (np.sqrt(squares) + 1e-10)
    with psrpc.LocalCluster(servers=1) as single:
        alone = train_in_sync(single.address, name, steps, "auto")
    np.testing.assert_allclose(alone, rows, atol=1e-4)
    for lane in ("grpc", "tcp", "auto"):
        assert train_in_sync(cluster.address, name + lane, steps, lane).tobytes() == alone.tobytes()


def test_bounded_leads_by_exactly_its_limit(join, name):
    fast = join(0, 2, timeout_s=2).table(name, consistency="bounded", max_staleness=2)
    slow = join(1, 2).table(name)
    for _ in range(2):
        fast.push([1], [1])
        fast.pull([1])
    fast.push([1], [1])
    out = np.full((1, 1), -1, np.float32)
    with pytest.raises(psrpc.DeadlineError, match="rank 1") as late:
        fast.pull([1], out=out)
    slow.push([1], [10])
    assert late.value.pending.result(30).item() == 13
    assert out.item() == -1


def test_a_waiting_pull_holds_up_no_other_table(join, name):
    first, second = join(0, 2), join(1, 2)
    waiting = first.table(name, consistency="sync", reduce="mean").push_pull_async([1], [2])
    assert first.table(name + "b").push_pull([1], [7]).item() == 7
    assert not waiting.done()
    second.table(name).push([1], [4])
    assert waiting.result(30).item() == 3


def test_empty_and_refused_pushes_tick(join, name):
    first, second = (join(rank, 2).table(name, optimizer=SGD(lr=1), consistency="sync") for rank in (0, 1))
    second.push([], [])
    assert first.push_pull([1], [1]).item() == -1
    with pytest.raises(psrpc.InvalidArgumentError):
        second.push([1], [np.nan])
    assert first.push_pull([1], [1]).item() == -2


def test_outsiders_read_but_cannot_push(join, ps, name):
    join(0, 2).table(name, consistency="sync").push([1], [1])
    assert ps.table(name).pull([1]).item() == 0
    with pytest.raises(psrpc.InvalidArgumentError, match="only workers of the group"):
        ps.table(name).push([1], [1])


def test_a_worker_leaves_and_returns(join, name):
    stayer, leaver = join(0, 2).table(name, consistency="sync"), join(1, 2)
    leaver.table(name).push([1], [10])
    leaver.close()
    assert [stayer.push_pull([1], [1]).item() for _ in range(3)] == [11, 12, 13]
    returned = join(1, 2).table(name)
    pulled = stayer.push_pull_async([1], [1])
    assert returned.push_pull([1], [10]).item() == pulled.result(30).item() == 24


def test_an_older_group_takes_over_a_table(cluster, join, name):
    older = [join(rank, 2) for rank in (0, 1)]
    with psrpc.connect(cluster.address, rank=0, workers=1, group=name + "b") as younger:
        younger.table(name, optimizer=Adagrad(lr=1), consistency="sync").push([1], [1])
    first, second = (ps.table(name) for ps in older)
    first.push([2], [1])
    assert second.push_pull([2], [1]).item() == pytest.approx(-1)


def test_a_barrier_names_who_is_late_and_goes_on(join):
    early = join(0, 3, timeout_s=1)
    with pytest.raises(psrpc.DeadlineError, match="ranks 1, 2") as late:
        early.barrier()
    join(1, 3).close()
    join(2, 3).barrier()
    assert late.value.pending.result(30) is None


def test_ranks_are_checked_or_given(join):
    assert (join(1, 2).rank, join(None, 2).rank) == (1, 0)
    with pytest.raises(psrpc.InvalidArgumentError, match="taken"):
        join(1, 2)
    with pytest.raises(psrpc.InvalidArgumentError, match="workers=2, not 3"):
        join(2, 3)
