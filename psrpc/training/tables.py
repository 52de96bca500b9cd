"""A job's model while it lives on the servers."""

from collections.abc import Callable

import numpy as np

from psrpc.client.blocking import Client, Table
from psrpc.client.records import read_records, write_records
from psrpc.kernels.jit import Array
from psrpc.spec import TableSpec
from psrpc.store.layout import record_dtype
from psrpc.training.saved import Arrays, Saved, look_up

NAMES = ("weights", "factors")
NO_STATE = (
    "The model has no optimizer state, since a server is too old to send it; --init-from will estimate it"
)
_BYTES_AT_ONCE = 2**24


class ModelTables:
    """The weights' table, and the factors' if there is one. Making this creates or opens them."""

    def __init__(self, ps: Client, specs: list[TableSpec]) -> None:
        self._ps, self._specs = ps, specs
        self.names = [spec.name for spec in specs]
        self.tables = [
            ps.table(
                spec.name,
                spec.dim,
                optimizer=spec.optimizer,
                init=spec.init,
                consistency=spec.consistency,
                max_staleness=spec.max_staleness if spec.consistency == "bounded" else None,
            )
            for spec in specs
        ]
        self._keys_at_once = max(_BYTES_AT_ONCE // sum(8 + record_dtype(spec).itemsize for spec in specs), 1)

    def twin(self, prefix: str) -> "ModelTables":
        """Plain tables of the same shape, to hold a copy."""
        specs = [TableSpec(f"{prefix}/{spec.name.rpartition('/')[2]}", spec.dim) for spec in self._specs]
        return ModelTables(self._ps, specs)

    def copy_to(self, other: "ModelTables") -> None:
        for keys, weights in self.tables[0].items():
            other.tables[0].assign(keys, weights)
            for start in range(0, len(keys) if self.tables[1:] else 0, self._keys_at_once):
                some = keys[start : start + self._keys_at_once]
                other.tables[1].assign(some, self.tables[1].pull(some))

    def look_up(self, keys: Array) -> list[Array]:
        """Their rows. As in a saved model, only a key with a weight has factors."""
        weights, *factors = (table.pull(keys) for table in self.tables)
        return [weights, *(rows * weights.any(axis=1, keepdims=True) for rows in factors)]

    def download(self, rows_from: "ModelTables | None" = None) -> tuple[Arrays, Arrays]:
        """A model's arrays, and its state. The state is empty if a server is too old to send it."""
        columns = [
            _read(table, spec, at == 0)
            for at, (table, spec) in enumerate(zip(self.tables, self._specs, strict=True))
        ]
        source = rows_from or self
        weights = _read(source.tables[0], source._specs[0], True) if rows_from else columns[0]
        arrays = model_arrays(
            weights["keys"], weights["values"], *(table.pull for table in source.tables[1:])
        )
        is_whole = all(
            set(spec.state) <= set(found) for spec, found in zip(self._specs, columns, strict=True)
        )
        return arrays, model_state(columns) if is_whole else {}

    def upload(self, model: Saved) -> None:
        """Call it before any training. State that the model lacks starts at zero."""
        for name, table, spec in zip(NAMES, self.tables, self._specs, strict=False):
            known = model.state.get(f"{name}.keys", model.arrays["keys"])
            # A weight of 0 is not among the model's, yet FTRL keeps how close it is to leaving 0.
            every = np.union1d(model.arrays["keys"], known) if name == "weights" else model.arrays["keys"]
            for start in range(0, len(every), self._keys_at_once):
                keys = every[start : start + self._keys_at_once]
                records = np.zeros(len(keys), record_dtype(spec))
                (records["values"],) = look_up(model.arrays["keys"], keys, model.arrays[name])
                for column in spec.state:
                    if (state := model.state.get(f"{name}.{column}")) is not None:
                        (records[column],) = look_up(known, keys, state)
                write_records(table, keys, records)

    def drop(self) -> None:
        for name in self.names:
            self._ps.drop_table(name)


def model_arrays(keys: Array, weights: Array, pull_factors: Callable[[Array], Array] | None = None) -> Arrays:
    """The keys that have a weight, with their rows. Factors that were never pushed are not stored, yet they count."""
    used = weights.any(axis=1)
    arrays = {"keys": keys[used], "weights": weights[used]}
    return arrays | {"factors": pull_factors(arrays["keys"])} if pull_factors else arrays


def model_state(tables: list[Arrays]) -> Arrays:
    """From the columns of each table."""
    return {
        f"{name}.{column}": array
        for name, columns in zip(NAMES, tables, strict=False)
        for column, array in columns.items()
        if column != "values" and columns.keys() - {"keys", "values"}
    }


def _read(table: Table, spec: TableSpec, with_values: bool) -> Arrays:
    """Its columns, by ascending key."""
    blank = np.empty(0, record_dtype(spec))
    parts = {name: [blank[name]] for name in (*["values"] * with_values, *spec.state)}
    all_keys = [np.empty(0, np.uint64)]
    for keys, records in read_records(table):
        all_keys.append(keys.copy())
        if records is None:
            parts = {name: parts[name] for name in parts if name == "values"}
        for name, part in parts.items():
            part.append(table.pull(keys) if records is None else records[name].copy())
    keys = np.concatenate(all_keys)
    order = np.argsort(keys)
    return {"keys": keys[order]} | {name: np.concatenate(parts.pop(name))[order] for name in list(parts)}
