"""What a rank does for the optimizer once it has run out of inputs, under PyTorch's `Join`."""

import threading
from collections.abc import Callable
from typing import Any

from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.nn.parallel import DistributedDataParallel

from psrpc.errors import Error


class Shadow(JoinHook):
    """Follows the other ranks in a thread.

    `Join` calls `main_hook` once for each of their forward passes, and any number of those make a step.
    """

    def __init__(self, follow: Callable[[], bool], finish: Callable[[], None]) -> None:
        """`follow` takes part in their next call, and returns False once every rank has joined."""
        self._follow, self._finish = follow, finish
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def main_hook(self) -> None:
        self._raise_error()
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="psrpc-join", daemon=True)
            self._thread.start()

    def post_hook(self, is_last_joiner: bool) -> None:
        thread, self._thread = self._thread, None
        if thread:
            thread.join()
        else:
            self._run()
        self._raise_error()
        self._finish()

    def _run(self) -> None:
        while True:
            try:
                if not self._follow():
                    return
            except Exception as error:
                self._error = self._error or error
                if not isinstance(error, Error):  # Otherwise the ranks can still meet, and would wait for it.
                    return

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error:
            raise error


class _Both(JoinHook):
    def __init__(self, *hooks: JoinHook) -> None:
        self._hooks = hooks

    def main_hook(self) -> None:
        for hook in self._hooks:
            hook.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        for hook in self._hooks:
            hook.post_hook(is_last_joiner)


def join_with(wrapper: DistributedDataParallel, other: Joinable) -> None:
    """Make `wrapper.join()` cover `other`, whose hook must not mind being run twice."""
    own = wrapper.join_hook

    def join_hook(**options: Any) -> JoinHook:
        return _Both(own(**options), other.join_hook(**options))  # type: ignore[no-untyped-call]

    wrapper.join_hook = join_hook  # type: ignore[method-assign]
