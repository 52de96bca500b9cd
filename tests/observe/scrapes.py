"""Reading a metrics port."""

import socket
import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def reserve_port(stack):
    """Linux lets a listener bind beside this socket, which keeps the port from everyone else."""
    held = stack.enter_context(socket.socket())
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    held.bind(("127.0.0.1", 0))
    return held.getsockname()[1]


def fetch(port, host="127.0.0.1"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{host}:{port}/metrics", timeout=30) as response:
        return response.read().decode()


def read(port, name, /, **labels):
    """The sum of the samples with those labels, or None if there are none."""
    values = [
        sample.value
        for family in text_string_to_metric_families(fetch(port))
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None
