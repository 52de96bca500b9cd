"""psrpc chaos"""

import json
import secrets
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from psrpc.chaos.run import Report


@click.command("chaos")
@click.option(
    "--seed", type=click.IntRange(0), help="The same seed gives the same faults.  [default: a random one]"
)
@click.option("--seconds", type=click.IntRange(1, 10**6), default=50, help="Begin no fault after this long.")
@click.option(
    "--replicas",
    type=click.IntRange(1, 8),
    default=2,
    help="Copies of each shard. With 1, a kill loses rows and the run fails.",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def command(seed: int | None, seconds: int, replicas: int, as_json: bool) -> None:
    """Kill, freeze, resize, save and restore a local cluster under load.

    It starts a cluster of its own, and touches no other. It exits 1 if a push was lost or doubled, a pull broke
    its table's consistency, a checkpoint or a restore had wrong rows, a call failed or the cluster did not
    heal.
    """
    from psrpc.chaos.run import run

    seed = secrets.randbelow(10**6) if seed is None else seed
    click.echo(f"Starting {replicas + 1} servers with --replicas {replicas} --seed {seed}", err=True)
    report = run(seed, seconds, replicas, lambda line: click.echo(line, err=True))
    click.echo(json.dumps(_summarize(report)) if as_json else _describe(report))
    if report.failure:
        raise click.ClickException(f"seed {seed} failed {report.failure}")


def _summarize(report: "Report") -> dict[str, Any]:
    return {
        "ok": report.failure is None,
        "failure": report.failure,
        "seed": report.seed,
        "replicas": report.replicas,
        "lanes": report.lanes,
        "pushes": report.pushes,
        "rows_checked": report.rows_checked,
        "faults": [{"kind": f.kind, "target": f.target, "pause_s": pause_s} for f, pause_s in report.faults],
        "longest_pause_s": {"none": report.calm_pause_s}
        | {kind: max(pauses_s) for kind, pauses_s in report.pauses_s().items()},
    }


def _describe(report: "Report") -> str:
    from psrpc.chaos.plan import KINDS

    pauses_s, width = report.pauses_s(), max(map(len, KINDS.values()))
    lines = [
        "",
        f"{'Fault':{width}}  Times  Longest pause",
        f"{'none':{width}}  {report.calm_pause_s:18.2f} s",
    ]
    for kind, text in KINDS.items():
        longest = f"{max(pauses_s[kind]):13.2f} s" if kind in pauses_s else ""
        lines.append(f"{text:{width}}  {len(pauses_s.get(kind, [])):5}{longest}")
    if not report.failure:
        lines.append(
            f"\nAll {report.rows_checked:,} rows equal the sum of {report.pushes:,} pushes to async, bounded and "
            f"sync tables, over {', '.join(report.lanes)}."
        )
    return "\n".join(lines)
