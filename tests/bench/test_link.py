import os
import socket

import psutil
import pytest

from benchmarks import delay
from benchmarks.network import link
from benchmarks.sections import Settings


def test_a_link_delays_both_ways_and_leaves_nothing_behind():
    if obstacle := link.obstacle():
        pytest.skip(obstacle)
    devices = socket.if_nameindex()
    with link.linked(0.002) as hosts:
        assert hosts.probe(0.01)["ping_ms"] >= 4
        assert socket.if_nameindex() == devices
    assert not any(psutil.pid_exists(host.pid) for host in hosts)


def test_the_section_is_skipped_without_root(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert "needs root" in delay.report(delay.measure(Settings()))


@pytest.mark.slow
def test_the_section_runs():
    if obstacle := link.obstacle():
        pytest.skip(obstacle)
    data = delay.measure(Settings(("tables",), ("tcp",), rounds=1, seconds=0.05, shrink=50))
    assert delay.report(data).count("| tables ") == len(delay.DELAYS_MS)
