"""The launcher's end of its pipes to one host's agent."""

import asyncio
import contextlib
import json
import shlex
import sys
from collections.abc import AsyncIterator, Sequence
from typing import Any

from psrpc.errors import UnavailableError
from psrpc.launch.agent import GRACE_S, MARK
from psrpc.launch.hosts import Host

BEAT_S, PATIENCE_S = 5.0, 300.0
_AGENT = ("-P", "-m", "psrpc.launch.agent")
# ssh keeps the first value given, so the user's own options win.
_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=30", "ServerAliveInterval=10", "ServerAliveCountMax=6")
_MAX_LINE_BYTES = 2**23


def agent_command(host: Host, ssh: Sequence[str], python: str) -> list[str]:
    if not host.target:
        return [sys.executable, *_AGENT]
    options = [word for option in _SSH_OPTIONS for word in ("-o", option)]
    port = ["-p", str(host.port)] if host.port else []
    program = "~/" + shlex.quote(python[2:]) if python.startswith("~/") else shlex.quote(python)
    return [*ssh, *options, "-T", *port, host.target, f"exec {program} {shlex.join(_AGENT)} --remote"]


class Link:
    def __init__(self, process: asyncio.subprocess.Process, is_remote: bool) -> None:
        assert process.stdin and process.stdout and process.stderr
        self._process, self._orders = process, process.stdin
        self._reports, self.complaints = process.stdout, process.stderr
        self._beats = asyncio.create_task(self._beat()) if is_remote else None

    @classmethod
    async def open(cls, host: Host, command: list[str], environment: dict[str, str]) -> "Link":
        try:
            process = await asyncio.create_subprocess_exec(
                *command,
                env=environment,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.PIPE,
                limit=_MAX_LINE_BYTES,
                start_new_session=True,  # It must outlive whatever ends the launcher, to clean up.
            )
        except OSError as error:
            raise UnavailableError(
                f"cannot run {command[0]}: {error.strerror}; install it, or name another with --ssh"
            ) from None
        return cls(process, bool(host.target))

    def order(self, kind: str, **fields: Any) -> None:
        if not self._orders.is_closing():
            self._orders.write(json.dumps({"kind": kind, **fields}).encode() + b"\n")

    async def reports(self) -> AsyncIterator[dict[str, Any]]:
        async for line in self._reports:
            if (report := line.partition(MARK)[2]).endswith(b"\n"):
                yield json.loads(report)

    async def close(self) -> None:
        """Return once the agent has cleaned up."""
        if self._beats:
            self._beats.cancel()
        self._orders.close()
        try:
            await asyncio.wait_for(self._process.wait(), 4 * GRACE_S)
        except TimeoutError:
            with contextlib.suppress(ProcessLookupError):
                self._process.kill()

    async def _beat(self) -> None:
        while True:
            self.order("beat", patience_s=PATIENCE_S)
            await asyncio.sleep(BEAT_S)
