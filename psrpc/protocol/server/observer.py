"""What a node tells whoever measures it. No decision depends on this."""

from psrpc.protocol.wire.columns import Columns


class Observer:
    def count(self, session: int, columns: Columns) -> None:
        """A live session's batch has reached its head."""

    def hold(self, session: int) -> None:
        """A reply now waits for a round to close."""

    def release(self, session: int) -> None:
        """That wait has ended."""
