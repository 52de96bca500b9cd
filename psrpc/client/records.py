"""Rows with their optimizer state, which a saved model needs. A record is as `store.layout` describes it."""

from collections.abc import Iterator

import numpy as np

from psrpc.client.blocking import Table
from psrpc.protocol.client.call import Call
from psrpc.protocol.client.steps import Step, Write
from psrpc.protocol.wire.operation import LOAD, SCAN, Array
from psrpc.store.layout import record_dtype


def read_records(table: Table) -> Iterator[tuple[Array, Array | None]]:
    """Blocks of stored keys and their records. The records are None if a server does not send them."""
    driver, opened, dtype = table._driver, table._table, record_dtype(table._spec)
    shard_count = driver.session.view.shards
    scans = [(shard, 0) for shard in range(shard_count)]
    while scans:
        shard, first_key = scans.pop()
        call = Call([opened], [scan := Step(opened.id, SCAN, first_key=first_key, with_state=True)])
        call.shards, call.shard_count = 1 << shard, shard_count
        driver.run(call)
        ((result, data),) = scan.results
        keys = np.frombuffer(data, np.uint64, len(data) // (8 + result.record_bytes))
        scans += [(shard, int(keys[-1]) + 1)] if result.count else []
        if len(keys):
            yield keys, np.frombuffer(data, dtype, len(keys), keys.nbytes) if result.record_bytes else None


def write_records(table: Table, keys: Array, records: Array) -> None:
    """Insert or overwrite rows and their state."""
    assert records.dtype == record_dtype(table._spec) and len(records) == len(keys)
    data = records.view(np.uint8).reshape(len(keys), records.itemsize)
    table._driver.run(Call([table._table], [Write(table._table.id, LOAD, keys, data, data.dtype)]))
