import asyncio
from types import SimpleNamespace

import pytest

from psrpc.scheduler import pace
from tests.scheduler.desk import settle


@pytest.mark.parametrize(
    ("streams", "each_s", "pauses_s"),
    [(100, 0.0005, [0.4]), (1000, 0.001, [1]), (2, 0.5, [0.02]), (2, 0.00001, [])],
    ids=["in proportion", "at most a second", "short for a few", "none for quick work"],
)
async def test_the_pause_after_a_round(monkeypatch, streams, each_s, pauses_s):
    now_s, asked_s, events, rounds = 0, [], asyncio.get_running_loop(), pace.Pace(8)

    def call_later(pause_s, *call):
        asked_s.append(pause_s)
        events.call_soon(*call)

    async def send():
        nonlocal now_s
        await rounds.turn()
        now_s += each_s

    with monkeypatch.context() as patch:
        patch.setattr(pace, "time", SimpleNamespace(monotonic=lambda: now_s))
        patch.setattr(events, "call_later", call_later)
        for _ in range(2):
            await asyncio.gather(*(send() for _ in range(streams)))
            await settle()
    assert asked_s == pytest.approx(pauses_s)
