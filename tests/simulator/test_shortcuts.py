"""The shortcuts may change how long a call takes to make, and nothing else."""

from collections import Counter
from unittest.mock import patch

from psrpc.protocol.client.session import Session
from psrpc.protocol.server.shortcut import Shortcut
from psrpc.spec import TableSpec
from tests.simulator.plan import LEDGER_COLUMNS
from tests.simulator.simulation import simulate
from tests.simulator.world import End

PLAN = {"tables": [TableSpec("t", LEDGER_COLUMNS, "int32")]}


def transcript(seed):
    """Every message of every stream, with its time and its sender."""
    messages, send = [], End.send_unreliably

    def record(end, *message):
        messages.append((end.process.world.now_s, end.process.host, *message))
        send(end, *message)

    with patch.object(End, "send_unreliably", record):
        return messages, simulate(seed, **PLAN)


def test_the_same_bytes_cross_the_wire_at_the_same_times_without_them():
    seeds, counts, answer = range(120), Counter(), Shortcut.answer

    def counted(*arguments):
        answered = answer(*arguments)
        counts["declined" if answered is False else "pushes" if answered is True else "pulls"] += 1
        return answered

    for seed in seeds:
        with patch.object(Shortcut, "answer", counted):
            messages, seen = transcript(seed)
        with (
            patch.object(Shortcut, "answer", lambda *_: False),
            patch.object(Session, "send_lone", lambda *_: False),
        ):
            assert transcript(seed)[0] == messages, f"seed {seed}"
        counts += seen
    wanted = "pushes", "pulls", "declined", "lone calls answered", "lone calls adopted"
    assert [name for name in (*wanted, "lone calls adopted half answered") if counts[name] < 5] == []
