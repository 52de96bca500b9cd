"""Saving and restoring under load, with each checkpoint checked against the ledgers."""

import numpy as np

from psrpc.chaos.ledger import DIM, KEYS, BrokenPromiseError
from psrpc.chaos.load import PATIENCE_S, Load
from psrpc.checkpoint.reader import read_checkpoint
from psrpc.client.blocking import connect
from psrpc.client.control import ask
from psrpc.protocol.wire.operation import Array
from psrpc.v1.checkpoint_pb2 import RestoreCheckpointRequest


class Checkpoints:
    def __init__(self, address: str, load: Load) -> None:
        self._address = address
        self._load = load
        self._name = ""
        self.rows: dict[str, Array] = {}
        """By table, of the checkpoint that a restore goes back to."""

    def save(self) -> None:
        """Make a checkpoint the one to go back to. Names alternate, since a save that fails may yet complete."""
        name = "second" if self._name == "first" else "first"
        self._name, self.rows = name, self._save_and_check(name)

    def prepare_restore(self) -> None:
        """A restore would hide any harm done since its checkpoint, so the tables are checked first."""
        if self._name:
            self._save_and_check("check")
        else:
            self.save()
        self._load.wait_for_steps()

    def restore(self) -> None:
        self._load.expect_restore()
        ask(self._address, "RestoreCheckpoint", RestoreCheckpointRequest(path=self._name), PATIENCE_S)

    def _save_and_check(self, name: str) -> dict[str, Array]:
        ledgers, found = self._load.ledgers, {}
        with connect(self._address, workers=0) as ps:
            for ledger in ledgers.values():
                ledger.begin_save()
            tables = read_checkpoint(ps.checkpoint(name))
        for mode, ledger in ledgers.items():
            if (table := tables.get(mode)) is None or not np.isin(table.keys, KEYS).all():
                raise BrokenPromiseError(
                    f"a checkpoint lacks the {mode} table, or has keys that nobody pushed"
                )
            found[mode] = rows = np.zeros((len(KEYS), DIM), np.int64)
            np.add.at(rows, table.keys, table.values)  # So a key that was saved twice shows.
            ledger.check_saved(rows)
        return found
