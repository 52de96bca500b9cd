"""The metrics port."""

import contextlib
import logging
import socket
import socketserver
import threading
from collections.abc import Iterator, Mapping
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from psrpc.errors import UnavailableError
from psrpc.observe import metrics
from psrpc.observe.metrics import Buckets, Metric, Source

MAX_SCRAPES = 16
PATIENCE_S = 10.0

log = logging.getLogger(__name__)


class _Collector(Collector):
    def __init__(self, read: Source) -> None:
        self._read = read

    def collect(self) -> Iterator[prometheus_client.Metric]:
        return map(_family, self._read())


def _family(metric: Metric) -> prometheus_client.Metric:
    kinds = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily, "histogram": HistogramMetricFamily}
    family = kinds[metric.kind](f"psrpc_{metric.name}", metric.help, labels=metric.labels)
    values = metric.values if isinstance(metric.values, Mapping) else {(): metric.values}
    for labels, value in values.items():
        if isinstance(value, Buckets):
            bounds = [*map(floatToGoString, value.bounds), "+Inf"]
            family.add_metric(labels, list(zip(bounds, value.counts, strict=True)), value.total)
        else:
            family.add_metric(labels, value)
    return family  # type: ignore[no-any-return]


class _Handler(WSGIRequestHandler):
    timeout = PATIENCE_S

    def log_message(self, format: str, *args: Any) -> None:
        log.debug("metrics for %s: %s", self.client_address[0], format % args)


class _Server(socketserver.ThreadingMixIn, WSGIServer):
    """Unlike prometheus_client's own, it limits its threads and how long a silent peer keeps one."""

    daemon_threads = True

    def __init__(self, host: str, port: int) -> None:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        self.address_family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        self._slots = threading.Semaphore(MAX_SCRAPES)
        host = str(address[0])
        self._is_dual = host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6()  # As gRPC's port is.
        if self._is_dual:
            self.address_family, host = socket.AF_INET6, "::"
        super().__init__((host, port), _Handler)

    def server_bind(self) -> None:
        if self._is_dual:
            self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        super().server_bind()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return self._slots.acquire(blocking=False)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._slots.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("a scrape from %s broke off", client_address[0])


@contextlib.contextmanager
def exporting(host: str, port: int, read: Source) -> Iterator[int]:
    """Serve what `read` returns, and the standard process metrics. Yields the port."""
    registry = prometheus_client.CollectorRegistry()
    registry.register(_Collector(read))
    prometheus_client.ProcessCollector(registry=registry)
    try:
        server = _Server(host, port)
    except OSError as error:
        raise UnavailableError(
            f"cannot serve metrics on port {port} of {host}: {error.strerror}; "
            "choose another --metrics-port or --metrics-host"
        ) from None
    with server:
        server.set_app(prometheus_client.make_wsgi_app(registry))
        threading.Thread(target=server.serve_forever, name="psrpc-metrics", daemon=True).start()
        metrics.is_on = True
        log.info("serving metrics on port %d of %s", server.server_port, host)
        try:
            yield server.server_port
        finally:
            metrics.is_on = False
            server.shutdown()
