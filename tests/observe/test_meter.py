"""A server's totals, against a plain count of the same calls."""

import random
from collections import Counter, defaultdict

import numpy as np

from psrpc.protocol.wire.operation import ASSIGN, DELETE, PULL, PUSH
from psrpc.spec import DTYPES, TableSpec
from tests.protocol.rig import Rig, pull, push

BOUNDS = [0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024]


class Ledger:
    def __init__(self):
        self.totals, self.stalenesses = defaultdict(Counter), defaultdict(list)
        self._others = defaultdict(dict)  # By table and session: others' pushes since it pulled.

    def step(self, session, table, kind, count):
        totals, others = self.totals[table.id], self._others[table.id]
        step = (pull if kind == PULL else push)(table, range(count))
        step.kind = kind
        if kind == DELETE:
            step.values, step.width = None, 0
        direction = "pulled" if kind == PULL else "pushed"
        totals[f"keys_{direction}"] += count
        totals[f"bytes_{direction}"] += count * (8 + table.spec.row_bytes * (kind != DELETE))
        if kind == PULL:
            others[session] = 0
        elif kind == PUSH:
            self.stalenesses[table.id] += [others[session]] if session in others else []
            others.update({other: others[other] + 1 for other in others if other is not session})
        return step

    def check(self, meter, tables):
        loads = {load.name: load for load in meter.tables()}
        assert loads.keys() == {table.spec.name for table in tables}
        for table in tables:
            load, seen = loads[table.spec.name], np.array(self.stalenesses[table.id])
            assert Counter(dict(zip(load._fields[1:5], load[1:5], strict=True))) == self.totals[table.id]
            counts = [*[(seen <= bound).sum() for bound in BOUNDS], len(seen)]
            assert (list(load.staleness[0]), *load.staleness[1:]) == (BOUNDS, counts, seen.sum())
        load, total = meter.load(), sum(self.totals.values(), Counter())
        assert (load.keys_pushed, load.keys_pulled) == (total["keys_pushed"], total["keys_pulled"])
        assert load.bytes_moved == total["bytes_pushed"] + total["bytes_pulled"]


def test_totals_are_exact_with_many_tables_and_across_a_dropped_one():
    rng, rig, ledger = random.Random(0), Rig(), Ledger()
    specs = [TableSpec(f"t{at}", 1 + at % 5, DTYPES[at % 4]) for at in range(20)]
    sessions = [rig.connect(*specs)[0] for _ in range(3)]
    tables = list(sessions[0].tables.values())
    for dropped in (7, 0, 17):
        for _ in range(100):
            session, kind = rng.choice(sessions), rng.choice([PULL, PULL, PUSH, PUSH, PUSH, ASSIGN, DELETE])
            chosen = rng.sample(tables, rng.choice([1, 5, len(tables)]))
            rig.call(session, *[ledger.step(session, table, kind, rng.randint(1, 9)) for table in chosen])
        rig.cluster.drop_table(name := tables.pop(dropped).spec.name, 0)
        rig.publish()
        ledger.check(rig.meters["a"], tables)
        _, table = rig.connect(TableSpec(name, 7))
        tables.append(table)
        for session in sessions:
            session.tables[table.id] = table
        ledger.check(rig.meters["a"], tables)


def test_each_staleness_falls_in_its_bucket():
    rig, ledger = Rig(), Ledger()
    (slow, table), (fast, _) = (rig.connect(TableSpec("t")) for _ in range(2))
    rig.call(slow, ledger.step(slow, table, PULL, 1))
    edges = sorted({edge for bound in BOUNDS for edge in (bound, bound + 1)} | {2100})
    for gap in np.diff(edges, prepend=0):
        if gap:
            rig.call(fast, *[ledger.step(fast, table, PUSH, 1) for _ in range(gap)])
        rig.call(slow, ledger.step(slow, table, PUSH, 1))
    assert ledger.stalenesses[table.id] == edges
    ledger.check(rig.meters["a"], [table])
