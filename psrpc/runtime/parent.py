"""How a service reports to the process that started it, and ends with it."""

import asyncio
import contextlib
import logging
import os
import threading
import time

PARENT_VARIABLE = "PSRPC_PARENT_PID"
"""The process that this one must not outlive."""
READY_VARIABLE = "PSRPC_READY_FD"
"""A pipe to write to once the service is ready."""
OWNER_VARIABLE = "PSRPC_OWNER_FD"
"""A pipe that is closed once the parent has no more use for the service."""
GROUP_VARIABLE = "PSRPC_ONLY_GROUP"
"""The group of workers that the service must not outlive."""
DISMISSAL = "psrpc.dismiss"
"""The command that tells such a server that the group has ended. A body says why the last save failed."""
_POLL_S = 0.25


def follow_parent() -> None:
    """Exit when the parent named in the environment has, even by kill -9."""
    if not (parent := int(os.environ.pop(PARENT_VARIABLE, 0))):
        return

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_S)
        os._exit(1)

    threading.Thread(target=watch, name="psrpc-parent", daemon=True).start()


def announce_ready() -> None:
    if descriptor := os.environ.pop(READY_VARIABLE, None):
        with contextlib.suppress(OSError), open(int(descriptor), "wb") as pipe:
            pipe.write(b".")


async def until_abandoned() -> None:
    """Return when the pipe of OWNER_VARIABLE is closed. With no such pipe, never."""
    events, abandoned = asyncio.get_running_loop(), asyncio.Event()
    if descriptor := int(os.environ.pop(OWNER_VARIABLE, 0)):
        events.add_reader(descriptor, abandoned.set)
    await abandoned.wait()
    events.remove_reader(descriptor)


def only_group() -> str | None:
    return os.environ.get(GROUP_VARIABLE)


def hush() -> None:
    """The whole cluster is ending, so the loss of a peer is no news."""
    logging.getLogger("psrpc").setLevel(logging.ERROR)
