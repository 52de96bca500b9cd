"""Checks that a checkpoint equals a state that the guarantees allow."""

from collections import Counter
from functools import partial

import numpy as np

from psrpc.protocol.wire import clocks
from psrpc.protocol.wire.operation import PULL, PUSH
from tests.simulator import ledger, reference
from tests.simulator.plan import LEDGER_COLUMNS, MODEL, RAGGED
from tests.simulator.rollbacks import eras_during


def check_snapshot(saved, history, world):
    tables = {table_id: saved.contents[name].rows() for name, table_id in saved.table_ids.items()}
    for table_id, rows in tables.items():
        if table_id in history:
            spec, records = history[table_id]
            where = f"{spec.name!r} in {saved.describe()}"
            era = eras_during(world.eras[table_id], saved.started_s, saved.started_s)[0]
            writes = [record for record in records if record.kind != PULL]
            if spec.consistency != "sync":
                _check_ledger(spec, writes, rows, saved, partial(_is_before, saved), None, where, era)
            else:
                _check_rounds(spec, records, writes, rows, saved, world.plan.workers, where, era)
    for ids in world.ragged_ids:
        if tables.keys() >= set(ids):
            parts = [{key: row[0] for key, row in tables[each].items()} for each in ids]
            assert parts[0] == parts[1], f"a value of {RAGGED[0].name!r} is torn in {saved.url}"


def _is_before(saved, record):
    return record.finished_s < saved.started_s


def _check_rounds(spec, records, writes, rows, saved, workers, where, era):
    """There is one round, no earlier than any that was complete before the save, at which every shard is cut."""
    done = [each for each in records if each.succeeded and each.clock and _is_before(saved, each)]
    pushed = Counter(clock for clock, _ in {(each.clock, each.rank) for each in done if each.kind == PUSH})
    complete = [clock for clock, count in pushed.items() if count == workers]
    complete += [each.clock for each in done if each.kind == PULL and each.keys]
    least = max(complete, default=clocks.START)
    problem = None
    for cut in sorted({least, *(write.clock for write in writes if write.clock and write.clock > least)}):
        try:
            if spec.name == MODEL:
                return reference.check_cut(spec, workers, records, rows, cut, where, era)

            def is_due(write, cut=cut):
                is_early = _is_before(saved, write)
                if write.clock is None:
                    return is_early
                return write.clock < cut or (write.clock == cut and (write.kind == PUSH or is_early))

            return _check_ledger(spec, writes, rows, saved, is_due, cut, where, era)
        except AssertionError as error:
            problem = problem or error
    raise AssertionError(f"the shards are at no one round from {least} on; at that one, {problem}")


def _check_ledger(spec, writes, rows, saved, is_due, cut, where, era):
    must = may = 0
    for write in writes:
        must |= (write.succeeded and is_due(write)) << write.column
        is_in_cut = cut is None or write.clock is None or write.clock <= cut
        # A head may apply a write, save it and die. The resend can then be refused, as when its table is dropped.
        was_refused = write.was_refused and write.finished_s <= saved.finished_s
        may |= (write.started_s <= saved.finished_s and not was_refused and is_in_cut) << write.column
    keys = sorted({key for write in writes for key in write.keys})
    values = np.array([rows.get(key, np.zeros(LEDGER_COLUMNS, np.int32)) for key in keys])
    if keys:
        ledger.check_rows(spec, writes, keys, values, must, may, where, era)
