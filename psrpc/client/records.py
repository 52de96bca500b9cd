"""Rows with their optimizer state, which a saved model needs. A record is as `store.layout` describes it."""

from collections.abc import Iterator

import numpy as np

from psrpc.client.blocking import Table
from psrpc.client.handles import scan
from psrpc.protocol.client.call import Call
from psrpc.protocol.client.steps import Write
from psrpc.protocol.wire.operation import LOAD, Array
from psrpc.store.layout import record_dtype


def read_records(table: Table) -> Iterator[tuple[Array, Array | None]]:
    """Blocks of stored keys and their records. The records are None if a server does not send them."""
    for keys, data in table._follow(scan(table._driver, table._table, with_state=True)):
        yield keys, data.view(record_dtype(table._spec)) if len(data) else None


def write_records(table: Table, keys: Array, records: Array) -> None:
    """Insert or overwrite rows and their state."""
    assert records.dtype == record_dtype(table._spec) and len(records) == len(keys)
    data = records.view(np.uint8).reshape(len(keys), records.itemsize)
    table._driver.run(Call([table._table], [Write(table._table.id, LOAD, keys, data, data.dtype)]))
