"""psrpc status"""

import json
from typing import Any

import click

from psrpc.cli.options import scheduler_option, security_options


@click.command("status")
@scheduler_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@security_options
def command(scheduler: str, as_json: bool) -> None:
    """Show a cluster's servers, workers and tables."""
    from psrpc.client.control import ask
    from psrpc.v1.scheduler_pb2 import GetStatusRequest

    status = summarize(ask(scheduler, "GetStatus", GetStatusRequest(), 10))
    if as_json:
        click.echo(json.dumps(status))
        return
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, highlight=False)
    console.print("healthy" if status["healthy"] else "not healthy: " + "; ".join(status["problems"]))
    for title in ("servers", "workers", "tables"):
        if rows := status[title]:
            table = Table(*rows[0], title=title, title_justify="left", box=None)
            for row in rows:
                table.add_row(*map(str, row.values()))
            console.print(table)


def summarize(status: Any) -> dict[str, Any]:
    servers = [
        {
            "name": server.name,
            "address": server.address,
            "rows": server.rows if server.HasField("rows") else None,
            "memory_bytes": server.memory_bytes if server.HasField("memory_bytes") else None,
            "shards": server.shards,
            "draining": server.draining,
        }
        for server in status.servers
    ]
    tables = [
        {
            "name": spec.name,
            "dim": spec.dim,
            "dtype": spec.dtype,
            "optimizer": spec.optimizer.name or None,
            "consistency": spec.consistency,
            "rows": status.table_rows.get(spec.name, 0),
        }
        for spec in (table.spec for table in status.view.tables)
    ]
    return {
        "healthy": status.healthy,
        "problems": list(status.problems),
        "epoch": status.view.epoch,
        "replicas": status.view.replicas,
        "servers": servers,
        "workers": [{"name": w.name, "address": w.address, "state": w.state} for w in status.workers],
        "tables": tables,
    }
