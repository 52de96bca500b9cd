"""Telling a program that has failed from one that has finished or was stopped."""

import sys


def is_failure(error: BaseException | None) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return isinstance(error, Exception | BaseExceptionGroup)


def has_crashed() -> bool:
    """For `atexit`: whether an exception is ending the program. Python keeps no trace of a `sys.exit`."""
    trace = getattr(sys, "last_traceback", None)
    # A prompt, a notebook and a test runner also keep their last exception there, and go on.
    is_fatal = trace is not None and trace.tb_frame.f_back is None and not hasattr(sys, "ps1")
    return is_fatal and is_failure(sys.last_value)
