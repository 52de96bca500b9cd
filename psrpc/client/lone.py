"""A lone call, as the thread that waits for it sees it."""

import threading
import time

from psrpc.client.outcome import Outcome
from psrpc.protocol.client.call import Call, OpenTable
from psrpc.protocol.client.chunks import Pull, Write
from psrpc.protocol.client.lone_call import LoneCall
from psrpc.protocol.client.session import Session
from psrpc.runtime import signals
from psrpc.transport.readers import Readers


class AwaitedLoneCall(LoneCall):
    was_sent = False
    ordinary: tuple[Call, Outcome] | None = None
    """What it has become, if it was adopted."""

    def __init__(self, table: OpenTable, step: Write | Pull) -> None:
        LoneCall.__init__(self, table, step)
        self._gate = threading.Lock()
        self._gate.acquire()

    def wait(self, turn: Readers | None) -> None:
        """Until it is answered or adopted, or its patience ends. With a turn, read the answers too."""
        end_s = self.started_s + min(self.patience_s, signals.LONGEST_DELAY_S)
        if turn:
            turn.read_until(lambda: not self._gate.locked(), end_s)
        else:
            self._gate.acquire(timeout=max(end_s - time.monotonic(), 0))

    def wake(self) -> None:
        self._gate.release()

    def become_ordinary(self, session: Session) -> None:
        self.ordinary = call, outcome = Call([self.table], [self.step]), Outcome()
        call.waiters.append(outcome)
        session.adopt_lone(call)
        self.wake()
