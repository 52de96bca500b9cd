"""Which faults come in which order. The seed alone decides."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement

KINDS = {
    "kill": "kill -9 a server",
    "freeze": "freeze a server until it is replaced, then wake it",
    "restart": "kill -9 a server and start it under its old name",
    "scheduler": "kill -9 the scheduler and start it again",
    "join": "add a server",
    "drain": "drain a server",
    "stop": "send a server SIGTERM",
    "checkpoint": "save a checkpoint, and check its rows",
    "restore": "restore a checkpoint, and go on from it",
    "pair": "two of these at once",
}
REMOVALS = ("kill", "drain", "stop")
CRASHES = ("kill", "restart", "freeze")
_ON_SERVERS = (*CRASHES, "drain", "stop")
# In a pair, the one that takes time comes first, so that the other falls in the middle of it.
_ORDER = ("join", "drain", "stop", "checkpoint", "restore", *CRASHES, "scheduler")
# A server cannot hand its shards over without the scheduler. A save and a restore only take turns.
_NO_PAIRS = {("drain", "scheduler"), ("stop", "scheduler"), ("checkpoint", "restore")}
_PAIRS_PER_DECK = 4


@dataclass(frozen=True)
class Fault:
    kind: str
    target: str
    delay_s: float
    """The time before it."""
    parts: tuple["Fault", ...] = ()
    """Of a pair."""


def faults(seed: int, servers: list[str]) -> Iterator[Fault]:
    """Every kind, in a shuffled order, again and again.

    `servers` are one more than the replicas. The cluster stays within a server of that size.
    """
    chance, live, started, replicas = random.Random(seed), list(servers), len(servers), len(servers) - 1

    def draw(kind: str, delay_s: float, spared: str = "") -> Fault:
        nonlocal started
        if kind == "join":
            live.append(target := f"server-{started}")
            started += 1
        elif kind in _ON_SERVERS:
            target = chance.choice([name for name in live if name != spared])
        else:
            target = "scheduler" if kind == "scheduler" else "tables"
        if kind in REMOVALS:
            live.remove(target)
        return Fault(kind, target, delay_s)

    while True:
        deck = [kind for kind in KINDS if kind not in ("join", "pair")] + ["pair"] * _PAIRS_PER_DECK
        chance.shuffle(deck)
        for kind in deck:
            if len(live) == len(servers) and chance.random() < 0.1:
                yield draw("join", chance.uniform(0.1, 0.5))
            kinds = chance.choice(_pairs(replicas, len(live) <= len(servers))) if kind == "pair" else (kind,)
            # The cluster must be able to heal without the servers that these take away.
            while len(live) - sum(each in _ON_SERVERS for each in kinds) < replicas:
                yield draw("join", chance.uniform(0.1, 0.5))
            if kind != "pair":
                yield draw(kind, chance.uniform(0.1, 0.5))
                continue
            parts = (first := draw(kinds[0], 0), draw(kinds[1], chance.uniform(0, 0.15), first.target))
            names = [f"{p.kind} {p.target}" if p.target.startswith("server") else p.kind for p in parts]
            yield Fault(kind, " + ".join(names), chance.uniform(0.1, 0.5), parts)


def _pairs(replicas: int, may_grow: bool) -> list[tuple[str, ...]]:
    """Those that a cluster promises to survive: it has more replicas than there are crashes."""
    return [
        pair
        for pair in combinations_with_replacement(_ORDER[0 if may_grow else 1 :], 2)
        if pair not in _NO_PAIRS
        and (pair[0] != pair[1] or pair[0] in _ON_SERVERS)
        and sum(kind in CRASHES for kind in pair) < replicas
    ]
