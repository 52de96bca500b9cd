"""The columns of a record, which is a row followed by its optimizer's state. Needs no kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from psrpc import init, optim
from psrpc.spec import TableSpec

IDLE = "idle-ns"
"""The last column in a table with limits: the time since a write. No optimizer's state can have this name."""
IDLE_BYTES = 8


def candidates_spec(spec: TableSpec) -> TableSpec:
    """The table that counts the pushes of keys that await admission to this one."""
    return TableSpec(spec.name, dtype="int64", admit_after=spec.admit_after)


def record_dtype(spec: TableSpec) -> np.dtype[np.void]:
    """A record as a structured dtype: "values", then the state, all in the table's dtype, then any IDLE."""
    row, one = (spec.dim,), ()
    state: dict[str, tuple[int, ...]] = {}
    match spec.optimizer:
        case optim.SGD(momentum=momentum) if momentum:
            state = {"momentum": row}
        case optim.Adagrad():
            state = {"sum": row}
        case optim.RowwiseAdagrad():
            state = {"sum": one}
        case optim.RMSProp(momentum=momentum):
            state = {"square_avg": row} | ({"momentum": row} if momentum else {})
        case optim.Adam():
            state = {"exp_avg": row, "exp_avg_sq": row, "step": one}
        case optim.FTRL():
            state = {"sum": row, "z": row}
        case optim.Custom(state=arrays):
            state = {name: row if size == "dim" else one if size == 1 else (size,) for name, size in arrays}
    columns = [(name, spec.dtype, shape) for name, shape in ({"values": row} | state).items()]
    return np.dtype([*columns, (IDLE, "int64", one)] if spec.has_limits else columns)


def blank_record(spec: TableSpec) -> NDArray[Any]:
    """A new record as a flat array of the table's dtype. A random initializer has yet to draw its values."""
    record = np.zeros(1, record_dtype(spec))
    if isinstance(spec.init, init.Constant):
        record["values"] = spec.init.value
    if isinstance(spec.optimizer, optim.Adagrad | optim.RowwiseAdagrad):
        record["sum"] = spec.optimizer.initial_accumulator_value
    return record.view(spec.dtype)
