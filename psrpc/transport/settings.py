"""Reading numbers and flags from the environment, and ps-lite's variables that tune the wire."""

import os
from dataclasses import dataclass, field

from psrpc.errors import InvalidArgumentError
from psrpc.protocol.wire.resend import ResendPolicy


def number(variable: str, default: float, low: float, high: float) -> float:
    if not (text := os.environ.get(variable, "").strip()):
        return default
    try:
        if low <= (value := float(text)) <= high:
            return value
    except ValueError:
        pass
    raise InvalidArgumentError(f"{variable} must be a number from {low:g} to {high:g}, not {text!r}")


def whole(variable: str, low: int = 0) -> int:
    text = os.environ.get(variable, "").strip()
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) >= low):
        found = f"not {text!r}" if text else "but it is not set"
        raise InvalidArgumentError(f"{variable} must be a whole number from {low}, {found}")
    return int(text)


def flag(variable: str) -> bool:
    text = os.environ.get(variable, "").strip().lower()
    if text not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise InvalidArgumentError(f"{variable} must be 1 or 0, not {text!r}")
    return text in ("1", "true", "yes", "on")


def wants_rdma() -> bool:
    """Whether ps-lite would have used RDMA."""
    return os.environ.get("DMLC_PS_VAN_TYPE", "").strip().lower() == "ibverbs"


@dataclass(frozen=True)
class Settings:
    drop_percent: float = 0
    resend: ResendPolicy = field(default_factory=ResendPolicy)
    window_requests: int = 1024

    @classmethod
    def from_environment(cls) -> "Settings":
        timeout_s = number("PS_RESEND_TIMEOUT", 0, 0, 3_600_000) / 1000
        return cls(
            drop_percent=number("PS_DROP_MSG", 0, 0, 100),
            resend=ResendPolicy(bool(number("PS_RESEND", 1, 0, 2**31)), timeout_s or None),
            window_requests=min(int(number("DMLC_PS_WATER_MARK", 0, 0, 2**31)) or cls.window_requests, 2**14),
        )
