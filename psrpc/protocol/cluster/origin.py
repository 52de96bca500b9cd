"""What a call to the scheduler was meant for. A retry may reach another cluster, or one that was restored."""

from collections.abc import Iterable
from typing import NamedTuple

from psrpc.errors import InvalidArgumentError

_KEYS = ("psrpc-cluster", "psrpc-session", "psrpc-version")


class Origin(NamedTuple):
    """It travels as gRPC metadata. An empty field is not checked."""

    cluster_id: str = ""
    session: int = 0
    version: int = 0
    """The scheduler's, just before the first attempt."""

    @classmethod
    def from_metadata(cls, metadata: Iterable[tuple[str, str | bytes]]) -> "Origin":
        given = dict(metadata)
        cluster_id, session, version = (given.get(key, "") for key in _KEYS)
        try:
            return cls(str(cluster_id), int(session or 0), int(version or 0))
        except ValueError:
            raise InvalidArgumentError(f"the metadata {_KEYS[1]} and {_KEYS[2]} must be integers") from None

    def to_metadata(self) -> tuple[tuple[str, str], ...]:
        return tuple((key, str(value)) for key, value in zip(_KEYS, self, strict=True) if value)

    def predates(self, version: int) -> bool:
        """Ids are versions, so this also tells whether a table or a server is newer than the call."""
        return 0 < self.version < version
