"""One run: a cluster, its load, faults until the time is up, and the verdict."""

import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from psrpc.chaos import plan
from psrpc.chaos.checkpoints import Checkpoints
from psrpc.chaos.faults import inflict
from psrpc.chaos.load import Load
from psrpc.errors import Error
from psrpc.launch.local import LocalCluster


@dataclass
class Report:
    seed: int
    replicas: int
    lanes: list[str] = field(default_factory=list)
    pushes: int = 0
    rows_checked: int = 0
    faults: list[tuple[plan.Fault, float]] = field(default_factory=list)
    """Each that was survived, with its longest pause."""
    calm_pause_s: float = 0.0
    failure: str | None = None

    def pauses_s(self) -> dict[str, list[float]]:
        by_kind = {
            kind: [pause_s for fault, pause_s in self.faults if fault.kind == kind] for kind in plan.KINDS
        }
        return {kind: pauses_s for kind, pauses_s in by_kind.items() if pauses_s}


def run(seed: int, seconds: float, replicas: int, say: Callable[[str], None]) -> Report:
    report, stage = Report(seed, replicas), "before any fault"
    with (
        tempfile.TemporaryDirectory(prefix="psrpc-chaos-") as folder,
        # Given `checkpoint_dir`, it would save once more as it closes.
        LocalCluster(
            replicas + 1,
            replicas,
            state_dir=f"{folder}/state",
            scheduler_args=[f"--checkpoint-dir={folder}/saved"],
        ) as cluster,
    ):
        load = Load(cluster.address, seed)
        checkpoints = Checkpoints(cluster.address, load)
        try:
            with load:
                load.longest_pause_s()  # That was the filling of the tables.
                faults, started_s = plan.faults(seed, list(cluster.servers)), time.monotonic()
                while time.monotonic() - started_s < seconds:
                    fault = next(faults)
                    time.sleep(fault.delay_s)
                    report.calm_pause_s = max(report.calm_pause_s, load.longest_pause_s())
                    stage, at_s = f"in {fault.kind} {fault.target}", time.monotonic() - started_s
                    inflict(fault, cluster, load, checkpoints)
                    report.faults.append((fault, pause_s := load.longest_pause_s()))
                    say(f"{at_s:6.1f} s  {fault.kind:10}  {fault.target:10}  longest pause {pause_s:.2f} s")
                stage = "at the end"
                report.rows_checked = load.finish()
        except Error as error:
            report.failure = f"{stage}: {error}"
        report.lanes, report.pushes = load.lanes, load.pushes
    return report
