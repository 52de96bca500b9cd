"""Checks a sync table, bit for bit, against minibatch SGD with momentum on one machine."""

from bisect import bisect_left, bisect_right
from itertools import groupby

import numpy as np

from psrpc.protocol.wire.operation import ASSIGN, DELETE, PULL, PUSH, SET_LR
from psrpc.store.layout import record_dtype
from tests.simulator.rollbacks import eras_during


def check_model(spec, workers, records, audit, eras, era):
    """Returns whether it could: the rows are known only if every worker's write succeeded, and met no restore."""
    if not (trained := _train(spec, workers, records, era)):
        return False
    for pull in records:
        if (eras[-1:] if pull is audit else eras_during(eras, pull.started_s, pull.finished_s)) != [era]:
            continue
        if pull is audit:
            candidates = trained[1][-1:]
        elif pull.kind == PULL and pull.succeeded and pull.clock and pull.client.was_never_expelled:
            candidates = _states_at(*trained, pull.clock)
        else:
            continue
        rows = zip(pull.keys, pull.values, strict=True)
        _check_rows(spec, rows, candidates, f"{pull.client.host}'s pull at clock {pull.clock}")
    return True


def check_cut(spec, workers, records, rows, clock, where, era):
    if trained := _train(spec, workers, records, era):
        zero, keys = np.zeros(spec.dim, np.float32), {key for record in records for key in record.keys}
        _check_rows(spec, [(key, rows.get(key, zero)) for key in keys], _states_at(*trained, clock), where)


def _states_at(clocks, states, clock):
    """Edits made after this round may or may not have arrived."""
    return states[bisect_left(clocks, (clock, True)) - 1 : bisect_right(clocks, (clock, True))]


def _check_rows(spec, rows, states, where):
    zero = np.zeros(spec.dim, np.float32)
    for key, row in rows:
        assert any(row.tobytes() == state.get(key, zero).tobytes() for state in states), (
            f"key {key} differs from one machine's: {where}"
        )


def _train(spec, workers, records, era):
    """The rows after each round and each edit, with (clock, is an edit) for each. None if a write failed."""
    writes = [record for record in records if record.kind != PULL and record.clock]
    writes = [write for write in writes if (write.keys or write.kind == SET_LR) and not era.has_undone(write)]
    if not all(write.succeeded and era.must_apply(write) for write in writes):
        return None
    zero, lr = np.zeros(spec.dim, np.float32), spec.optimizer.lr
    rows, velocities = {}, {}
    if era.content:
        lr = era.content.lr
        for key, entry in era.content.entries.items():
            rows[key], velocities[key] = np.frombuffer(entry.record, record_dtype(spec))[0]
    clocks, states = [((0, 0), False)], [dict(rows)]
    writes = sorted(writes, key=lambda write: (write.clock, write.kind != PUSH, write.rank))
    for (clock, is_edit), group in groupby(writes, key=lambda write: (write.clock, write.kind != PUSH)):
        totals = {}
        for write in group:
            if write.kind == SET_LR:
                lr = write.values
            for position, key in enumerate(write.keys):
                if write.kind == PUSH:
                    totals[key] = totals.get(key, zero) + write.values[position]
                elif write.kind == ASSIGN:
                    rows[key] = write.values[position]
                elif write.kind == DELETE:
                    rows[key] = velocities[key] = zero
            if is_edit:
                clocks.append((clock, True))
                states.append(dict(rows))
        for key, total in totals.items():
            gradient = total / workers if spec.reduce == "mean" else total
            velocities[key] = spec.optimizer.momentum * velocities.get(key, zero) + gradient
            rows[key] = rows.get(key, zero) - lr * velocities[key]
        if not is_edit:
            clocks.append((clock, False))
            states.append(dict(rows))
    return clocks, states
