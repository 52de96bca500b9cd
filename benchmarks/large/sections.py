"""The sections `half`, `disk` and `threads`."""

import os
import sys
import tempfile
from contextlib import ExitStack
from statistics import median
from typing import Any

from benchmarks.cells import at_least, at_most, number, paragraphs, rate, table
from benchmarks.environments import SCRATCH, peer_python
from benchmarks.jobs import Job, JobError
from benchmarks.turns import CALL_TIMEOUT_S, Turns, paired_ratio

ROWS, BATCH, SMALL, LARGE = 10**6, 8192, 82, 65_536
STORAGES = "float32", "float16", "bfloat16"
MEMORY_BYTES, DISK_DIM = 2**27, 128
CHURN_STEPS = 250
"""Enough for the writes to have gone round the file."""
WARMUP_STEPS = {"uniform": 5, "zipf": 200}


def _job(stack: ExitStack, subject: str, **options: Any) -> Job:
    return stack.enter_context(Job(f"benchmarks.large.{subject}", timeout_s=CALL_TIMEOUT_S, **options))


def _take_turns(jobs: dict[str, Job], turns: int, into: Turns, is_exact: bool = True, **batch: Any) -> None:
    for index in range(turns):
        for name in reversed(jobs) if index % 2 else jobs:
            into.setdefault(name, []).append(jobs[name].call("turn", **batch))
        if is_exact and len({into[name][-1]["digest"] for name in jobs}) > 1:
            raise JobError(f"{' and '.join(jobs)} have pulled different rows")


def _turn_count(settings: Any, each_round: int) -> int:
    return max(round(each_round * settings.seconds), 2)


def _step_ms(turns: Turns, side: str) -> str:
    return f"{number(1000 / rate(turns[side]))} ms"


def measure_half(settings: Any) -> dict[str, Any]:
    rows, turns, row_bytes = ROWS // settings.shrink, {}, {}
    for _ in range(settings.rounds):
        with ExitStack() as stack:
            jobs = {storage: _job(stack, "served:Served") for storage in STORAGES}
            for storage, job in jobs.items():
                job.call("launch", rows=rows, dim=64, flags=[], optimizer="sgd", storage=storage)
                row_bytes[storage] = job.call("usage")["memory_bytes"] / rows
            batch = {"draw": "uniform", "count": BATCH, "steps": 30, "untimed": 5}
            _take_turns(jobs, _turn_count(settings, 12), turns, is_exact=False, **batch)
    return {"turns": turns, "row_bytes": row_bytes}


def report_half(data: dict[str, Any]) -> str:
    turns, sizes = data["turns"], data["row_bytes"]
    halves = (
        [
            name,
            at_most(sizes[name], 165),
            _step_ms(turns, name),
            at_least(paired_ratio(turns, name, "float32"), 1, "x"),
        ]
        for name in STORAGES[1:]
    )
    first = ["float32", number(sizes["float32"]), _step_ms(turns, "float32"), "1x"]
    return table(["Storage", "Bytes a row", "Step", "Speed over float32"], [first, *halves])


def measure_disk(settings: Any) -> dict[str, Any]:
    """Its files lie in the checkout, since the temporary folder may be in memory."""
    memory = max(MEMORY_BYTES // settings.shrink, 2**23)
    shape = {"rows": 10 * memory // (4 * DISK_DIM), "dim": DISK_DIM}
    python, data = peer_python("rocksdict"), {"memory_bytes": memory, "rows": shape["rows"]}
    SCRATCH.mkdir(exist_ok=True)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=SCRATCH))
        jobs = {side: _job(stack, "served:Served") for side in ("memory", "disk")}
        bare = _job(stack, "bare:Bare")
        flags = {"memory": [], "disk": [f"--spill-dir={folder}", f"--max-memory={memory}"]}
        addresses = {
            side: job.call("launch", **shape, flags=flags[side], optimizer="sgd")
            for side, job in jobs.items()
        }
        bare.call("launch", rows=shape["rows"], row_bytes=4 * DISK_DIM, folder=folder)
        if python:
            jobs["rocksdb"] = _job(stack, "rocks:Rocks", python=python)
            jobs["rocksdb"].call("launch", **shape, memory_bytes=memory, folder=folder)
        jobs["disk"].call("churn", count=BATCH, steps=CHURN_STEPS // settings.shrink)
        for draw in WARMUP_STEPS:
            print(f"  {draw} keys", file=sys.stderr)
            data[draw] = _disk_turns(settings, jobs, bare, draw)
        data["usage"], reader = jobs["disk"].call("usage"), _job(stack, "served:HotReader")
        for side, address in addresses.items():
            reader.call("start", address=address, dim=DISK_DIM)
            steps = _turn_count(settings, 60 if side == "disk" else 300)
            jobs[side].call("turn", draw="uniform", count=BATCH, steps=steps)
            data[f"hot_{side}"] = reader.call("stop")
    return data


def _disk_turns(settings: Any, jobs: dict[str, Job], bare: Job, draw: str) -> dict[str, Any]:
    turns, bare_s, cold, steps = {}, [], [], 20 if draw == "zipf" else 5
    warmup = WARMUP_STEPS[draw] // settings.shrink + 1
    for job in jobs.values():
        job.call("turn", draw=draw, count=BATCH, steps=warmup)
    for _ in range(settings.rounds * _turn_count(settings, 3)):
        before = jobs["disk"].call("usage")["disk_read_rows_total"]
        _take_turns(jobs, 1, turns, draw=draw, count=BATCH, steps=steps)
        cold.append((jobs["disk"].call("usage")["disk_read_rows_total"] - before) / (steps + 1))
        bare_s.append(bare.call("turn", count=round(cold[-1]), steps=steps))
    return {"turns": turns, "bare_s": bare_s, "cold": median(cold)}


def report_disk(data: dict[str, Any]) -> str:
    def row(draw: str) -> list[str]:
        turns, bare_s = data[draw]["turns"], data[draw]["bare_s"]
        over_floor = median(
            1 / ours["steps_per_s"] / (1 / memory["steps_per_s"] + read_s)
            for ours, memory, read_s in zip(turns["disk"], turns["memory"], bare_s, strict=True)
        )
        cells = [
            draw,
            number(data[draw]["cold"]),
            _step_ms(turns, "memory"),
            f"{number(1000 * median(bare_s))} ms",
        ]
        cells += [
            _step_ms(turns, "disk"),
            at_most(over_floor, 1.5, "x") if draw == "zipf" else f"{number(over_floor)}x",
        ]
        if "rocksdb" not in turns:
            return [*cells, "", ""]
        ratio = paired_ratio(turns, "disk", "rocksdb")
        return [
            *cells,
            _step_ms(turns, "rocksdb"),
            at_least(ratio, 3, "x") if draw == "zipf" else f"{number(ratio)}x",
        ]

    usage = data["usage"]
    hot = [" / ".join(map(number, data[f"hot_{side}"])) + " ms" for side in ("memory", "disk")]
    header = [
        "Keys",
        "Cold rows",
        "In memory",
        "Bare read",
        "With the disk tier",
        "Over the first two",
        "RocksDB",
        "Speed over it",
    ]
    return paragraphs(
        table(header, map(row, ("zipf", "uniform"))),
        table(
            [f"{data['rows']:,} rows under --max-memory {data['memory_bytes'] >> 20}MiB", "Measured"],
            [
                [
                    "Peak resident memory beyond the idle size, over the limit",
                    at_most(usage["peak_bytes"] / data["memory_bytes"], 1.15, "x"),
                ],
                [
                    "The file, over the rows' size",
                    at_most(usage["disk_bytes"] / data["rows"] / (4 * DISK_DIM), 2, "x"),
                ],
                ["Another client's pull of 82 hot rows during uniform steps, median / p99", hot[1]],
                ["The same with every row in memory", hot[0]],
            ],
        ),
    )


def measure_threads(settings: Any) -> dict[str, Any]:
    cores = len(os.sched_getaffinity(0))
    shape = {"rows": ROWS // settings.shrink, "dim": 64, "optimizer": "adam"}
    data = {"large": {}, "small": {}, "alone": {}}
    small = {"draw": "uniform", "count": SMALL, "steps": 400, "untimed": 100}
    large = {"draw": "uniform", "count": LARGE, "steps": 5}
    for _ in range(settings.rounds):
        with ExitStack() as stack:
            jobs = {side: _job(stack, "served:Served") for side in ("one", "all")}
            for job, threads in zip(jobs.values(), (1, cores), strict=True):
                job.call("launch", **shape, flags=[f"--threads={threads}"])
            _take_turns(jobs, _turn_count(settings, 10), data["large"], **large)
            _take_turns(jobs, _turn_count(settings, 10), data["small"], **small)
    with ExitStack() as stack:
        jobs = {side: _job(stack, "served:Alone") for side in ("one", "all")}
        for job, threads in zip(jobs.values(), (1, cores), strict=True):
            job.call("launch", **shape, threads=threads)
        _take_turns(jobs, _turn_count(settings, 10), data["alone"], **large)
    return data | {"cores": cores}


def report_threads(data: dict[str, Any]) -> str:
    cases = (
        (f"{LARGE:,} rows", "large", 1.3),
        (f"{LARGE:,} rows, the store alone", "alone", 1.3),
        (f"{SMALL} rows", "small", 1),
    )
    return table(
        ["Step", "--threads 1", f"--threads {data['cores']}", "Speed over one"],
        (
            [
                label,
                _step_ms(data[key], "one"),
                _step_ms(data[key], "all"),
                at_least(paired_ratio(data[key], "all", "one"), target, "x"),
            ]
            for label, key, target in cases
        ),
    )
