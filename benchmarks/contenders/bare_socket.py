"""The floor: a step's bytes over blocking TCP sockets from Python, into reused buffers, with no store."""

import socket
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from benchmarks.contenders import System, workloads

HEADER = struct.Struct("<II")  # Bytes that follow, and bytes wanted back.
ACK_BYTES = 8
MAX_BYTES = 17 * 2**20


def receive(connection: socket.socket, buffer: memoryview) -> None:
    while buffer:
        count = connection.recv_into(buffer, 0, socket.MSG_WAITALL)
        if not count:
            raise EOFError
        buffer = buffer[count:]


def request(reply_bytes: int, *parts: bytes) -> list[bytes]:
    return [HEADER.pack(sum(map(len, parts)), reply_bytes), *parts]


class Exchange(workloads.Driver):
    """Each server gets an equal share of a batch. It replies with the start of its one buffer."""

    def __init__(self, connections: list[socket.socket], load: workloads.Load) -> None:
        super().__init__(load)
        self.connections, self.unanswered = connections, 0
        self.ack = memoryview(bytearray(ACK_BYTES))

        def shares(array: np.ndarray) -> list[bytes]:
            return [share.tobytes() for share in np.array_split(array, len(connections))]

        keys, values = [shares(rows) for rows in load.batches], shares(load.values)
        self.pulled = [memoryview(bytearray(len(share))) for share in values]
        self.pushes = [[request(ACK_BYTES, k, v) for k, v in zip(b, values, strict=True)] for b in keys]
        self.pulls = [[request(len(v), k) for k, v in zip(b, values, strict=True)] for b in keys]

    def step(self, batch: int) -> None:
        workload = self.load.workload
        if workload.kind == "sparse":
            self.pull(batch)
        self._send(self.pushes[batch])
        self.unanswered += 1
        if self.unanswered == workload.in_flight:
            self._receive_acks()
        if workload.kind == "dense":
            self.pull(batch)

    def pull(self, batch: int) -> None:
        self._send(self.pulls[batch])
        for server, connection in enumerate(self.connections):
            receive(connection, self.pulled[server])

    def _send(self, requests: list[list[bytes]]) -> None:
        for server, connection in enumerate(self.connections):
            connection.sendmsg(requests[server])

    def _receive_acks(self) -> None:
        for connection in self.connections:
            receive(connection, self.ack)
        self.unanswered -= 1

    def settle(self) -> None:
        while self.unanswered:
            self._receive_acks()

    def result(self) -> workloads.Values:
        return np.frombuffer(b"".join(self.pulled), np.float32)

    def check(self) -> None:
        batch, kind = (self.steps - 1) % len(self.pushes), self.load.workload.kind
        if kind == "sparse":  # Its pull came before the last push.
            self.pull(batch)
        for echo, push in zip([self.ack] if kind == "tiny" else self.pulled, self.pushes[batch], strict=True):
            if bytes(echo) != b"".join(push[1:])[: len(echo)]:
                raise workloads.WrongResultError(f"{self.load.workload.name}: the socket echoed other bytes")


@contextmanager
def launch(servers: int) -> Iterator[System]:
    with ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", __name__, str(listener.fileno())]
        pids = [subprocess.Popen(command, pass_fds=[listener.fileno()]).pid for _ in range(servers)]
        connections = [stack.enter_context(socket.create_connection(listener.getsockname())) for _ in pids]
        for connection in connections:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield System(pids, lambda load: Exchange(connections, load))


def serve(listener: socket.socket) -> None:
    connection, _ = listener.accept()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    stream, buffer = connection.makefile("rb"), memoryview(bytearray(MAX_BYTES))
    while header := stream.read(HEADER.size):
        request_bytes, reply_bytes = HEADER.unpack(header)
        stream.readinto(buffer[:request_bytes])
        connection.sendall(buffer[:reply_bytes])


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
