"""Checks which writes each pull of a ledger table saw. A set of writes is a mask, with one bit per column."""

from collections import defaultdict
from functools import partial

import numpy as np

from psrpc.protocol.wire.operation import DELETE, PULL, PUSH
from tests.simulator.rollbacks import check_any, eras_during


def check_ledger(spec, records, audit, eras, counts):
    writes = [record for record in records if record.kind != PULL]
    for pull in records:
        if pull.kind != PULL or not pull.succeeded or not pull.keys:
            continue
        must = may = 0
        for write in writes:
            if pull is audit:
                must |= write.succeeded << write.column
                may |= (not write.was_refused) << write.column
            else:
                must |= _must_see(spec, pull, write) << write.column
                may |= _may_see(spec, pull, write) << write.column
        where = f"{pull.client.host}'s pull of {spec.name!r} at {pull.started_s:.3f}, clock {pull.clock}"
        possible = eras[-1:] if pull is audit else eras_during(eras, pull.started_s, pull.finished_s)
        seen = check_any(
            possible, partial(check_rows, spec, writes, pull.keys, pull.values, must, may, where)
        )
        counts["pulls of restored rows"] += seen is not eras[0]
        counts["pulls that met a restore"] += len(possible) > 1


def check_rows(spec, writes, keys, values, must, may, where, era):
    """The rows are the era's first ones, with the writes of `must` that it owes, and none that it has undone."""
    if era.content is None:
        return _check_writes(spec, writes, keys, values, must, may, where)
    must &= sum(era.must_apply(write) << write.column for write in writes)
    may &= ~sum(era.has_undone(write) << write.column for write in writes)
    first, added = era.content.rows(), values.copy()
    for at, key in enumerate(keys):
        edits = sum(1 << write.column for write in writes if write.kind != PUSH and key in write.keys)
        if key in first and not edits & must:
            is_kept = (values[at] >= first[key]).all()
            assert is_kept or edits & may or spec.has_limits, f"key {key} lacks its restored row: {where}"
            added[at] -= first[key] * is_kept
    _check_writes(spec, writes, keys, added, must, may, f"{where}, after the restore at {era.began_s:.3f}")


def _check_writes(spec, writes, keys, values, must, may, where):
    """The rows show every write in `must`, and none outside `may`."""
    assert values.min() >= 0 and values.max() <= 1, f"a write was applied twice: {where}"
    touched, edits = defaultdict(int), defaultdict(list)
    for write in writes:
        for key in write.keys:
            touched[key] |= (write.kind != DELETE) << write.column
            if write.kind != PUSH:
                edits[key].append(1 << write.column)
    for key, row in zip(keys, np.packbits(values, axis=1, bitorder="little"), strict=True):
        seen, needed, allowed = int.from_bytes(row, "little"), must & touched[key], may & touched[key]
        if spec.has_limits:  # Any write may have been discarded or removed since.
            needed = 0
        for edit in edits[key]:  # It wipes out all before it.
            needed &= -edit if may & edit else -1
            allowed &= -edit if must & edit else -1
        assert not needed & ~seen, f"key {key} lacks {_name(writes, needed & ~seen)}: {where}"
        assert not seen & ~allowed, f"key {key} must not have {_name(writes, seen & ~allowed)}: {where}"


def _must_see(spec, pull, write):
    if not write.succeeded:
        return False
    if write.client is pull.client:
        return write.column < pull.column
    if 0 < write.generation < pull.generation:
        return True
    if pull.clock is None or write.clock is None:
        return False
    bound = pull.clock[0], max(pull.clock[1] - spec.max_staleness, 0)
    return write.clock <= bound if write.kind == PUSH else write.clock < bound


def _may_see(spec, pull, write):
    if write.started_s > pull.finished_s:
        return False
    is_lockstep = spec.consistency == "sync" and pull.clock and write.clock and pull.client.was_never_expelled
    return not is_lockstep or write.clock <= pull.clock


def _name(writes, mask):
    write = writes[mask.bit_length() - 1]
    return f"{write.client.host}'s write at {write.started_s:.3f}, clock {write.clock}"
