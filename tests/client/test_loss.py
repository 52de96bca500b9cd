from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import psrpc


@pytest.fixture(scope="module")
def lossy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PS_DROP_MSG", "20")
        with psrpc.LocalCluster(servers=2, replicas=2) as cluster:
            yield cluster


@pytest.mark.parametrize("consistency", ["async", "bounded", "sync"])
def test_sums_are_exact_at_20_percent_loss(lossy, name, lane, consistency):
    keys = np.arange(500)

    def work(rank):
        with psrpc.connect(lossy.address, rank=rank, workers=3, group=name, transport=lane) as ps:
            table = ps.table(name, dtype="int64", consistency=consistency)
            for step in range(30):
                table.push_async(keys, keys + rank)
                if step % 10 == 0:
                    assert table.pull([1]).item() > step
            ps.barrier()
            return table.pull(keys).ravel(), ps._driver.session.outbox.resends

    with ThreadPoolExecutor(3) as pool:
        sums, resends = zip(*pool.map(work, range(3)), strict=True)
    np.testing.assert_array_equal(sums, [30 * (3 * keys + 3)] * 3)
    assert sum(resends) > 0


def test_without_resends_a_loss_ends_in_an_error(cluster, name, monkeypatch):
    monkeypatch.setenv("PS_DROP_MSG", "100")
    monkeypatch.setenv("PS_RESEND", "0")
    ps = psrpc.connect(cluster.address, timeout_s=2)
    with pytest.raises(psrpc.DeadlineError, match=r"server-\d.*did not answer") as late, ps:
        ps.table(name).push([1], [1])
    assert late.value.applied == "unknown"
    assert isinstance(late.value.pending.exception(0), psrpc.UnavailableError)
