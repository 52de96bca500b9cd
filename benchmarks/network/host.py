"""One end of a link. This runs as a job, in a network namespace of its own."""

import socket
import subprocess
import threading
import time
from pathlib import Path
from statistics import median

BUFFER_BYTES = 64 * 2**20  # Linux stops at 4 MiB by default, which would hide psrpc's own window.
BLOCK_BYTES = 2**20
PINGS = 50
TIMEOUT_S = 30


def prepare() -> None:
    _ip("link set lo up")
    settings = {
        "tcp_rmem": f"4096 131072 {BUFFER_BYTES}",
        "tcp_wmem": f"4096 16384 {BUFFER_BYTES}",
        "tcp_slow_start_after_idle": "0",  # A connection is idle only because the sides take turns.
    }
    for name, value in settings.items():
        Path("/proc/sys/net/ipv4", name).write_text(value)


def attach(device: str, host: str, peer: str) -> None:
    _ip(f"address add {host} dev {device}")
    _ip(f"link set {device} mtu 9000 txqueuelen 10000 up")  # A long queue, so that the link drops nothing.
    _ip(f"route add {peer} dev {device} congctl cubic")  # The usual one, whatever this machine's default is.


def listen(host: str) -> int:
    """Answer one `probe`, on the port returned."""
    listener = socket.create_server((host, 0))
    listener.settimeout(TIMEOUT_S)
    threading.Thread(target=_answer, args=(listener,), daemon=True).start()
    return listener.getsockname()[1]


def probe(host: str, port: int, seconds: float) -> dict[str, float]:
    with socket.create_connection((host, port), TIMEOUT_S) as connection:
        trips_s = []
        for _ in range(PINGS):
            start_s = time.perf_counter()
            connection.sendall(b"x")
            connection.recv(1)
            trips_s.append(time.perf_counter() - start_s)
        block, sent, start_s = bytes(BLOCK_BYTES), 0, time.perf_counter()
        while time.perf_counter() < start_s + seconds:
            connection.sendall(block)
            sent += len(block)
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)  # The other end closes once it has read everything.
        return {"ping_ms": median(trips_s) * 1000, "bytes_per_s": sent / (time.perf_counter() - start_s)}


def _answer(listener: socket.socket) -> None:
    with listener, listener.accept()[0] as connection:
        for _ in range(PINGS):
            connection.sendall(connection.recv(1))
        block = bytearray(BLOCK_BYTES)
        while connection.recv_into(block):
            pass


def _ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True, timeout=TIMEOUT_S)
