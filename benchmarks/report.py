"""The targets, and each section's results as Markdown, for the terminal and the docs alike."""

from collections.abc import Callable
from statistics import median
from typing import Any

from benchmarks.cells import Rounds, at_least, at_most, number, p99, paragraphs, rate, rate_and_spread, table
from benchmarks.contenders import CONTENDERS, LANES

# Steps per second over PyTorch RPC's.
SPEED_TARGETS = {
    "shm": {"embedding": 6, "scalar": 1.1, "dense": 2, "tiny": 2, "pipelined": 10},
    "tcp": {"embedding": 4, "scalar": 1, "dense": 1.25, "tiny": 3, "pipelined": 10},
    "grpc": {"embedding": 2, "scalar": 0.7, "dense": 0.6, "tiny": 1.2, "pipelined": 5},
}
BASELINES = {"shm": "torch", "tcp": "torch-tcp", "grpc": "torch-tcp"}
MAX_METRICS_COST_PERCENT = 3
MAX_BYTES_PER_ROW = {"embedding": 96, "scalar": 28}
MAX_GROWTH_COST = 1.5
MAX_GROWTH_WAIT_MS = 100
MAX_PLUGIN_COST = 1.5
MIN_RATE_UNDER_LOSS = 0.8
MIN_RATE_WITH_TWO_REPLICAS = 0.5
MIN_RATE_WITH_MOST_CLIENTS = 0.6
MAX_IDLE_PERCENT = 2
MAX_WORKER_MB = 600
MAX_PAUSES_S = {
    "kill": ("`kill -9` of a server", 1),
    "freeze": ("A server freezes (SIGSTOP)", 1.5),
    "add": ("A server joins", 0.5),
    "drain": ("A server drains (SIGTERM)", 0.5),
}


def peer_wins(timings: dict[str, dict[str, Rounds]]) -> list[str]:
    """List each cell where the best peer is faster. Only `shm` is held to peers that share memory."""
    wins = []
    for lane in (lane for lane in LANES if lane in timings):
        rivals = [n for n in timings if CONTENDERS[n].package and (lane == "shm" or n != "torch")]
        for workload, rounds in timings[lane].items():
            best, name = max(((rate(timings[n][workload]), n) for n in rivals), default=(0, ""))
            if best > rate(rounds):
                lead = number(best / rate(rounds))
                wins.append(f"- {workload} on `{lane}`: {CONTENDERS[name].label} is {lead}x as fast.")
    return wins


def peers(data: dict[str, Any]) -> str:
    timings = data["timings"]
    names = sorted(timings, key=lambda name: name not in LANES)
    workloads = list(timings[names[0]]) if names else []

    def grid(title: str, cell: Callable[[Rounds], str]) -> str:
        rows = ([CONTENDERS[n].label, *(cell(timings[n][w]) for w in workloads)] for n in names)
        return table([title, *workloads], rows)

    def ratio(lane: str, workload: str) -> str:
        ours, theirs = timings[lane][workload], timings[BASELINES[lane]][workload]
        speedup, target = rate(ours) / rate(theirs), SPEED_TARGETS[lane].get(workload)
        return at_least(speedup, target, "x") if target else f"{number(speedup)}x"

    compared = [lane for lane in LANES if lane in timings and BASELINES[lane] in timings]
    wins = "\n".join(peer_wins(timings)) or "- Nowhere in this run."
    return paragraphs(
        grid("Steps per second", rate_and_spread),
        table(["Over PyTorch RPC", *workloads], ([n, *(ratio(n, w) for w in workloads)] for n in compared)),
        grid("p99 of a step, ms", p99),
        f"Where another system wins:\n\n{wins}" if compared else "",
        *(f"{CONTENDERS[name].label} could not be installed, and was skipped." for name in data["skipped"]),
    )


def memory(data: dict[str, dict[str, float]]) -> str:
    rows = [
        ["psrpc", *(at_most(size, MAX_BYTES_PER_ROW[w]) for w, size in sizes.items())]
        if name in LANES
        else [CONTENDERS[name].label, *map(number, sizes.values())]
        for name, sizes in data.items()
    ]
    titles = {"embedding": "16 floats", "scalar": "1 float"}
    return table(["Bytes per row", *(titles[w] for w in next(iter(data.values()), []))], rows)


def growth(data: dict[str, Any]) -> str:
    timings = data["timings"]
    costs = {
        "small": "1x",
        "large": at_most(rate(timings["small"]) / rate(timings["large"]), MAX_GROWTH_COST, "x"),
    }
    return table(
        ["Rows", "Steps per second", "Cost of a step", "Longest push while growing"],
        (
            [
                number(rows),
                rate_and_spread(timings[size]),
                costs[size],
                at_most(data["longest_fill_ms"][size], MAX_GROWTH_WAIT_MS, " ms"),
            ]
            for size, rows in data["rows"].items()
        ),
    )


def _pairs(timings: dict[str, Rounds], first: str, second: str) -> list[tuple[str, Rounds, Rounds]]:
    return [
        (n, timings[f"{n} {first}"], timings[f"{n} {second}"]) for n in LANES if f"{n} {first}" in timings
    ]


def loss(data: dict[str, Rounds]) -> str:
    return table(
        ["Lane", "Steps per second, no loss", "1% loss", "Rate kept", "p99 at 1% loss, ms"],
        (
            [
                lane,
                rate_and_spread(clean),
                rate_and_spread(lossy),
                at_least(rate(lossy) / rate(clean), MIN_RATE_UNDER_LOSS),
                p99(lossy),
            ]
            for lane, clean, lossy in _pairs(data, "0", "1")
        ),
    )


def zipf(data: dict[str, Any]) -> str:
    return table(
        ["Lane", "Steps per second, distinct keys", f"Zipf ({data['distinct']:.0%} distinct)", "Ratio"],
        (
            [lane, rate_and_spread(even), rate_and_spread(skewed), f"{number(rate(skewed) / rate(even))}x"]
            for lane, even, skewed in _pairs(data["timings"], "uniform", "zipf")
        ),
    )


def scaling(data: dict[str, dict[str, Rounds]]) -> str:
    clients = list(next(iter(data.values())))
    most = max(clients, key=int)
    return table(
        [
            "Servers",
            *(f"{n} client{'s' * (n != '1')}" for n in clients),
            f"{most} over the best",
            f"p99 with {most}, ms",
        ],
        (
            [
                servers,
                *map(rate_and_spread, cells.values()),
                at_least(rate(cells[most]) / max(map(rate, cells.values())), MIN_RATE_WITH_MOST_CLIENTS),
                p99(cells[most]),
            ]
            for servers, cells in data.items()
        ),
    )


def idle(data: dict[str, float]) -> str:
    rows = ([name, at_most(percent, MAX_IDLE_PERCENT, "%")] for name, percent in data.items())
    return table(["Idle process", "Share of one core"], rows)


def failover(data: dict[str, Any]) -> str:
    one, two, saturation = data["replicas"]["1"], data["replicas"]["2"], data["saturation"]
    return paragraphs(
        table(
            ["Event", "Times", "Longest step"],
            (
                [label, str(len(data["pauses"][event])), at_most(max(data["pauses"][event]), limit_s, " s")]
                for event, (label, limit_s) in MAX_PAUSES_S.items()
            ),
        ),
        table(
            ["Replicas", "Steps per second", "Rate kept"],
            [
                ["1", rate_and_spread(one), "1"],
                ["2", rate_and_spread(two), at_least(rate(two) / rate(one), MIN_RATE_WITH_TWO_REPLICAS)],
            ],
        ),
        f"Servers declared dead in {saturation['seconds']:g} s with every core oversubscribed: "
        f"{at_most(saturation['declared_dead'], 0)}.",
    )


def training(data: dict[str, Any]) -> str:
    seconds = {name: median(times) for name, times in data["seconds"].items()}
    speed = table(
        [f"One pass over {data['rows']:,} rows", "Seconds", "Range", "Test log-loss"],
        (
            [name, number(seconds[name]), f"{min(t):.1f} to {max(t):.1f}", f"{data['logloss'][name]:.4f}"]
            for name, t in data["seconds"].items()
        ),
    )
    verdict = "Vowpal Wabbit could not be installed, and was skipped."
    if peer := seconds.get("Vowpal Wabbit"):
        loss = data["logloss"]["psrpc"] / data["logloss"]["Vowpal Wabbit"]
        verdict = f"Over Vowpal Wabbit's: speed {at_least(peer / seconds['psrpc'], 1.5, 'x')}, "
        verdict += f"log-loss {at_most(loss, 1, 'x')}."
    memory = ([f"{int(rows):,}", at_most(mb, MAX_WORKER_MB, " MB")] for rows, mb in data["worker_mb"].items())
    return paragraphs(speed, verdict, table(["Rows", "A worker's peak memory"], memory))


def codecs(data: dict[str, dict[str, float]]) -> str:
    plain = data["none"]["row_bytes"]
    rows = (
        [
            name,
            number(run["row_bytes"]),
            f"{1 - run['row_bytes'] / plain:.0%}",
            f"{run['logloss']:.4f}",
            f"{run['accuracy']:.4f}",
        ]
        for name, run in data.items()
    )
    return table(
        ["Codec", "Bytes per pushed row, with its key", "Saved", "Test log-loss", "Test accuracy"], rows
    )


def store(data: dict[str, Any]) -> str:
    plugins = (
        [name, f"{number(ms['built in'])} ms"]
        + [at_most(ms[style] / ms["built in"], MAX_PLUGIN_COST, "x") for style in ("loop", "arrays")]
        for name, ms in data["plugins"].items()
    )
    limits = (
        [name, number(run["row_bytes"]), f"{number(run['stored_ms'])} ms", f"{number(run['new_ms'])} ms"]
        for name, run in data["limits"].items()
    )
    shrinking = data["shrinking"]
    return paragraphs(
        table(["Pull, then push", "Built in", "Plugin, as a loop", "Plugin, as array expressions"], plugins),
        table(["Limit", "Bytes per row of 16", "A step on stored keys", "A step on new keys"], limits),
        f"Freeing a quarter of the shards of {shrinking['rows']:,} rows of 16 returns "
        f"{shrinking['freed']:.0%} of the memory in {number(shrinking['total_ms'])} ms, "
        f"of which the longest step takes {number(shrinking['longest_ms'])} ms.",
    )


def metrics(data: dict[str, list[dict[str, float]]]) -> str:
    return table(
        ["Workload", "Steps per second, no counters", "Counted and scraped", "Cost"],
        (
            [
                name,
                *(number(median(run[state] for run in runs)) for state in ("off", "on")),
                at_most(
                    100 * median(1 - run["on"] / run["off"] for run in runs), MAX_METRICS_COST_PERCENT, "%"
                ),
            ]
            for name, runs in data.items()
        ),
    )
