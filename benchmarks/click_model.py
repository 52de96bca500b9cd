"""The example's click model on psrpc, on a PyTorch RPC parameter server, and in one process."""

import math
import sys
from typing import Any

from benchmarks.cells import at_least, rate, rate_and_spread, table
from benchmarks.contenders import CONTENDERS
from benchmarks.jobs import JobError

MIN_SPEEDUP = 2
STEPS_PER_SECOND = 40  # Contenders must take the same steps, so --seconds sets their number.
MAX_LOSS_ERROR, MAX_STALE_LOSS_ERROR = 1e-3, 0.02  # Relative.
LAYOUTS = {"fields": "A table per field", "joined": "One table"}
LABELS = {name: contender.label for name, contender in CONTENDERS.items()} | {
    "stale": "psrpc shm, `stale=True`",
    "local": "One process, no server",
}
PEERS = ("torch", "torch-tcp")

Timings = dict[str, dict[str, list[dict[str, float]]]]
"""By contender, then layout: each round's `steps_per_s` and last `loss`."""


def measure(settings: Any) -> Timings:
    # A job for each system, since PyTorch RPC's threads spin even when idle.
    jobs = [("click_model_psrpc:measure", {"lanes": settings.lanes})]
    jobs += [("click_model_rpc:measure", {"name": name}) for name in PEERS if name in settings.contenders]
    steps = math.ceil(STEPS_PER_SECOND * settings.seconds)
    timings: Timings = {}
    for index in range(settings.rounds):
        for function, arguments in reversed(jobs) if index % 2 else jobs:
            for name, layouts in settings.job(function, steps=steps, **arguments).items():
                for layout, timing in layouts.items():
                    timings.setdefault(name, {}).setdefault(layout, []).append(timing)
                rates = ", ".join(
                    f"{layout} {timing['steps_per_s']:.1f}" for layout, timing in layouts.items()
                )
                print(f"  round {index + 1}, {name}: {rates}", file=sys.stderr)
    check(timings)
    return timings


def check(timings: Timings) -> None:
    expected = timings["local"]["fields"][0]["loss"]
    for name, layouts in timings.items():
        tolerance = MAX_STALE_LOSS_ERROR if name == "stale" else MAX_LOSS_ERROR
        for loss in (timing["loss"] for rounds in layouts.values() for timing in rounds):
            if not math.isclose(loss, expected, rel_tol=tolerance):
                raise JobError(f"{LABELS[name]} ended at a loss of {loss}, and one process at {expected}")


def report(timings: Timings) -> str:
    def cells(name: str, layout: str) -> list[str]:
        rounds = timings[name][layout]
        peers = [rate(timings[peer][layout]) for peer in PEERS if peer in timings]
        is_judged = peers and name not in (*PEERS, "local")
        return [
            rate_and_spread(rounds),
            at_least(rate(rounds) / max(peers), MIN_SPEEDUP, "x") if is_judged else "",
        ]

    header = [title for layout in LAYOUTS.values() for title in (layout, "Over the faster PyTorch RPC")]
    rows = ([LABELS[n], *(cell for layout in LAYOUTS for cell in cells(n, layout))] for n in timings)
    return table(["Steps per second", *header], rows)
