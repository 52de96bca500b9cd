"""psrpc recommend"""

import csv
import sys

import click

from psrpc.cli.options import setting
from psrpc.cli.train import list_option


@click.command("recommend")
@click.argument("model")
@click.argument("users", nargs=-1, required=True, metavar="USER...")
@setting("k", "-k", type=click.IntRange(1), default=10, help="Items for each user.")
@list_option(
    "--exclude", envvar="PSRPC_EXCLUDE", metavar="ITEMS", help="Leave these out; separate with commas."
)
def command(model: str, users: tuple[str, ...], k: int, exclude: list[str]) -> None:
    """Recommend items with a saved mf model. Needs no cluster.

    MODEL is the folder that `psrpc train --out` wrote. Each USER is an id as written in the training data.
    Prints CSV with no header: the user, the item and its score, best first.
    """
    from psrpc.training.model import model_of, read_model

    loaded = model_of(read_model(model, with_state=False))
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for user in users:
        writer.writerows(
            (user, item, f"{score:.7g}") for item, score in loaded.recommend(user, k, exclude=exclude)
        )
    sys.stdout.flush()
