"""A model of 100 servers and 1,000 workers, computed from the processor time of measured steps."""

import os
import shutil
from contextlib import ExitStack
from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks.cells import number, paragraphs, table
from benchmarks.costs import TERMS, Shape, counts, fit, step_s
from benchmarks.jobs import JobError
from benchmarks.turns import Side, Turns, launched, take_turns
from psrpc.bench.workloads import EMBEDDING, Workload

SERVERS, WORKERS = 100, 1000
LINK_BYTES_PER_S = 25e9 / 8
INBOUND_ROW_BYTES = 8 + 8 + 64  # A key to pull, then a key and a gradient. Less goes back.
MEASURED = [Shape(s, tables, rows) for s in (1, 8) for tables in (1, 26) for rows in (26 * 25, 26 * 315)]
MEASURED.insert(0, Shape(1, 1, 82))
MODELLED = [Shape(SERVERS, tables, rows) for tables in (1, 26) for rows in (2**13, 2**17, 2**20)]


def _workload(shape: Shape, shrink: int) -> Workload:
    batch_count = min(EMBEDDING.rows // shape.rows, 1024)
    sized = replace(EMBEDDING, batch_rows=shape.rows, batch_count=batch_count)
    return replace(sized, name=name_of(shape), servers=shape.servers, tables=shape.tables).shrunk(shrink)


def name_of(shape: Shape) -> str:
    return "x".join(map(str, shape))


def measure(settings: Any) -> dict[str, Turns]:
    if not shutil.which("taskset"):
        raise JobError("the model needs Linux and its taskset command (util-linux)")
    # A process with a core of its own polls while it waits, and that time would count as work.
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    workloads = [_workload(shape, settings.shrink) for shape in MEASURED]
    timings: dict[str, Turns] = {lane: {} for lane in settings.lanes if lane != "shm"}
    for index in range(settings.rounds):
        with ExitStack() as stack:
            examples = {workload.servers: workload for workload in workloads}
            jobs = {
                count: stack.enter_context(launched(w, wrapper=one_core)) for count, w in examples.items()
            }
            for lane, turns in timings.items():
                sides = {w.name: Side(jobs[w.servers], w, lane) for w in workloads}
                take_turns(f"round {index + 1}, {lane}", sides, settings.seconds, turns)
    return timings


def _fitted(turns: Turns, role: str) -> tuple[dict[str, float], float]:
    """Return a role's costs, and their largest relative error on a measured step."""
    # Servers that share a core empty each other's caches, which those of the model would not.
    shapes = [shape for shape in MEASURED if role == "client" or shape.servers == 1]
    measured_s = {shape: median(turn[f"{role}_cpu_s"] for turn in turns[name_of(shape)]) for shape in shapes}
    costs_s = fit(TERMS[role], measured_s)
    return costs_s, max(abs(step_s(costs_s, shape) / s - 1) for shape, s in measured_s.items())


def _prediction(client: dict[str, float], server: dict[str, float], shape: Shape) -> list[str]:
    """One step of every worker takes as long as the busiest of a worker, a server and a server's link."""
    server_s = step_s(server, shape)
    times_s = {
        "worker": step_s(client, shape),
        "server": server_s * WORKERS / SERVERS,
        "link": WORKERS * shape.rows / SERVERS * INBOUND_ROW_BYTES / LINK_BYTES_PER_S,
    }
    return [
        str(shape.tables),
        number(shape.rows),
        *(f"{number(time_s * 1000)} ms" for time_s in times_s.values()),
        f"{server['row'] * counts(shape)['row'] / server_s:.0%}",
        f"{number(WORKERS * shape.rows / max(times_s.values()) / 1e6)} million",
    ]


def report(timings: dict[str, Turns]) -> str:
    costs, predictions, advice = [], [], []
    for lane, turns in timings.items():
        fits = {role: _fitted(turns, role) for role in TERMS}
        for role, (costs_s, error) in fits.items():
            cells = (number(costs_s[term] * 1e6) if term in costs_s else "" for term in TERMS["client"])
            costs.append([f"{lane} {role}", *cells, f"{error:.0%}"])
        client, server = fits["client"][0], fits["server"][0]
        predictions += [[lane, *_prediction(client, server, shape)] for shape in MODELLED]
        if server["row"]:
            rows = number(round((server["message"] + server["part"]) / server["row"], -1))
            advice.append(f"On `{lane}`, a message for one table costs a server as much as {rows} rows do.")
    times = ["Worker time", "Server time", "Link time", "Server time spent on rows"]
    return paragraphs(
        table(["Processor time, µs", *(f"A {term}" for term in TERMS["client"]), "Largest error"], costs),
        table(["Lane", "Tables", "Rows in a batch", *times, "Rows per second, whole cluster"], predictions),
        "\n".join(advice),
    )
