"""psrpc checkpoints"""

import json
from datetime import UTC, datetime
from typing import Any

import click


@click.command("checkpoints")
@click.argument("directory", metavar="DIR")
@click.option("--json", "as_json", is_flag=True, help="Print a list in JSON.")
def command(directory: str, as_json: bool) -> None:
    """List the checkpoints in a folder or URL, the oldest first.

    It needs no cluster, and reads only manifests. An increment's size and rows are its own, without its parent's.
    """
    listed = _describe(directory)
    if as_json:
        click.echo(json.dumps(listed, indent=1))
        return
    lines = [("NAME", "SAVED", "SIZE", "ROWS", "PARENT", "")]
    for each in listed:
        notes = (
            ["latest"] * each["latest"]
            + ["chosen tables"] * each["partial"]
            + [each["problem"]] * bool(each["problem"])
        )
        size, rows = f"{each['size_bytes'] / 2**20:,.2f} MiB", f"{each['rows']:,}"
        lines.append(
            (each["name"], each["saved_at"], size, rows, ", ".join(each["parents"]) or "-", "; ".join(notes))
        )
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = [f"{cell:{side}{width}}" for cell, side, width in zip(line, "<<>><<", widths, strict=True)]
        click.echo("  ".join(cells).rstrip())


def _describe(location: str) -> list[dict[str, Any]]:
    from psrpc.checkpoint import manifest
    from psrpc.checkpoint.catalog import Catalog
    from psrpc.checkpoint.folder import Folder
    from psrpc.errors import InvalidArgumentError

    if not (directory := Folder.at(location)).exists() or directory.parent.size(directory.name) is not None:
        raise InvalidArgumentError(
            f"there is no folder {directory.url}; give the scheduler's --checkpoint-dir"
        )
    if manifest.FILE in directory.list():
        raise InvalidArgumentError(f"{directory.url} is one checkpoint; give the folder that holds it")
    catalog = Catalog(directory).scan()
    names = {entry.id: entry.folder.name + " (replaced)" * entry.is_retired for entry in catalog.entries}
    times = {entry.id: entry.saved_at for entry in catalog.entries}
    is_intact, latest, listed = catalog.intact(), catalog.latest(), []
    for entry in catalog.named():
        parents = [
            names.get(at, name) for at, name in sorted(entry.parents, key=lambda p: times.get(p[0], 0))
        ]
        listed.append(
            {
                "name": entry.folder.name,
                "path": entry.folder.url,
                "id": entry.id or None,
                "saved_at": datetime.fromtimestamp(entry.saved_at, UTC).isoformat(timespec="milliseconds"),
                "size_bytes": entry.size_bytes,
                "rows": entry.rows,
                "tables": entry.tables,
                "parent": parents[-1] if parents else None,
                "parents": parents,
                "partial": entry.is_partial,
                "latest": entry.folder == latest,
                "problem": entry.problem
                or (None if is_intact(entry) else "a checkpoint that it builds on is missing or damaged"),
            }
        )
    return listed
