"""What a process owes to the one that started it."""

import contextlib
import logging
import os
import threading
import time

PARENT_VARIABLE = "PSRPC_PARENT_PID"
"""The process that this one must not outlive."""
READY_VARIABLE = "PSRPC_READY_FD"
"""A pipe to write to once the service is of use."""
GROUP_VARIABLE = "PSRPC_ONLY_GROUP"
"""The group of workers that the service must not outlive."""
DISMISSAL = "psrpc.dismiss"
"""The command that tells such a server that the group has ended."""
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


def only_group() -> str | None:
    return os.environ.get(GROUP_VARIABLE)


def hush() -> None:
    """The whole cluster is ending, so the loss of a peer is no news."""
    logging.getLogger("psrpc").setLevel(logging.ERROR)
