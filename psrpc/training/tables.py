"""A job's model while it lives on the servers."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from psrpc.kernels.jit import Array
from psrpc.spec import TableSpec

if TYPE_CHECKING:
    from psrpc.client.blocking import Client

_KEYS_AT_ONCE = 2**16


class ModelTables:
    """The weights' table, and the factors' if there is one. Making this creates or opens them."""

    def __init__(self, ps: "Client", specs: list[TableSpec]) -> None:
        self._ps, self._specs = ps, specs
        self.names = [spec.name for spec in specs]
        self._tables = [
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

    def twin(self, prefix: str) -> "ModelTables":
        """Plain tables of the same shape, to hold a copy."""
        specs = [TableSpec(f"{prefix}/{spec.name.rpartition('/')[2]}", spec.dim) for spec in self._specs]
        return ModelTables(self._ps, specs)

    def copy_to(self, other: "ModelTables") -> None:
        for keys, rows in self._blocks():
            for table, values in zip(other._tables, rows, strict=True):
                table.assign(keys, values)

    def download(self) -> dict[str, Array]:
        """The keys that have a weight, ascending, with their rows."""
        parts: list[list[Array]] = [
            [np.empty(0, np.uint64)],
            *([np.empty((0, spec.dim), np.float32)] for spec in self._specs),
        ]
        for keys, rows in self._blocks():
            used = rows[0].any(axis=1)
            for part, array in zip(parts, [keys, *rows], strict=True):
                part.append(array[used])
        order = np.argsort(np.concatenate(parts[0]))
        return {
            name: np.concatenate(parts.pop(0))[order] for name in ("keys", "weights", "factors")[: len(parts)]
        }

    def drop(self) -> None:
        for name in self.names:
            self._ps.drop_table(name)

    def _blocks(self) -> Iterator[tuple[Array, list[Array]]]:
        # Factors are pulled by the weights' keys: one that was never pushed is not stored, yet it counts.
        for all_keys, weights in self._tables[0].items():
            for start in range(0, len(all_keys), _KEYS_AT_ONCE):
                keys = all_keys[start : start + _KEYS_AT_ONCE]
                factors = [table.pull(keys) for table in self._tables[1:]]
                yield keys, [weights[start : start + _KEYS_AT_ONCE], *factors]
