"""psrpc predict"""

import csv
import sys
from typing import Any

import click

from psrpc.cli.reading import reading_options


@click.command("predict")
@click.argument("model")
@click.argument("data", nargs=-1, required=True)
@click.option("--probabilities", is_flag=True, help="Print CSV: the classes, then every class's probability.")
@reading_options
def command(model: str, data: tuple[str, ...], probabilities: bool, **reading: Any) -> None:
    """Predict with a saved model. Needs no cluster.

    MODEL is the folder that `psrpc train --out` wrote. DATA is files, folders, globs or URLs, labelled
    or not; or - for standard input, which is answered as lines arrive.
    Prints one line per example, in order: the positive class's probability, the class, or the value.
    """
    from psrpc.training.model import model_of, read_model

    loaded = model_of(read_model(model, with_state=False), **reading)
    for number, block in enumerate(loaded.predict_blocks(data, probabilities=probabilities)):
        if probabilities:
            writer = csv.writer(sys.stdout, lineterminator="\n")
            if number == 0:
                writer.writerow(loaded.classes)
            writer.writerows([f"{share:.9g}" for share in row] for row in block.tolist())
        else:
            show = _one_line if loaded.task == "multiclass" else "{:.9g}".format
            sys.stdout.write("\n".join(map(show, block.tolist())) + "\n")
        sys.stdout.flush()


def _one_line(name: str) -> str:
    return name if name.isprintable() else repr(name)
