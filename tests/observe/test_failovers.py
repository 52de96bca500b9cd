from psrpc.protocol.cluster.membership import LIVE, SILENT
from psrpc.scheduler.meter import Meter
from psrpc.v1 import common_pb2 as pb


def counts(*steps):
    """Each step has server 1's state, or None once it has left; whether it drains; and the one chain's head."""
    view = pb.View(tables=[pb.Table(id=9)])
    meter = Meter(view)
    for state, draining, head in ((LIVE, False, 1), *steps):
        del view.servers[:], view.chains[:]
        view.servers.add(id=2, state=LIVE)
        if state:
            view.servers.add(id=1, state=state, draining=draining)
        view.chains.add(servers=[head], shards=b"\xff")
        meter.notice_changes()
    return meter.failures, meter.failovers


def test_a_drain_is_no_failure():
    assert counts((LIVE, True, 1), (LIVE, True, 2), (None, True, 2)) == (0, 0)


def test_a_death_halfway_through_a_drain_is_one():
    assert counts((LIVE, True, 1), (None, True, 2)) == (1, 1)


def test_a_server_that_wakes_before_anyone_takes_over_is_no_failover():
    assert counts((SILENT, False, 1), (LIVE, False, 1)) == (1, 0)


def test_a_late_takeover_counts_once():
    assert counts((SILENT, False, 1), (SILENT, False, 2), (None, False, 2)) == (1, 1)
