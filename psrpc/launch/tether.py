"""`tether.py PARENT PIPE COMMAND...` becomes COMMAND, which Linux then kills if PARENT dies.

Doing this between fork and exec could deadlock, as the agent has threads. It imports nothing of psrpc's, to be quick.
"""

import ctypes
import os
import signal
import sys

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def control_process(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def main(parent: int, pipe: int, command: list[str]) -> None:
    """If the command cannot be run, the reason goes to `pipe`."""
    control_process(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        sys.exit(1)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on.
        signal.signal(number, signal.SIG_DFL)
    os.set_inheritable(pipe, False)
    try:
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        os.write(pipe, os.fsencode(f"{command[0]}: {getattr(error, 'strerror', error)}"))
        sys.exit(127)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
