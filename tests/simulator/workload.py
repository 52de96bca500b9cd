"""The scripts that clients run. They record every call."""

from dataclasses import replace
from functools import partial

import numpy as np

from psrpc.protocol.client.call import Call, OpenTable
from psrpc.protocol.client.coalesce import is_small_push
from psrpc.protocol.client.session import tick_call
from psrpc.protocol.client.steps import Pull, Step, Write
from psrpc.protocol.wire import clocks
from psrpc.protocol.wire.operation import ASSIGN, DELETE, ENTER, PULL, PUSH, SET_LR
from tests.simulator.history import Record
from tests.simulator.plan import CHURNED, DOOMED, MODEL, RAGGED

SHARED_KEYS = [0, 1, 2, 3, 4, 5, 2**63, 2**64 - 1]


class User:
    def __init__(self, client, history):
        self.client = client
        self.plan, self.rng = client.world.plan, client.world.rng
        self.tables = []
        self.rank = self.generation = 0
        self._history = history
        self._clocks = {}
        self._own_keys = []
        self._pulled = {}

    def connect(self, specs, **options):
        client = self.client
        opened = yield from client.open_session(**options)
        self.rank, self.generation = opened.rank, opened.generation
        # Only this session writes these, so the order of its assigns and deletes is known.
        self._own_keys = [1000 * opened.session, 1000 * opened.session + 1]
        tables = yield from client.ask("open_tables", opened.session, [spec.to_proto() for spec in specs])
        for definition in tables:
            spec = next(spec for spec in specs if spec.name == definition.spec.name)
            table = client.session.tables[definition.id] = OpenTable(definition.id, spec)
            self.tables.append(table)
            if spec.optimizer and table.id in client.world.restored:
                spec = replace(spec, optimizer=replace(spec.optimizer, lr=client.world.restored[table.id]))
            self._history.setdefault(definition.id, (spec, []))
            if opened.group and definition.group == opened.group:
                self._clocks[table] = table.clock = max(opened.generation, definition.claimed), 0
                if opened.returning:
                    yield from self._enter(table)
        return opened

    def call(self, *actions):
        """Submit (table, kind) or (table, kind, keys) as one call, and return its records."""
        steps, records = zip(*[self._step(*action) for action in actions], strict=True)
        tables = list(dict.fromkeys(action[0] for action in actions))
        call = Call(tables, list(steps))
        on_finish = partial(self._finished, steps, records)
        if is_small_push(call):
            self.client.coalesce(tables[0], steps[0], on_finish)
        else:
            call.priority = len(steps) * records[0].column % 3
            self.client.submit(call, on_finish)
        return records

    def shared_keys(self, table):
        """A restored table gets new ones, so that its history starts from empty rows."""
        salt = table.id << 40 if table.id in self.client.world.restored else 0
        return [key ^ salt for key in SHARED_KEYS]

    def maybe_wait(self):
        if self.rng.random() < 0.5:
            yield from self.client.flush()
        if self.rng.random() < 0.6:
            yield from self.client.doze(25 * self.plan.latency_s)

    def maybe_await_restore(self):
        """A worker's few steps would all be over before it."""
        world = self.client.world
        if world.restores_left and self.rng.random() < 0.5:
            yield from self.client.doze(1000 * self.plan.latency_s, world.awaiting_restore)

    def edit(self):
        table = self.rng.choice(self.tables)
        if table.spec.name != MODEL:
            self.call((table, self.rng.choice([ASSIGN, DELETE]), self.rng.sample(self._own_keys, 1)))
        elif self.rank == 0:
            self.call((table, self.rng.choice([ASSIGN, DELETE, SET_LR, SET_LR])))

    def barrier(self):
        client = self.client
        yield from client.flush()
        client.session.enter_barrier()
        self.generation = yield from client.ask("barrier", client.session.id, self.generation)
        client.session.leave_barrier(self.generation, client.world.now_s)
        self._clocks = {table: max(clock, (self.generation, 0)) for table, clock in self._clocks.items()}

    def close(self):
        yield from self.client.flush()
        yield from self.client.close_session()

    def _enter(self, table):
        step = Step(table.id, ENTER)
        self.client.submit(Call([table], [step]), lambda error: None)
        yield from self.client.flush()
        reached = [clocks.from_proto(result.clock) for result, _ in step.results]
        tick = tick_call(table)
        self._clocks[table] = table.clock = tick.clock = max([table.clock, *reached])
        self.client.submit(tick, lambda error: None)

    def _step(self, table, kind, keys=None):
        spec, rng = table.spec, self.rng
        records = self._history[table.id][1]
        column = records[-1].column + (records[-1].kind != PULL) if records else 0
        pulled = self._pulled.get(table) if kind == PUSH and keys is None and rng.random() < 0.5 else None
        if pulled:
            keys = list(dict.fromkeys(pulled))
        elif keys is None:
            keys = (
                []
                if kind == SET_LR
                else rng.sample(self.shared_keys(table) + self._own_keys, rng.randint(0, 5))
            )
        if kind == PUSH and table in self._clocks:
            self._clocks[table] = self._clocks[table][0], self._clocks[table][1] + 1
        if kind == PULL:
            self._pulled[table] = keys = keys + keys[: rng.choice([0, 0, 0, 2])]
        array, dtype = np.array(keys, np.uint64), np.dtype(spec.dtype)
        values = np.zeros((len(keys), spec.dim), dtype)
        if kind == PULL:
            step = Pull(table.id, spec, array, rng.choice([values, None]))
        elif kind == SET_LR:
            values = 0.5 ** rng.randint(0, 5)  # Products with a power of two are exact in any precision.
            step = Step(table.id, SET_LR, lr=values)
        elif kind == DELETE:
            step = Write(table.id, DELETE, array, None, dtype)
        else:
            if spec.name == MODEL:
                values[:] = np.array([rng.gauss() for _ in keys])[:, None] * np.arange(1, spec.dim + 1)
            else:
                values[:, column] = 1
            sent = pulled or keys + keys[: kind == PUSH and rng.random() < 0.2]
            rows = np.concatenate([values, np.zeros((len(sent) - len(keys), spec.dim), dtype)])
            step = Write(table.id, kind, np.array(sent, np.uint64), rows, dtype)
        clock, now_s = self._clocks.get(table), self.client.world.now_s
        records.append(
            Record(self.client, kind, keys, values, self.rank, self.generation, clock, column, now_s)
        )
        return step, records[-1]

    def _finished(self, steps, records, error):
        for step, record in zip(steps, records, strict=True):
            record.finished_s, record.error = self.client.world.now_s, error
            if record.kind == PULL and error is None:
                record.values = step.finish()


def worker(history, rank, phases, client):
    """Each step pushes once to every table. Workers take different numbers of steps between barriers."""
    user = User(client, history)
    plan, rng = user.plan, user.rng
    opened = yield from user.connect(plan.tables, workers=plan.workers, rank=rank)
    # A rank that returns may stand at different rounds in two tables, and so wait for those who wait for it.
    may_pull = not opened.returning or sum(spec.clocked for spec in plan.tables) < 2
    for phase in range(phases if user.tables else 0):
        if phase:
            yield from user.barrier()
            user.call(*[(table, PULL, user.shared_keys(table)) for table in user.tables])
            may_pull = True
        for _ in range(rng.randint(0, 5 - plan.phases)):
            yield from user.maybe_await_restore()
            for tables in [user.tables] if rng.random() < 0.5 else [[table] for table in user.tables]:
                pushes, pulls = ([(table, kind) for table in tables] for kind in (PUSH, PULL))
                style = rng.choice(["push", "push_pull", "push, pull"]) if may_pull else "push"
                user.call(*pushes, *(pulls if style == "push_pull" else []))
                if style == "push, pull":
                    user.call(*pulls)
            for table in user.tables:
                for _ in range(0 if table.spec.clocked else rng.choice([0, 0, 3])):
                    user.call((table, PUSH))
            if rng.random() < 0.3:
                user.edit()
            yield from user.maybe_wait()
    yield from user.close()


def outsider(history, client):
    """Belongs to no group, so its pushes to sync and bounded tables are refused."""
    user = User(client, history)
    yield from user.connect(user.plan.tables)
    for _ in range(user.rng.randint(1, 5) if user.tables else 0):
        table = user.rng.choice(user.tables)
        user.call((table, user.rng.choice([PUSH, PULL]), user.shared_keys(table)[1:4]))
        yield from user.maybe_wait()
    yield from user.close()


def ragged_writer(client):
    """Assigns one number to a key's rows in both tables, in one request, as a ragged table's handle does."""
    world = client.world
    opened = yield from client.open_session()
    made = yield from client.ask("open_tables", opened.session, [spec.to_proto() for spec in RAGGED])
    tables = [OpenTable(each.id, spec) for each, spec in zip(made, RAGGED, strict=True)]
    client.session.tables.update({table.id: table for table in tables})
    world.ragged_ids.add(tuple(table.id for table in tables))
    for number in range(1, 13):
        keys = np.array(world.rng.sample(SHARED_KEYS, 4), np.uint64)
        rows = [np.full((len(keys), table.spec.dim), number, np.int32) for table in tables]
        call = Call(
            tables, [Write(t.id, ASSIGN, keys, r, r.dtype) for t, r in zip(tables, rows, strict=True)]
        )
        call.is_one_request = True
        client.submit(call, lambda error: None)
        yield from client.flush()
        yield from client.doze(5 * world.plan.latency_s)
    yield from client.close_session()


def churner(is_wanted, client):
    """Writes for as long as saves go on. Its rows are checked only against the stores that hold them."""
    world, rng, specs = client.world, client.world.rng, client.world.plan.churned
    opened, tables, errors = (yield from client.open_session()), [], []
    while is_wanted():
        if not tables or any(errors):
            found = yield from client.ask("find_tables", opened.session, [spec.to_proto() for spec in specs])
            tables = [client.adopt(table) for table in found]
            errors.clear()
        (call := Call(tables, _any_write(rng, tables))).is_one_request = True
        client.submit(call, errors.append)
        yield from client.flush()
        yield from client.doze(rng.choice([3, 15, 60]) * world.plan.latency_s)
        if rng.random() < 0.02:
            yield from client.ask("drop_table", CHURNED)
            yield from client.doze(rng.choice([0, 60]) * world.plan.latency_s)
            tables = []
            if len(specs) == 1:
                specs = [replace(specs[0], dim=rng.choice([2, 3]))]
    yield from client.close_session()


def _any_write(rng, tables):
    """A ragged value is written to the first few of its tables, and deleted from all."""
    kind = rng.choice([PUSH, PUSH, PUSH, PUSH, ASSIGN, DELETE, DELETE, SET_LR])
    if kind == SET_LR and tables[0].spec.optimizer:
        return [Step(tables[0].id, SET_LR, lr=rng.random())]
    keys = np.array(rng.sample(range(20), rng.randint(1, 8)), np.uint64)
    if kind == DELETE:
        return [Write(table.id, DELETE, keys[:3], None, table.spec.number) for table in tables]
    number, kind = rng.randint(1, 10**6), ASSIGN if kind == SET_LR else kind
    return [
        Write(t.id, kind, keys, np.full((len(keys), t.spec.dim), number, t.spec.number), t.spec.number)
        for t in tables[: rng.randint(1, len(tables))]
    ]


def dropper(client):
    yield from client.sleep(client.world.plan.latency_s * client.world.rng.uniform(5, 40))
    yield from client.ask("drop_table", DOOMED)


def auditor(history, is_lost, audits, client):
    """Pulls every key that was ever written, the lost ones apart from the others."""
    user = User(client, history)
    yield from user.connect([spec for spec in user.plan.tables if spec.name != DOOMED])
    for table in user.tables:
        keys = sorted({key for record in history[table.id][1] for key in record.keys})
        for lost in (False, True):
            if chosen := [key for key in keys if is_lost(key) == lost]:
                audits[table.id, lost] = user.call((table, PULL, chosen))[0]
    yield from user.close()
