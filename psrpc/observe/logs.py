"""Log lines that say which process wrote them, as text or JSON."""

import json
import logging
import os
import re
import sys
from datetime import UTC, datetime

from psrpc.errors import InvalidArgumentError
from psrpc.observe import trace

LEVELS = ("debug", "info", "warning", "error", "critical")
FORMATS = ("text", "json")
JSON_START = b'{"time": "'
"""How each JSON line begins."""
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")

_who: dict[str, str | int | None] = {"role": None, "name": None, "rank": None}


def identify(role: str, name: str | None = None) -> None:
    """Name this process in logs and traces."""
    _who.update(role=role, name=name)
    trace.name_process(_describe())


def set_rank(rank: int | None) -> None:
    """A session has opened. A process with several ranks goes by the latest."""
    if rank is not None:
        _who.update(role=_who["role"] or "worker", rank=rank)
    trace.name_process(_describe())


def configure(*, is_command: bool = False) -> None:
    """Apply PS_VERBOSE, PSRPC_LOG_LEVEL and PSRPC_LOG_FORMAT. Without them, a program's logging is left alone."""
    level, form = _choice("PSRPC_LOG_LEVEL", LEVELS), _choice("PSRPC_LOG_FORMAT", FORMATS)
    verbosity = os.environ.get("PS_VERBOSE", "").strip() or "0"
    if not re.fullmatch("[0-9]{1,9}", verbosity):
        raise InvalidArgumentError(f"PS_VERBOSE must be 0, 1 or 2, not {verbosity!r}")
    if int(verbosity):
        level = "debug" if int(verbosity) > 1 or level == "debug" else "info"
    if not (level or form or is_command):
        return
    logger = logging.getLogger("psrpc")
    if level:
        logger.setLevel(level.upper())
    _handler.setFormatter(_Json() if form == "json" else _Text())
    # In a command, what gRPC, asyncio and plugins log must have the same form.
    if is_command:
        logger.removeHandler(_handler)
        logging.root.addHandler(_handler)
    elif _handler not in logging.root.handlers:
        logger.addHandler(_handler)


def printable(text: str) -> str:
    """Peers choose some of the names that are shown, and must not forge lines or drive the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def _choice(variable: str, choices: tuple[str, ...]) -> str:
    if (text := os.environ.get(variable, "").strip().lower()) not in ("", *choices):
        raise InvalidArgumentError(f"{variable} must be one of {', '.join(choices)}, not {text!r}")
    return text


def _describe() -> str:
    role, name, rank = _who.values()
    return " ".join(
        filter(None, [str(role or "client"), str(name or ""), f"rank {rank}" * (rank is not None)])
    )


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(f"{self.formatTime(record)} {record.levelname} [{_describe()}] {record.message}")


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            **_who,
            "role": _who["role"] or "client",
            "pid": record.process,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info and record.exc_info[0]:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            if logging.root.handlers and self not in logging.root.handlers:
                # The program's own handlers come next, and writing here too would double each line.
                record.msg, record.args = f"[{_describe()}] {record.getMessage()}", None
            else:
                sys.stderr.write(self.format(record) + "\n")  # Looked up now: a progress bar replaces it.
                sys.stderr.flush()
        except Exception:
            self.handleError(record)


_handler = _Handler()
