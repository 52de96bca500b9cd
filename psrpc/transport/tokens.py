"""The tokens of one role. A caller presents all that it has, and a service admits it if they have one in common."""

import hmac
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from psrpc.errors import InvalidArgumentError

GRACE_S = 300.0
"""How long a replaced token stays good. Kubernetes takes up to two minutes to update every pod's file."""
MAX_IN_FILE, MAX_REPLACED = 2, 4
"""Tokens in a file, and replaced ones that are kept. Together they fit gRPC's 8 KiB of metadata."""
OTHER_TOKEN_KEY = "psrpc-other-token"

Metadata = tuple[tuple[str, str], ...]


@dataclass(frozen=True, repr=False)
class Tokens:
    given: tuple[str, ...] = ()
    replaced: dict[str, float] = field(default_factory=dict)
    """Tokens that have left the file, and when each is retired. Other processes may not have the new one yet."""

    @property
    def all(self) -> tuple[str, ...]:
        return (*self.given, *self.replaced)

    @property
    def metadata(self) -> Metadata:
        return tuple(
            (OTHER_TOKEN_KEY, token) if index else ("authorization", f"Bearer {token}")
            for index, token in enumerate(self.all)
        )

    def admit(self, metadata: Iterable[Any]) -> bool:
        return any(
            hmac.compare_digest(shown.encode(), token.encode())
            for shown in _presented(metadata)[: MAX_IN_FILE + MAX_REPLACED]
            for token in self.all
        )

    def renewed(self, given: tuple[str, ...], now_s: float) -> "Tokens":
        """If a token stays in the file, it bridges the change, and so the one that left needs no grace."""
        left = () if set(given) & set(self.given) else self.given
        ends = self.replaced | dict.fromkeys(left, now_s + GRACE_S)
        kept = [(token, end_s) for token, end_s in ends.items() if end_s > now_s and token not in given]
        return Tokens(given, dict(kept[-MAX_REPLACED:]))


def parse_token(text: object, what: str) -> str:
    token = text.strip() if isinstance(text, str) else ""
    if not (0 < len(token) <= 1024 and token.isascii() and token.isprintable()):
        raise InvalidArgumentError(f"the {what} must be 1 to 1024 printable ASCII characters")
    return token


def parse_file(content: bytes, what: str) -> tuple[str, ...]:
    lines = [parse_token(line.decode("latin-1"), what) for line in content.splitlines() if line.strip()]
    if len(lines) > MAX_IN_FILE or (len(lines) > 1 and any(line.startswith("#") for line in lines)):
        raise InvalidArgumentError(
            f"the {what}'s file must hold one or two tokens, one a line, and no comment"
        )
    return tuple(lines)


def _presented(metadata: Iterable[Any]) -> list[str]:
    return [
        value if key == OTHER_TOKEN_KEY else value.removeprefix("Bearer ")
        for key, value in metadata
        if key == OTHER_TOKEN_KEY or (key == "authorization" and value.startswith("Bearer "))
    ]
