"""`dense` and `tables` across a link with delay, beside the same link with none and beside the release."""

from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import release
from benchmarks.cells import number, paragraphs, rate, table
from benchmarks.jobs import Job
from benchmarks.network import link
from benchmarks.turns import Side, cluster_of, paired_ratio, take_turns, testbed
from psrpc.bench.workloads import DENSE, TABLES

DELAYS_MS = {"none": 0, "delayed": 2}  # Each way.
TURN_S = 0.5  # A dense step across this link can take a tenth of a second.
FIRST_PORT = 7400  # A new namespace has every port free.
RELEASE_WINDOW_BYTES = 4 * 2**20


def _client_across(stack: ExitStack, hosts: link.Link, tree: Path, port: int) -> Job:
    """Launch a cluster on one host, and return a testbed on the other."""
    options = {"tree": tree, "env": {"PSRPC_TOKEN": "bench"}}  # Only loopback may go without a token.
    client, server = (stack.enter_context(testbed(wrapper=link.beside(host), **options)) for host in hosts)
    address = f"{link.SERVER_HOST}:{port}"
    server.call("launch", **cluster_of(TABLES), address=address)
    client.call("use", address=address)
    return client


def measure(settings: Any) -> dict[str, Any]:
    if obstacle := link.obstacle():
        return {"probes": {}, "timings": {}, "skipped": f"This section was skipped: {obstacle}."}
    trees, skipped = release.versions()
    workloads = [w.shrunk(settings.shrink) for w in (DENSE, TABLES) if w.name in settings.workloads]
    timings = {w.name: {lane: {} for lane in settings.lanes if lane != "shm"} for w in workloads}
    probes: dict[str, list[dict[str, float]]] = {name: [] for name in DELAYS_MS}
    for index in range(settings.rounds):
        with ExitStack() as stack:
            clients = {}
            for name, delay_ms in DELAYS_MS.items():
                hosts = stack.enter_context(link.linked(delay_ms / 1000))
                probes[name].append(hosts.probe(settings.seconds))
                for port, (version, tree) in enumerate(trees.items(), FIRST_PORT):
                    clients[f"{version} {name}"] = _client_across(stack, hosts, tree, port)
            for workload in workloads:
                for lane, turns in timings[workload.name].items():
                    sides = {name: Side(job, workload, lane) for name, job in clients.items()}
                    title = f"round {index + 1}, {workload.name}, {lane}"
                    take_turns(title, sides, 2 * settings.seconds, turns, TURN_S)
    return {"probes": probes, "timings": timings, "skipped": skipped}


def report(data: dict[str, Any]) -> str:
    def link_row(name: str) -> list[str]:
        ping_ms, speed = (median(p[key] for p in data["probes"][name]) for key in ("ping_ms", "bytes_per_s"))
        speeds = (speed, RELEASE_WINDOW_BYTES / ping_ms * 1000)
        return [f"{DELAYS_MS[name]} ms", f"{number(ping_ms)} ms", *(number(s * 8 / 1e9) for s in speeds)]

    def step_row(workload: str, lane: str, name: str) -> list[str]:
        turns, present, old = data["timings"][workload][lane], f"present {name}", f"release {name}"
        return [
            workload,
            lane,
            f"{DELAYS_MS[name]} ms",
            number(rate(turns[present])),
            f"{number(paired_ratio(turns, present, old))}x" if old in turns else "",
            number(paired_ratio(turns, present, "present none")),
        ]

    return paragraphs(
        table(
            ["Delay each way", "Ping", "Bare TCP, Gbit/s", "4 MiB a round trip, Gbit/s"],
            map(link_row, data["probes"]),
        ),
        table(
            ["Workload", "Lane", "Delay", "Steps per second", "Over the first release", "Rate kept"],
            (
                step_row(w, lane, name)
                for w, lanes in data["timings"].items()
                for lane in lanes
                for name in DELAYS_MS
            ),
        ),
        data["skipped"],
    )
