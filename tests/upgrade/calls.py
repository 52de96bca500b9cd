"""Every kind of call that a client outside a group can make, with its exact result. Both versions run these."""

import asyncio
import time

import numpy as np
import pytest

import psrpc
from tests.upgrade.rows import TIMEOUT_S, make_keys, make_rows, same, stored

DTYPES = "float32", "float64", "int32", "int64"
CALLS = {}


def call(function):
    CALLS[function.__name__] = function
    return function


def run(kind, address, lane, name):
    if asyncio.iscoroutinefunction(function := CALLS[kind]):
        return asyncio.run(_run_in_asyncio(function, address, lane, name))
    with psrpc.connect(address, transport=lane, timeout_s=TIMEOUT_S) as ps:
        return function(ps, name)


async def _run_in_asyncio(function, address, lane, name):
    async with psrpc.aio.connect(address, transport=lane, timeout_s=TIMEOUT_S) as ps:
        await function(ps, name)


@call
def push_and_pull(ps, name):
    # Rows of 4 and 12 bytes leave arrays that need padding.
    for dtype, dim in zip(DTYPES, (3, 2, 1, 5), strict=True):
        table = ps.table(f"{name}/{dtype}", dim, dtype=dtype)
        for first, count in enumerate((0, 1, 7, 301)):
            rows = make_rows(keys := make_keys(count, 1000 * first), dim, dtype)
            same(table.pull(keys), 0 * rows)
            table.push(keys, rows)
            same(table.pull(keys[::-1]), rows[::-1])
            same(table.push_pull(np.tile(keys, 2), np.tile(rows, (2, 1))), np.tile(3 * rows, (2, 1)))
            pushed, both = table.push_async(keys, rows), table.push_pull_async(keys, rows, priority=1)
            pulled = table.pull_async(keys, out := np.empty_like(rows), copy=False)
            same(both.result(), 5 * rows)
            pushed.result(), pulled.result()
            same(out, 5 * rows)


@call
def many_tables_at_once(ps, name):
    tensor, whole = ps.tensor(f"{name}/tensor", (3, 5)), make_rows(make_keys(3), 5)
    pushes = {}
    for at, count in enumerate((33, 0, 1, 1500, 5, 64, 2, 1100)):
        table = ps.table(f"{name}/{at}", 1 + at, dtype=DTYPES[at % 4])
        pushes[table] = (keys := make_keys(count, at)), make_rows(keys, table.dim, table.dtype)
    pulls = {table: keys for table, (keys, _) in pushes.items()} | {tensor: None}
    for step in (1, 3):
        ps.push_many(pushes | {tensor: whole})
        first = ps.pull_many(pulls)
        pushed, second = ps.push_many_async({tensor: whole} | pushes), ps.pull_many_async(pulls)
        for times, pulled in ((step, first), (step + 1, second.result())):
            same(pulled[tensor], times * whole)
            for table, (_, rows) in pushes.items():
                same(pulled[table], times * rows)
        pushed.result()


@call
def pipelined_small_pushes(ps, name):
    """A client joins these into few requests. Momentum shows whether each still steps alone, and in order."""
    counts, keys = ps.table(f"{name}/counts", 3, dtype="int32"), make_keys(50)
    model = ps.table(f"{name}/model", dtype="float64", optimizer=psrpc.optim.SGD(lr=0.5, momentum=0.5))
    rows, sums = make_rows(keys, 3, "int32"), np.zeros((50, 3), np.int32)
    weights, velocity = np.zeros((50, 1)), np.zeros((50, 1))
    for step in range(1000):
        counts.push_async(keys[some := slice(step % 47, step % 47 + 1 + step % 3)], rows[some])
        sums[some] += rows[some]
        if step < 300:
            model.push_async(keys[some], rows[some, :1] + step)
            velocity[some] = 0.5 * velocity[some] + rows[some, :1] + step
            weights[some] -= 0.5 * velocity[some]
    same(counts.pull(keys), sums)
    same(model.pull(keys), weights)
    ps.flush()


@call
def edits_and_scans(ps, name):
    table = ps.table(name, 2, optimizer=psrpc.optim.SGD(lr=0.5), init=psrpc.init.Constant(8))
    rows = make_rows(keys := np.sort(make_keys(600)), 2)
    table.push(keys, rows)
    table.set_lr(0.25)
    table.push(keys, rows)
    expected = 8 - 0.75 * rows
    table.assign(keys[:100], rows[:100])
    expected[:100] = rows[:100]
    table.delete(keys[500:])
    expected[500:] = 8
    same(table.pull(keys), expected)
    assert table.size() == 500
    stored_keys, stored_rows = stored(table)
    same(stored_keys, keys[:500])
    same(stored_rows, expected[:500])


@call
def tensors(ps, name):
    tensor = ps.tensor(name, (1000, 13), optimizer=psrpc.optim.SGD(lr=0.5))
    whole = make_rows(make_keys(1000), 13)
    tensor.assign(whole)
    tensor.push(whole)
    same(tensor.pull(), 0.5 * whole)
    tensor.set_lr(2)
    same(tensor.push_pull(whole), -1.5 * whole)
    tensor.assign_async(8 * whole)
    tensor.push_async(whole)
    same(tensor.push_pull_async(whole).result(), 4 * whole)
    same(tensor.pull_async().result(), 4 * whole)


@call
def ragged_tables(ps, name):
    table = ps.ragged_table(name, 40, optimizer=psrpc.optim.SGD(lr=0.5))
    keys, lengths = make_keys(40), np.arange(1, 41)
    values = np.arange(lengths.sum(), dtype=np.float32)
    table.assign(keys, values, lengths)
    table.set_lr(2)
    table.push(keys, values, lengths)
    same(table.pull(keys, lengths)[0], -values)
    table.delete(keys[:1])
    pulled, pulled_lengths = table.pull(keys)
    same(pulled, -values[1:])
    same(pulled_lengths, [0, *lengths[1:]])
    assert table.size() == 39


@call
def codecs(ps, name):
    # Every codec carries these whole: two numbers in eight, of which the larger is 127.
    rows = np.zeros((1100, 8), np.float32)
    rows[:, 1], rows[:, 6:7] = 127, make_rows(keys := make_keys(1100), 1)
    tables = [
        ps.table(f"{name}/{at}", 8, codec=codec)
        for at, codec in enumerate(("fp16", "bf16", None, "int8", "topk:0.25"))
    ]
    for table in tables:
        table.push(keys, rows)
        same(table.pull(keys), rows)
        same(table.push_pull(keys, rows), 2 * rows)
    ps.push_many(dict.fromkeys(tables, (keys, rows)))
    for pulled in ps.pull_many(dict.fromkeys(tables, keys)).values():
        same(pulled, 3 * rows)


@call
def table_limits(ps, name):
    rows = make_rows(keys := make_keys(1000), 2)
    admitting = ps.table(f"{name}/admitting", 2, admit_after=3)
    for count in (1000, 600, 300, 300):
        admitting.push(keys[:count], rows[:count])
    same(admitting.pull(keys), 2 * rows * (np.arange(1000) < 300)[:, None])
    assert admitting.size() == 300

    evicting = ps.table(f"{name}/evicting", 2, max_rows=256)
    evicting.push(keys, rows)
    kept_keys, kept_rows = stored(evicting)
    assert len(kept_keys) == evicting.size() == 256
    same(kept_rows, make_rows(kept_keys, 2))

    expiring = ps.table(f"{name}/expiring", 2, expire_after_s=0.05)
    expiring.push(keys, rows)
    deadline_s = time.monotonic() + TIMEOUT_S
    while expiring.size():
        assert time.monotonic() < deadline_s, "the rows did not expire"


@call
def pushes_of_the_keys_just_pulled(ps, name):
    """From 1,024 keys a server, such a push leaves its keys out. One with other keys must not."""
    table, other = ps.table(name, 2), ps.table(f"{name}/other", 2)
    rows, expected = make_rows(keys := make_keys(6001), 2), np.zeros((6001, 2), np.float32)
    first, last = slice(0, 6000), slice(1, 6001)
    for pulled, pushed in ((first, first), (first, first), (first, last), (last, last), (last, first)):
        same(table.pull(keys[pulled]), expected[pulled])
        table.push(keys[pushed], rows[pushed])
        other.push_async(keys[pushed], rows[pushed])
        expected[pushed] += rows[pushed]
    for _ in range(3):
        for each in ps.pull_many({table: keys, other: keys}).values():
            same(each, expected)
        ps.push_many({other: (keys, rows), table: (keys, rows)})
        expected += rows
    same(table.pull(keys), expected)
    same(other.pull(keys), expected)


@call
def calls_of_many_megabytes(ps, name):
    table, tensor = ps.table(name, 64), ps.tensor(f"{name}/tensor", (40_000, 64))
    rows = make_rows(keys := make_keys(40_000), 64)
    table.assign(keys, rows)
    same(table.pull(keys), rows)
    table.push(keys, rows)
    ps.push_many({table: (keys, rows), tensor: rows})
    same(table.push_pull(keys, rows), 4 * rows)
    same(tensor.push_pull(rows), 2 * rows)
    ps.drop_table(table.name)
    ps.drop_table(tensor.name)


@call
async def the_asyncio_client(ps, name):
    table, tensor = await ps.table(name, 3), await ps.tensor(f"{name}/tensor", (1500, 3))
    rows = make_rows(keys := make_keys(1500), 3)
    await asyncio.gather(*(table.push(keys[at : at + 15], rows[at : at + 15]) for at in range(0, 1500, 15)))
    same(await table.pull(keys), rows)
    await ps.push_many({table: (keys, rows), tensor: rows})
    same((await ps.pull_many({table: keys, tensor: None}))[tensor], rows)
    same(await table.push_pull(keys, rows), 3 * rows)


@call
def refusals(ps, name):
    model = ps.table(name, 2, optimizer=psrpc.optim.SGD(lr=1))
    rows = make_rows(keys := make_keys(40), 2)
    with pytest.raises(psrpc.InvalidArgumentError, match="dim"):
        ps.table(name, 3)
    with pytest.raises(psrpc.InvalidArgumentError):
        model.push(keys, rows * np.nan)
    # Only the servers know that this client is outside the table's group.
    synced = ps.table(f"{name}/sync", 2, consistency="sync")
    for refused in (
        lambda: synced.push(keys, rows),
        lambda: synced.push_pull(keys, rows),
        lambda: synced.push_async(keys, rows).result(),
    ):
        with pytest.raises(psrpc.InvalidArgumentError, match="group"):
            refused()
    same(synced.pull(keys), 0 * rows)
    same(model.push_pull(keys, rows), -rows)


def pass_the_memory_limit(address, lane):
    """Of one server with --max-memory=8MiB."""
    with psrpc.connect(address, transport=lane, timeout_s=TIMEOUT_S) as ps:
        table = ps.table("wide", 64)
        rows = make_rows(keys := make_keys(1000), 64)
        with pytest.raises(psrpc.ResourceExhaustedError, match="--max-memory") as raised:
            for first in range(0, 100_000, 1000):
                table.push(refused := make_keys(1000, first), rows)
        assert raised.value.applied == "none"
        pushes = [table.push_async(keys[at : at + 10], rows[at : at + 10]) for at in range(0, 1000, 10)]
        with pytest.raises(psrpc.ResourceExhaustedError):
            table.push_async(refused, rows).result()
        for push in pushes:
            push.result()
        same(table.pull(keys), 2 * rows)
        same(table.pull(refused), 0 * rows)
        ps.drop_table("wide")
