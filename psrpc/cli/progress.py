"""Shows a training job on a terminal. Users' text is only ever printed as Text, never as markup."""

import json
import time

import click
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from psrpc.training.journal import TITLES, Epoch
from psrpc.training.result import Result, Watcher

# Where there is no terminal for a bar, a long pass prints a line this often.
_LINE_INTERVAL_S = 10.0


class Display(Watcher):
    """A bar for the pass in hand, below a line for each epoch. All on stderr."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, highlight=False)
        self._bar = Progress(
            TextColumn("{task.description}"),
            BarColumn(),
            TextColumn("{task.fields[detail]}"),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=5,
        )
        self._task = self._bar.add_task("", detail="")
        self._title, self._rows, self._began, self._printed = "", 0.0, 0.0, 0.0

    def close(self) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def say(self, line: str) -> None:
        self._console.print(Text(line), soft_wrap=True)

    def begin_pass(self, title: str, rows: float) -> None:
        self._title, self._rows = title, rows
        self._began = self._printed = time.monotonic()
        self._bar.reset(self._task, total=rows, description=title, detail="")
        if self._console.is_terminal:
            self._bar.start()

    def advance(self, examples: int, loss: float) -> None:
        now = time.monotonic()
        detail = f"{examples:,} rows, {examples / (now - self._began):,.0f}/s, loss {loss:.4f}"
        self._bar.update(self._task, completed=examples, total=max(self._rows, examples), detail=detail)
        if not self._console.is_terminal and now > self._printed + _LINE_INTERVAL_S:
            self._printed = now
            self.say(f"{self._title}: {detail}")

    def end_epoch(self, epoch: Epoch) -> None:
        line = f"{epoch.title}: {epoch.examples:,} rows in {epoch.seconds:.2f} s, loss {epoch.loss:.4f}"
        metrics = ", ".join(f"{TITLES[name]} {value:.4f}" for name, value in epoch.validation.items())
        self.say(f"{line}; validation {metrics}" if metrics else line)


def show_result(result: Result, as_json: bool, best_logloss: float | None = None) -> None:
    """On stdout, which holds nothing else if it is JSON."""
    if as_json:
        click.echo(result.diagnosis, err=True)
        best = {} if best_logloss is None else {"best_possible": {"logloss": best_logloss}}
        click.echo(json.dumps(result.to_dict() | best))
        return
    columns = {"validation": result.validation, "test": result.test}
    columns["best possible"] = {} if best_logloss is None else {"logloss": best_logloss}
    columns = {name: metrics for name, metrics in columns.items() if metrics}
    table = Table("", box=box.SIMPLE_HEAD)
    for name in columns:
        table.add_column(name, justify="right")
    for metric, title in TITLES.items():
        if any(metric in metrics for metrics in columns.values()):
            table.add_row(title, *(f"{m[metric]:.4f}" if metric in m else "" for m in columns.values()))
    console = Console(highlight=False)
    if columns:
        console.print(table)
    console.print(f"Trained on {result.examples:,} examples in {result.seconds:.1f} s")
    click.echo(result.diagnosis)
