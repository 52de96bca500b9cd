"""The example's click model on psrpc, on a PyTorch RPC parameter server, on TorchRec, and in one process."""

import math
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.cells import Rounds, at_least, rate_and_spread, table
from benchmarks.contenders import CONTENDERS
from benchmarks.environments import INSTALL_TIMEOUT_S, ROOT, SCRATCH
from benchmarks.jobs import JobError

MIN_SPEEDUP, MIN_PERCENT = 2, 90
STEPS_PER_SECOND = 64  # Contenders must take the same steps, so --seconds sets their number.
MAX_LOSS_ERROR, MAX_STALE_LOSS_ERROR = 1e-3, 0.02  # Relative.
LAYOUTS = {"fields": "A table per field", "joined": "One table"}
VARIANTS = {"step": "psrpc shm, `step(wait=False)`", "stale": "psrpc shm, `stale=True`"}
OTHERS = {"local": "One process, no server", "torchrec": "TorchRec on gloo, two ranks"}
LABELS = {name: contender.label for name, contender in CONTENDERS.items()} | VARIANTS | OTHERS
PEERS = ("torch", "torch-tcp")

Timings = dict[str, dict[str, list[dict[str, float]]]]
"""By contender, then layout: each round's `steps_per_s` and last `loss`."""


def install_torchrec() -> Path | None:
    """The folder that has it, or None, having said why, if it cannot be installed."""
    wanted, folder = ROOT / "tests" / "torch" / "torchrec.txt", SCRATCH / "torchrec"
    if not (ready := folder / "ready").exists() or ready.read_text() != wanted.read_text():
        print(f"Installing TorchRec into {folder}", file=sys.stderr)
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--upgrade", "--target", folder]
        if subprocess.run([*install, "-r", wanted], timeout=INSTALL_TIMEOUT_S).returncode:
            print("Skipping TorchRec: it cannot be installed here", file=sys.stderr)
            return None
        ready.write_text(wanted.read_text())
    return folder


def measure(settings: Any) -> Timings:
    # A job for each system, since PyTorch RPC's threads spin even when idle.
    jobs = [("click_model.on_psrpc:measure", {"lanes": settings.lanes})]
    jobs += [
        ("click_model.on_torch_rpc:measure", {"name": name}) for name in PEERS if name in settings.contenders
    ]
    if len(jobs) == 1 + len(PEERS) and (packages := install_torchrec()):
        jobs.append(("click_model.on_torchrec:measure", {"packages": str(packages)}))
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


def ratio(ours: Rounds, *others: Rounds) -> float:
    """To the fastest of the others, round by round, since the machine's speed drifts."""
    rates = ([timing["steps_per_s"] for timing in timings] for timings in zip(ours, *others, strict=True))
    return median(own / max(theirs) for own, *theirs in rates)


def report(timings: Timings) -> str:
    def speedup(name: str, layout: str) -> str:
        peers = [timings[peer][layout] for peer in PEERS if peer in timings]
        if not peers or name in (*PEERS, *OTHERS):
            return ""
        return at_least(ratio(timings[name][layout], *peers), MIN_SPEEDUP, "x")

    def share(name: str) -> str:
        percent = 100 * ratio(timings[name]["fields"], timings[name]["joined"])
        return f"{percent:.0f}%" if name in (*PEERS, *OTHERS) else at_least(percent, MIN_PERCENT, "%")

    def cells(name: str) -> list[str]:
        pairs = ((rate_and_spread(timings[name][layout]), speedup(name, layout)) for layout in LAYOUTS)
        return [LABELS[name], *(cell for pair in pairs for cell in pair), share(name)]

    header = [title for layout in LAYOUTS.values() for title in (layout, "Over the faster PyTorch RPC")]
    return table(["Steps per second", *header, "Per field over one table"], map(cells, timings))
