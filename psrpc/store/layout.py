"""The columns of a record, which is a row followed by its optimizer's state. Needs no kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from psrpc import init, optim
from psrpc.spec import TableSpec

IDLE = "idle-ns"
"""The last column in a table with limits: the time since a write. No optimizer's state can have this name."""


def candidates_spec(spec: TableSpec) -> TableSpec:
    """The table that counts the pushes of keys that await admission to this one."""
    return TableSpec(spec.name, dtype="int64", admit_after=spec.admit_after)


def record_dtype(spec: TableSpec) -> np.dtype[np.void]:
    """A record as a structured dtype: "values", then the state, all in the table's dtype, then any IDLE."""
    columns = [(name, spec.dtype, shape) for name, shape in ({"values": (spec.dim,)} | spec.state).items()]
    return np.dtype([*columns, (IDLE, "int64", ())] if spec.has_limits else columns)


def blank_record(spec: TableSpec) -> NDArray[Any]:
    """A new record as a flat array of the table's dtype. A random initializer has yet to draw its values."""
    record = np.zeros(1, record_dtype(spec))
    if isinstance(spec.init, init.Constant):
        record["values"] = spec.init.value
    if isinstance(spec.optimizer, optim.Adagrad | optim.RowwiseAdagrad):
        record["sum"] = spec.optimizer.initial_accumulator_value
    return record.view(spec.dtype)
