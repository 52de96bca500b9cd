"""Putting off Python's signal handlers while the main thread is inside a session.

A handler runs between any two lines. There, Ctrl-C would leave a request half sent or a lock held, and a
handler that flushes or saves a checkpoint would wait for the very call that it interrupted.

Python cannot change a handler without resetting the system's action for that signal too. That would undo
`faulthandler.register` or `signal.siginterrupt`, so the action is put back each time.
"""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable
from itertools import compress
from types import FrameType
from typing import Any, TypeVar

_T = TypeVar("_T")
_NUMBERS = tuple(
    int(getattr(signal, f"SIG{name}")) for name in ("INT", "TERM", "HUP", "USR1", "USR2", "ALRM")
)
# The public functions wrap these, and spend microseconds on making enums.
_raw = sys.modules.get("_signal", signal)
_get_handler, _set_handler = _raw.getsignal, _raw.signal
_sigaction = ctypes.PyDLL(None).sigaction
_actions = {number: ctypes.create_string_buffer(256) for number in _NUMBERS}  # Fits any `struct sigaction`.

arrived: list[int] = []
"""Signals whose handlers are waiting."""
_handlers: dict[int, Any] = {}
_held: list[int] = []
_main = threading.main_thread().ident
_is_holding = False


def uninterrupted(work: Callable[..., _T], *arguments: object) -> _T:
    """For whatever takes a session's lock in a caller's thread."""
    is_holding = hold()
    try:
        return work(*arguments)
    finally:
        if is_holding:
            release()


def hold() -> bool:
    """If this returns True, call `release` soon."""
    global _is_holding, _main
    if _is_holding or threading.get_ident() != _main:
        return False
    _is_holding = True
    try:
        for number in compress(_NUMBERS, map(callable, map(_get_handler, _NUMBERS))):
            if (handler := _get_handler(number)) is not _note:
                _handlers[number] = handler
            _sigaction(number, None, _actions[number])
            _held.append(number)
            _swap(number, _note)
    except BaseException as error:
        if isinstance(error, ValueError) and "main thread" in str(error):
            # A program that embeds Python may give `threading` the wrong idea of which thread that is.
            _is_holding, _main = False, None
            _held.clear()
            return False
        release()  # A handler that was not held yet has raised.
        raise
    return True


def release() -> None:
    """Put the handlers back, and run those whose signals came."""
    global _is_holding
    _is_holding = False
    try:
        while _held:
            _swap(number := _held[-1], _handlers[number])
            del _held[-1:]  # A handler that has used the client meanwhile has emptied the list.
    finally:
        if _held:  # A handler has raised.
            release()
        elif arrived:
            _run_arrived()


def _swap(number: int, handler: Any) -> None:
    try:
        _set_handler(number, handler)
    finally:
        _sigaction(number, _actions[number], None)


def _run_arrived() -> None:
    number = arrived.pop(0)
    try:
        _handlers[number](number, sys._getframe())
    finally:
        if arrived:
            _run_arrived()


def _note(number: int, frame: FrameType | None) -> None:
    if not _is_holding:  # `release` has not reached this one.
        _handlers[number](number, frame)
    elif number not in arrived:
        arrived.append(number)


def _after_fork() -> None:
    global _main
    _main = threading.get_ident()
    arrived.clear()
    if _is_holding:  # Another thread forked, and the one that would release is not here.
        release()


os.register_at_fork(after_in_child=_after_fork)
