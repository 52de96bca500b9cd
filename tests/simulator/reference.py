"""Checks a sync table, bit for bit, against minibatch SGD with momentum on one machine."""

from bisect import bisect_left, bisect_right
from itertools import groupby

import numpy as np

from psrpc.protocol.wire.operation import ASSIGN, DELETE, PULL, PUSH, SET_LR


def check_model(spec, workers, records, audit):
    """Returns whether it could: the rows are known only if every worker's write succeeded."""
    writes = [record for record in records if record.kind != PULL and record.clock]
    if not all(write.succeeded for write in writes):
        return False
    clocks, states = _train(spec, workers, writes)
    zero = np.zeros(spec.dim, np.float32)
    for pull in records:
        if pull is audit:
            candidates = states[-1:]
        elif pull.kind == PULL and pull.succeeded and pull.clock and pull.client.was_never_expelled:
            # Edits made after this round may or may not have arrived.
            first = bisect_left(clocks, (pull.clock, True)) - 1
            candidates = states[first : bisect_right(clocks, (pull.clock, True))]
        else:
            continue
        for key, row in zip(pull.keys, pull.values, strict=True):
            assert any(row.tobytes() == state.get(key, zero).tobytes() for state in candidates), (
                f"key {key} differs from one machine's: {pull.client.host}'s pull at clock {pull.clock}"
            )
    return True


def _train(spec, workers, writes):
    """The rows after each round and each edit, with (clock, is an edit) for each."""
    zero, lr = np.zeros(spec.dim, np.float32), spec.optimizer.lr
    rows, velocities = {}, {}
    clocks, states = [((0, 0), False)], [{}]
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
