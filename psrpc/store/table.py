"""One table's rows on one server."""

from typing import Any

import numpy as np

from psrpc import optim
from psrpc.kernels import jit
from psrpc.kernels.jit import Array
from psrpc.kernels.memory import row_addresses
from psrpc.spec import TableSpec
from psrpc.store import initializers, records
from psrpc.store.index import directory
from psrpc.store.index.index import Index
from psrpc.store.layout import IDLE_BYTES, blank_record
from psrpc.store.lookups import Lookup, Lookups
from psrpc.store.optimizers import custom
from psrpc.store.optimizers.steps import step_for


def prepare(spec: TableSpec) -> None:
    """Compile or load every kernel that a TableStore of `spec` needs. Safe in any thread.

    Raises InvalidArgumentError if this process cannot run the table's optimizer.
    """
    kernels = [*directory.KERNELS, records.gather(spec.dtype), records.scatter(spec.dtype)]
    if isinstance(spec.optimizer, optim.Custom):
        spec.optimizer.definition()  # Fail before the long wait, not after.
    else:
        kernels.append(records.update(step_for(spec.optimizer), spec.dtype, spec.dim == 1))
    jit.prepare(*kernels)
    TableStore(spec, shards=1)


def _updater(spec: TableSpec, width: int) -> tuple[Any, Any]:
    """The function that steps records, and its last argument."""
    if isinstance(spec.optimizer, optim.Custom):
        update = custom.Update(spec, spec.optimizer, width)
        return update, update.parameters
    step, given = step_for(spec.optimizer), spec.optimizer.parameters() if spec.optimizer else {}
    parameters = tuple(given[name] for name in records.parameter_names(step))
    return records.update(step, spec.dtype, spec.dim == 1).run, parameters


class TableStore:
    """Rows by key, with their optimizer state. For one thread at a time.

    Keys are uint64[n], values are [n, dim] of the table's dtype, and `chosen` is bool[shards]. All are
    C-contiguous and may be read-only, and none is kept after the call.

    Attributes:
        rates: float64[shards]. The learning rate of each shard, which the caller may write.
        record_bytes: The size of a row with its state, as `layout.record_dtype` names it.
    """

    def __init__(self, spec: TableSpec, shards: int) -> None:
        self.spec = spec
        self._lr = spec.optimizer.lr if spec.optimizer else 0.0
        self.rates = np.full(shards, self._lr)
        self._blank = blank_record(spec)
        self.record_bytes = self._blank.nbytes
        self._index = Index(shards, self._blank.view(np.uint8))
        self._lookups = Lookups(self._index)

        self._width = (self.record_bytes - IDLE_BYTES * spec.has_limits) // self._blank.itemsize
        self._update, self._parameters = _updater(spec, self._width)
        self._gather = records.gather(spec.dtype).run
        self._scatter = records.scatter(spec.dtype).run
        if self._index.inline:
            self._unpack = records.unpack(spec.dtype).run
        self._draw = initializers.initializer_for(spec)

    def pull(self, keys: Array, out: Array | None = None) -> Array:
        """The keys' rows. An unknown key gets its initial value, and is not stored."""
        if out is None:
            out = np.empty((len(keys), self.spec.dim), self._blank.dtype)
        else:
            self._check(keys, out, self.spec.dim)
        lookup = self._lookups.find(keys, True)
        if self._index.inline and lookup.fresh:
            self._unpack(lookup.places, lookup.payloads, self._blank, out)
        else:
            self._gather(lookup.places, self._blank, out)
        if lookup.missing and self._draw:
            absent = lookup.absent()
            self._draw(keys[absent], row_addresses(out, absent))
        return out

    def push(self, keys: Array, values: Array) -> str | None:
        """Take one optimizer step, or add, for each entry in order. A repeated key steps again.

        If a user's optimizer raises, that entry is skipped, and the result says why.
        """
        self._check(keys, values, self.spec.dim)
        lookup = self._place(keys, True)
        fault: str | None = self._update(
            lookup.places, lookup.shards, values, self.rates, self._width, self._parameters
        )
        return fault

    def assign(self, keys: Array, values: Array) -> None:
        """Overwrite rows, and keep their optimizer state. Of a repeated key, the last value stays."""
        self._check(keys, values, self.spec.dim)
        self._scatter(self._place(keys, False).places, values)

    def delete(self, keys: Array) -> None:
        """Forget rows and their state. Later rows reuse the memory."""
        self._index.remove(keys)

    def size(self, chosen: Array | None = None) -> int:
        """The number of rows stored, in all shards or the chosen ones."""
        kept = ~self._index.abandoned
        return int(self._index.sizes[kept if chosen is None else kept & chosen].sum())

    @property
    def nbytes(self) -> int:
        """The memory held."""
        return self._index.nbytes + self._lookups.nbytes + self.rates.nbytes

    def growth_bytes(self, keys: Array) -> int:
        """About what storing the keys adds to `nbytes`. 0 only if each is stored or replaces a deleted one."""
        missing = self._lookups.find(keys, True).missing
        if not missing or self.size() + missing <= self._index.peak:
            return 0
        return max(self._index.growth_bytes(missing), 1)

    def shard_keys(self, shard: int) -> Array:
        """A shard's keys, in no set order."""
        return self._index.keys(shard)

    def export(self, keys: Array) -> tuple[Array, Array]:
        """Those of the keys that are stored, and their records as uint8[n, record_bytes]."""
        places = self._lookups.find(keys, False).places[: len(keys)]
        found = places != 0
        places = places[found]
        out = np.empty((len(places), len(self._blank)), self._blank.dtype)
        self._gather(places, self._blank, out)
        return keys[found], out.view(np.uint8)

    def load(self, keys: Array, records: Array) -> None:
        """Insert or overwrite records that `export` gave."""
        if records.dtype != np.uint8 or records.shape != (len(keys), self.record_bytes):
            raise ValueError(
                f"expected uint8{[len(keys), self.record_bytes]}, not {records.dtype}{list(records.shape)}"
            )
        numbers = np.require(records.view(self._blank.dtype), requirements=("C", "A"))
        self._scatter(self._place(keys, False).places, numbers)

    def drop(self, chosen: Array) -> None:
        """Empty the chosen shards, and reset their rates. `tidy` frees the rest of their memory."""
        self.abandon(chosen)
        self._index.drop(chosen)

    def abandon(self, chosen: Array) -> None:
        """Leave the chosen shards for `tidy` to empty. They may be used again only after a `drop`."""
        self.rates[chosen] = self._lr
        self._index.abandoned |= chosen
        self._lookups.forget()

    def tidy(self) -> bool:
        """Free memory for a few milliseconds. Returns whether more is left to free."""
        return self._index.tidy()

    def _check(self, keys: Array, values: Array, dim: int) -> None:
        # Kernels check no bounds, and by the time one refused a type the keys would have been inserted.
        if (
            values.shape != (len(keys), dim)
            or values.dtype != self._blank.dtype
            or not values.flags.c_contiguous
        ):
            raise ValueError(
                f"expected contiguous {self.spec.dtype}{[len(keys), dim]}, "
                f"not {values.dtype}{list(values.shape)}"
            )

    def _place(self, keys: Array, initialize: bool) -> Lookup:
        """Look keys up, first storing those that are missing."""
        lookup = self._lookups.find(keys, False)
        while lookup.missing:  # Once, unless another process rewrites the keys in shared memory.
            absent = lookup.absent()
            new = keys[absent]
            self._index.insert(new)
            lookup = self._lookups.find(keys, False)
            if initialize and self._draw:
                self._draw(new, lookup.places[absent])
        return lookup
