"""Many processes' output on one terminal, in whole lines that name their source."""

import asyncio
import os
import select
from concurrent.futures import ThreadPoolExecutor

from psrpc.observe.logs import JSON_START

MAX_LINE_BYTES = 2**20


class Output:
    def __init__(self) -> None:
        self._unfinished: dict[tuple[str, int], bytes] = {}
        self._writer = ThreadPoolExecutor(1)  # A reader that pauses must not stop the heartbeats.

    async def add(self, name: str, stream: int, data: bytes) -> None:
        """Raises BrokenPipeError if nobody reads the stream any more."""
        lines = (self._unfinished.pop((name, stream), b"") + data).splitlines(keepends=True)
        if lines and not lines[-1].endswith(b"\n"):  # After a carriage return, a line feed may yet come.
            if len(lines[-1]) < MAX_LINE_BYTES:
                self._unfinished[name, stream] = lines.pop()
            else:
                lines[-1] += b"\n"
        prefix = f"[{name}] ".encode()
        # A JSON log line names its process already, and must stay JSON.
        if text := b"".join([line if line.startswith(JSON_START) else prefix + line for line in lines]):
            await asyncio.get_running_loop().run_in_executor(self._writer, _write, stream, text)

    async def finish(self, name: str | None = None) -> None:
        """Write what one process, or any, has left without a line's end."""
        for source in [source for source in self._unfinished if name in (None, source[0])]:
            await self.add(*source, b"\n")


def _write(descriptor: int, text: bytes) -> None:
    left = memoryview(text)
    while left:
        try:
            left = left[os.write(descriptor, left) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
