import socket
from contextlib import ExitStack

import pytest

from psrpc.cli.options import metrics_address
from psrpc.errors import InvalidArgumentError
from psrpc.observe import exporter
from psrpc.observe.metrics import Histogram, Metric, Stopwatch
from tests.failure.tools import eventually
from tests.observe.scrapes import fetch, read


def test_buckets_add_up_and_labels_stay_text():
    histogram, odd = Histogram([1, 2]), 'a"} 7\n\\'
    for value in (9, 1, 1.5):
        histogram.read()
        histogram.add(value)
    source = [Metric("sizes", "Help.", {(odd,): histogram.read()}, ("name",), is_histogram=True)]
    with exporter.exporting("127.0.0.1", 0, lambda: source) as port:
        assert [read(port, "psrpc_sizes_bucket", name=odd, le=le) for le in ("1.0", "2.0", "+Inf")] == [
            1,
            2,
            3,
        ]
        assert read(port, "psrpc_sizes_sum") == 11.5


def test_silent_peers_do_not_keep_the_port(monkeypatch):
    def answers():
        try:
            return fetch(port)
        except OSError:
            return None

    monkeypatch.setattr(exporter._Handler, "timeout", 0.1)
    monkeypatch.setattr(exporter, "MAX_SCRAPES", 2)
    with (
        exporter.exporting("127.0.0.1", 0, lambda: [Metric("one", "Help.", 1)]) as port,
        ExitStack() as stack,
    ):
        for _ in range(2):
            stack.enter_context(socket.create_connection(("127.0.0.1", port)))
        assert "psrpc_one 1.0" in eventually(answers)


def test_an_open_cluster_has_no_metrics_beyond_loopback(monkeypatch):
    monkeypatch.setattr("psrpc.transport.addresses.is_loopback", lambda host: False)
    with pytest.raises(InvalidArgumentError, match="other machines"):
        metrics_address("127.0.0.1:0", None, 0)


def test_a_malformed_host_is_a_clear_error():
    with pytest.raises(InvalidArgumentError, match="--metrics-host"):
        metrics_address("127.0.0.1:0", "a..b", 0)


def test_waits_that_overlap_count_once():
    watch = Stopwatch()
    watch.start(1)
    watch.start(2)
    assert [watch.stop(3), watch.stop(5)] == [None, 1]
    watch.start(10)
    watch.stop(11)
    assert watch.read() == 5
