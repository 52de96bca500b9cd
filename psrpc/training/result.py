"""What a job tells its owner, while it runs and at its end."""

import json
import logging
import os
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from psrpc.errors import Error, InvalidArgumentError

if TYPE_CHECKING:
    from psrpc.training.diagnosis import Diagnosis
    from psrpc.training.journal import Epoch
    from psrpc.training.model import Model

VERSION = 1
log = logging.getLogger("psrpc.training")


class Watcher:
    """Follows a job. This one only logs."""

    def say(self, line: str) -> None:
        log.info("%s", line)

    def begin_pass(self, title: str, rows: float) -> None:
        """`rows` is an estimate."""

    def advance(self, examples: int, loss: float) -> None:
        """Both are of the pass so far."""

    def end_epoch(self, epoch: "Epoch") -> None:
        log.info("%s", epoch)


@dataclass
class Result:
    """What `psrpc.train` returns.

    Attributes:
        examples: Rows trained, in all epochs.
        seconds: From start to finish, starting the cluster included.
        epochs: The number asked for, or the one at which validation was best.
        test: Metrics on the test files. Empty without any.
        validation: Metrics on the held-out rows after `epochs` epochs. Empty without any.
            For a stream: on all rows, each scored before it was learned from.
        history: Every epoch that was run.
        workers: By name: the examples that it trained on, and where its time went meanwhile.
        servers: By name: how long it was busy during training, and how many keys it handled.
        diagnosis: What those two come to. Print it.
        settings: With every default filled in.
    """

    examples: int
    seconds: float
    epochs: int
    test: dict[str, float]
    validation: dict[str, float]
    history: list["Epoch"] = field(repr=False)
    workers: dict[str, dict[str, float]] = field(repr=False)
    servers: dict[str, dict[str, float]] = field(repr=False)
    diagnosis: "Diagnosis" = field(repr=False)
    settings: dict[str, Any] = field(repr=False)
    model: "Model | None" = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "model"}
        history = [asdict(epoch) for epoch in self.history]
        return {"version": VERSION, **fields, "history": history, "diagnosis": asdict(self.diagnosis)}

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the model, metrics.json and curves.png, in a folder or at an fsspec URL."""
        from psrpc.training.curves import draw_curves  # matplotlib takes a second to import.
        from psrpc.training.saved import folder_at

        assert self.model is not None
        self.model.save(folder)
        place, loss = folder_at(folder), "rmse" if self.model.task == "regression" else "logloss"
        try:
            place.write("metrics.json", json.dumps(self.to_dict(), indent=1).encode() + b"\n")
            place.write("curves.png", draw_curves(self.history, self.epochs, loss, self.test))
        except Error as error:
            raise InvalidArgumentError(
                f"the model is saved in {place.url}, but its metrics are not: {error}"
            ) from None
