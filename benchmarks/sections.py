"""The benchmark's sections: which jobs each one runs. Each returns plain data for `report`."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby, product
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import asyncio_rate, delay, model, report, scheduler, steps, takeover, tls
from benchmarks.click_model import section as click_model
from benchmarks.contenders import CONTENDERS, LANES, SHARED_WORKLOADS
from benchmarks.environments import peer_python
from benchmarks.jobs import run_job
from benchmarks.large import sections as large
from benchmarks.serving import section as serving
from psrpc.bench.workloads import REAL_STEPS, WORKLOADS

SETUP_TIMEOUT_S = 300
IDLE_SECONDS = 5
SATURATED_SECONDS = 10


@dataclass(frozen=True)
class Settings:
    workloads: tuple[str, ...] = (*REAL_STEPS, *WORKLOADS)
    contenders: tuple[str, ...] = tuple(CONTENDERS)
    parts: tuple[str, ...] = tuple(serving.PARTS)
    servers: tuple[int, ...] = (1, 2, 4)
    clients: tuple[int, ...] = (1, 2, 8, 32)
    transport: str = "auto"
    rounds: int = 3
    seconds: float = 1.0
    shrink: int = 1

    @property
    def lanes(self) -> list[str]:
        return [name for name in self.contenders if name in LANES]

    def job(self, function: str, *shared: str, **arguments: Any) -> Any:
        """Run a job with `arguments`, and with the settings that `shared` names."""
        arguments |= {name: getattr(self, name) for name in shared}
        timeout_s = SETUP_TIMEOUT_S + 30 * self.rounds * self.seconds
        return run_job(f"benchmarks.{function}", timeout_s=timeout_s, shrink=self.shrink, **arguments)


def _pythons(names: list[str]) -> dict[str, Path | str]:
    """Return the interpreter of each contender that can run here."""
    packages = {name: CONTENDERS[name].package for name in names}
    pythons = {
        name: peer_python(package) if package else sys.executable for name, package in packages.items()
    }
    return {name: python for name, python in pythons.items() if python}


def peers(settings: Settings) -> dict[str, Any]:
    workloads = [name for name in SHARED_WORKLOADS if name in settings.workloads]
    pythons = _pythons(list(settings.contenders) if workloads else [])
    timings = {name: {workload: [] for workload in workloads} for name in pythons}
    launches = [list(names) for _, names in groupby(workloads, lambda name: SHARED_WORKLOADS[name].servers)]
    for index in range(settings.rounds):
        # Every other round runs backwards, so that no contender always follows the same one.
        for names, name in product(launches, reversed(pythons) if index % 2 else pythons):
            launch = settings.job(
                "contenders.measure:speed",
                "seconds",
                python=pythons[name],
                contender=name,
                names=names,
            )
            for workload, timing in launch.items():
                timings[name][workload].append(timing)
            rates = ", ".join(f"{w} {timing['steps_per_s']:,.0f}" for w, timing in launch.items())
            print(f"  round {index + 1}, {name}: {rates}", file=sys.stderr)
    skipped = [name for name in settings.contenders if workloads and name not in pythons]
    return {"timings": timings, "skipped": skipped}


def memory(settings: Settings) -> dict[str, dict[str, float]]:
    # Lanes share one store, and so do PyTorch's channels.
    names = settings.lanes[-1:] + [name for name in ("torch", "mxnet") if name in settings.contenders]
    return {
        name: {
            workload: settings.job(
                "contenders.measure:bytes_per_row", python=python, contender=name, name=workload
            )
            for workload in ("embedding", "scalar")
            if workload in settings.workloads
        }
        for name, python in _pythons(names).items()
    }


def growth(settings: Settings) -> Any:
    return settings.job("scenarios:growth", "transport", "rounds", "seconds")


def loss(settings: Settings) -> Any:
    return settings.job("scenarios:loss", "lanes", "rounds", "seconds")


def zipf(settings: Settings) -> Any:
    return settings.job("scenarios:zipf", "lanes", "rounds", "seconds")


def scaling(settings: Settings) -> Any:
    return settings.job("scaling:scaling", "servers", "clients", "transport", "rounds", "seconds")


def idle(settings: Settings) -> Any:
    return settings.job("scenarios:idle", "transport", seconds=IDLE_SECONDS * settings.seconds)


def failover(settings: Settings) -> dict[str, Any]:
    return {
        "pauses": settings.job("faults:pauses", "transport", rounds=(settings.rounds + 2) // 3),
        "saturation": settings.job(
            "faults:saturation", "transport", seconds=SATURATED_SECONDS * settings.seconds
        ),
        "replicas": settings.job("scenarios:replicas", "transport", "rounds", "seconds"),
    }


def training(settings: Settings) -> Any:
    peer_python("vowpalwabbit")  # Installing is no part of the job's time limit.
    timeout_s = 2 * SETUP_TIMEOUT_S * settings.rounds
    return run_job(
        "benchmarks.training:measure", timeout_s=timeout_s, rounds=settings.rounds, shrink=settings.shrink
    )


def codecs(settings: Settings) -> Any:
    return settings.job("codecs:measure")


def store(settings: Settings) -> Any:
    return settings.job("store:measure", "rounds")


def metrics(settings: Settings) -> Any:
    return settings.job("metrics:measure", "transport", "rounds", "seconds")


class Section(NamedTuple):
    measure: Callable[[Settings], Any]
    report: Callable[[Any], str]


SECTIONS = {
    "steps": Section(steps.measure, steps.report),
    "asyncio": Section(asyncio_rate.measure, asyncio_rate.report),
    "tls": Section(tls.measure, tls.report),
    "delay": Section(delay.measure, delay.report),
    "peers": Section(peers, report.peers),
    "memory": Section(memory, report.memory),
    "growth": Section(growth, report.growth),
    "store": Section(store, report.store),
    "half": Section(large.measure_half, large.report_half),
    "disk": Section(large.measure_disk, large.report_disk),
    "threads": Section(large.measure_threads, large.report_threads),
    "loss": Section(loss, report.loss),
    "zipf": Section(zipf, report.zipf),
    "scaling": Section(scaling, report.scaling),
    "idle": Section(idle, report.idle),
    "failover": Section(failover, report.failover),
    "takeover": Section(takeover.measure, takeover.report),
    "scheduler": Section(scheduler.measure, scheduler.report),
    "serving": Section(serving.measure, serving.report),
    "training": Section(training, report.training),
    "click_model": Section(click_model.measure, click_model.report),
    "codecs": Section(codecs, report.codecs),
    "metrics": Section(metrics, report.metrics),
    "model": Section(model.measure, model.report),
}
