"""Calls that need a second client, which may be of the other version."""

import numpy as np
import pytest

import psrpc
from tests.upgrade.rows import TIMEOUT_S, make_keys, make_rows, same

RANKS = 2
STEPS = 8
STALENESS = 1


def work(address, lane, name, rank):
    with psrpc.connect(
        address, rank=rank, workers=RANKS, group=name, transport=lane, timeout_s=TIMEOUT_S
    ) as ps:
        _sync_rounds(ps, f"{name}/sync")
        _bounded_steps(ps, f"{name}/bounded")
        _read_what_the_other_wrote(ps, f"{name}/shared")
        _use_a_table_that_the_other_dropped(ps, f"{name}/dropped")


def _sync_rounds(ps, name):
    sums = ps.table(name, 3, dtype="int32", consistency="sync")
    optimizer = psrpc.optim.SGD(lr=0.5, momentum=0.5)
    model = ps.tensor(f"{name}/model", (2500, 3), optimizer=optimizer, consistency="sync", reduce="mean")
    rows = make_rows(keys := make_keys(2500), 3, "int32")
    mine, weights, velocity = (1 + 2 * ps.rank) * rows, 0 * rows, 0 * rows
    for step in range(1, STEPS + 1):
        if step % 2:
            ps.push_many({sums: (keys, mine), model: mine})
            pulled = ps.pull_many({sums: keys, model: None})
        else:
            sums.push(keys, mine)
            pulled = {sums: sums.pull(keys), model: model.push_pull(mine)}
        velocity = 0.5 * velocity + 2 * rows
        weights = weights - 0.5 * velocity
        same(pulled[sums], 4 * step * rows)
        same(pulled[model], weights)
    # An empty push ends a round too, and an edit takes effect between two rounds.
    if ps.rank:
        sums.push(keys[:0], rows[:0])
    else:
        sums.assign(keys, rows)
        sums.push(keys, rows)
    same(sums.pull(keys), 2 * rows)


def _bounded_steps(ps, name):
    table = ps.table(name, RANKS, dtype="int64", consistency="bounded", max_staleness=STALENESS)
    keys, mine = make_keys(100), np.tile(np.arange(RANKS) == ps.rank, (100, 1)).astype(np.int64)
    for step in range(1, STEPS + 1):
        table.push_async(keys, mine)
        pulled = table.pull(keys)
        assert (pulled[:, ps.rank] == step).all() and pulled.min() >= step - STALENESS, pulled
    ps.barrier()
    same(table.pull(keys), np.full((100, RANKS), STEPS))


def _read_what_the_other_wrote(ps, name):
    """Clients decide where a key goes, and how tensors and ragged values are cut into rows."""
    tables = [ps.table(f"{name}/{rank}", 5) for rank in range(RANKS)]
    tensors = [ps.tensor(f"{name}/tensor-{rank}", (2000, 5)) for rank in range(RANKS)]
    ragged = [ps.ragged_table(f"{name}/ragged-{rank}", 20) for rank in range(RANKS)]
    rows, lengths = make_rows(keys := make_keys(2000), 5), np.arange(1, 21)
    values = rows.ravel()[: lengths.sum()]
    ps.push_many({tables[ps.rank]: (keys, rows), tensors[ps.rank]: rows})
    ragged[ps.rank].push(keys[:20], values, lengths)
    ps.barrier()
    same(tables[other := 1 - ps.rank].pull(keys), rows)
    same(tensors[other].pull(), rows)
    same(ragged[other].pull(keys[:20])[0], values)


def _use_a_table_that_the_other_dropped(ps, name):
    """A server refuses one operation of a request, and applies those around it."""
    before, dropped, after = (ps.table(f"{name}/{ps.rank}/{at}", 3) for at in range(3))
    rows = make_rows(keys := make_keys(41), 3)
    ps.barrier()
    ps.drop_table(f"{name}/{1 - ps.rank}/1")
    ps.barrier()
    with pytest.raises(psrpc.Error, match="dropped"):
        ps.push_many(dict.fromkeys((before, dropped, after), (keys, rows)))
    with pytest.raises(psrpc.InvalidArgumentError, match="dropped"):
        ps.pull_many(dict.fromkeys((before, dropped, after), keys))
    same(before.pull(keys), rows)
    same(after.pull(keys), rows)
