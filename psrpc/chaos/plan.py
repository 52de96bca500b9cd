"""Which faults come in which order. The seed alone decides."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

KINDS = {
    "kill": "kill -9 a server",
    "freeze": "freeze a server until it is replaced, then wake it",
    "restart": "kill -9 a server and start it under its old name",
    "scheduler": "kill -9 the scheduler and start it again",
    "join": "add a server",
    "drain": "drain a server",
    "stop": "send a server SIGTERM",
}
_REMOVALS = ("kill", "drain", "stop")


@dataclass(frozen=True)
class Fault:
    kind: str
    target: str
    delay_s: float
    """The calm before it."""


def faults(seed: int, servers: list[str]) -> Iterator[Fault]:
    """Every kind once, in a shuffled order, again and again. The cluster stays within a server of its first size."""
    chance, live, started = random.Random(seed), list(servers), len(servers)
    while True:
        deck = [kind for kind in KINDS if kind != "join"]
        chance.shuffle(deck)
        while deck:
            must_grow = len(live) < len(servers) and deck[0] != "scheduler"
            may_grow = len(live) == len(servers) and chance.random() < 0.2
            kind = "join" if must_grow or may_grow else deck.pop(0)
            if kind == "join":
                live.append(target := f"server-{started}")
                started += 1
            else:
                target = "scheduler" if kind == "scheduler" else chance.choice(live)
            if kind in _REMOVALS:
                live.remove(target)
            yield Fault(kind, target, chance.uniform(0.1, 0.5))
