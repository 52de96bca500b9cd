"""The tcp lane beside gRPC, both under TLS, on `tables`."""

import tempfile
from pathlib import Path
from typing import Any

import trustme

from benchmarks.cells import at_least, number, rate, table
from benchmarks.turns import Side, Turns, launched, paired_ratio, take_turns
from psrpc.bench.workloads import TABLES

MIN_SPEEDUP = 1.5


def certificates(folder: Path) -> dict[str, str]:
    """Write a new authority and a certificate for loopback. Return the settings that name them."""
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    files = {"CA": authority.cert_pem, "CERT": issued.cert_chain_pems[0], "KEY": issued.private_key_pem}
    for name, pem in files.items():
        pem.write_to_path(folder / name)
    return {f"PSRPC_TLS_{name}": str(folder / name) for name in files}


def measure(settings: Any) -> Turns:
    workload, turns = TABLES.shrunk(settings.shrink), {}
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        env = certificates(Path(folder))
        for index in range(settings.rounds):
            with launched(workload, env=env) as job:
                sides = {lane: Side(job, workload, lane) for lane in ("grpc", "tcp")}
                take_turns(f"round {index + 1}", sides, settings.seconds, turns)
    return turns


def report(turns: Turns) -> str:
    speedup = at_least(paired_ratio(turns, "tcp", "grpc"), MIN_SPEEDUP, "x")
    return table(
        ["Lane, under TLS", "Steps per second", "Over gRPC"],
        [["grpc", number(rate(turns["grpc"])), "1x"], ["tcp", number(rate(turns["tcp"])), speedup]],
    )
