"""The floor: a step's bytes over a blocking TCP socket from Python, into reused buffers, with no store."""

import socket
import struct
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from benchmarks.contenders import Server, workloads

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
    """The server replies with the start of its one buffer, where the latest payloads lie."""

    def __init__(self, connection: socket.socket, load: workloads.Load) -> None:
        super().__init__(load)
        self.connection, self.unanswered = connection, 0
        self.ack = memoryview(bytearray(ACK_BYTES))
        self.pulled = memoryview(bytearray(load.values.nbytes))
        keys, values = [rows.tobytes() for rows in load.batches], load.values.tobytes()
        self.pushes = [request(ACK_BYTES, batch, values) for batch in keys]
        self.pulls = [request(len(self.pulled), batch) for batch in keys]

    def step(self, batch: int) -> None:
        workload = self.load.workload
        if workload.kind == "sparse":
            self.pull(batch)
        self.connection.sendmsg(self.pushes[batch])
        self.unanswered += 1
        if self.unanswered == workload.in_flight:
            receive(self.connection, self.ack)
            self.unanswered -= 1
        if workload.kind == "dense":
            self.pull(batch)

    def pull(self, batch: int) -> None:
        self.connection.sendmsg(self.pulls[batch])
        receive(self.connection, self.pulled)

    def settle(self) -> None:
        for _ in range(self.unanswered):
            receive(self.connection, self.ack)
        self.unanswered = 0

    def result(self) -> workloads.Values:
        return np.frombuffer(self.pulled, np.float32)

    def check(self) -> None:
        last = b"".join(self.pushes[(self.steps - 1) % len(self.pushes)][1:])
        echo = self.ack if self.load.workload.kind == "tiny" else self.pulled
        if self.load.workload.kind == "sparse":  # Its pull came before the last push.
            self.pull((self.steps - 1) % len(self.pulls))
        if bytes(echo) != last[: len(echo)]:
            raise workloads.WrongResultError(f"{self.load.workload.name}: the socket echoed other bytes")


@contextmanager
def launch() -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        descriptor = listener.fileno()
        server = subprocess.Popen([sys.executable, "-m", __name__, str(descriptor)], pass_fds=[descriptor])
        with socket.create_connection(listener.getsockname()) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            yield Server(server.pid, lambda load: Exchange(connection, load))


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
