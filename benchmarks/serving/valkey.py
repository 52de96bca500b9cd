"""Lookups from Valkey, through redis-py and hiredis. A key is 8 bytes, and a value the row's own."""

import socket
import subprocess
import time
from typing import Any

import numpy as np
import redis

from benchmarks.serving.reads import Reads, System

START_S = 30


def _keys(rows: Any) -> list[bytes]:
    return [row.to_bytes(8, "little") for row in rows.tolist()]


class Lookups(System):
    def launch(self, load: Any) -> int:
        assert redis.utils.HIREDIS_AVAILABLE
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        command = ["valkey-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
        server = self.stack.enter_context(subprocess.Popen(command))
        self.stack.callback(server.kill)
        self._client = self.stack.enter_context(redis.Redis("127.0.0.1", port))
        end_s = time.monotonic() + START_S
        while not self._is_up(server.pid):
            assert server.poll() is None and time.monotonic() < end_s, "valkey-server did not start"
            time.sleep(0.05)
        for rows in load.chunks():
            self._client.mset(
                dict(zip(_keys(rows), map(np.ndarray.tobytes, load.initial(rows)), strict=True))
            )
        return server.pid

    def _is_up(self, pid: int) -> bool:
        try:
            return self._client.info("server")["process_id"] == pid
        except redis.ConnectionError:
            return False

    def connect(self, load: Any, lane: str) -> Reads:
        def look_up(keys: list[bytes]) -> Any:
            return np.frombuffer(b"".join(self._client.mget(keys)), np.float32).reshape(len(keys), -1)

        return Reads(load, [_keys(batch) for batch in load.batches], look_up)
