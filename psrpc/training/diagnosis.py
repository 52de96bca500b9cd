"""Where a job's training time went, and which worker or server held it up."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from statistics import median

from psrpc.v1 import job_pb2, scheduler_pb2

Accounts = dict[str, dict[str, float]]
ACTIVITIES = ("reading", "computing", "communicating", "waiting")
# To be named, a node must take this many times as long as the median of the others...
_SLOWER = 2.0
# ...and the excess must matter, both beside the job's length and beside the noise in a short one.
_LEAST_SHARE = 0.1
_LEAST_S = 0.3


@dataclass(frozen=True)
class Diagnosis:
    """Where a job's time went.

    Attributes:
        shares: Of the workers' time, by activity. They sum to 1, unless nothing was trained.
        straggler: The name of a worker that was much slower than the others.
        hot_server: The name of a server that was much busier than the others.
        lines: All that, in words.
    """

    shares: dict[str, float]
    straggler: str | None
    hot_server: str | None
    lines: list[str]

    def __str__(self) -> str:
        return "\n".join(self.lines)


class WorkerLedger:
    """Adds up what workers report in training passes."""

    def __init__(self) -> None:
        self._totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._finished_at: dict[str, float] = {}
        self._held: Counter[str] = Counter()

    def note(self, event: job_pb2.TrainResponse, now_s: float) -> None:
        if event.report.finished:
            report = event.report
            timing = {field.name: value for field, value in report.timing.ListFields()}
            self._totals[report.worker].update(examples=report.examples, **timing)
            self._finished_at[report.worker] = now_s
        if event.HasField("held"):
            self._held.update({event.held.worker: event.held.seconds})
        if event.HasField("lost"):
            self._finished_at.pop(event.lost.worker, None)

    def end_pass(self) -> None:
        """Each worker has waited since its last task, for the last task of all."""
        end_s = max(self._finished_at.values(), default=0)
        for worker, at_s in self._finished_at.items():
            self._totals[worker].update({"waiting_s": end_s - at_s})
        self._finished_at.clear()

    def accounts(self) -> Accounts:
        accounts = {}
        for worker, totals in sorted(self._totals.items()):
            account: dict[str, float] = {
                name: totals[name] for name in ("examples", *map(_field, ACTIVITIES))
            }
            # To the worker, a pull that a server held for slower workers was only a long pull.
            held_s = min(self._held[worker], account["communicating_s"])
            account["communicating_s"] -= held_s
            account["waiting_s"] += held_s
            accounts[worker] = account
        return accounts


def server_accounts(
    before: Iterable[scheduler_pb2.ServerStatus], after: Iterable[scheduler_pb2.ServerStatus]
) -> Accounts:
    """What each server did between two readings. One that came, went or restarted cannot be compared."""
    first = {server.name: server.load for server in before if server.HasField("load")}
    return {
        server.name: {
            "seconds": new.uptime_s - old.uptime_s,
            "busy_s": new.busy_s - old.busy_s,
            "keys": new.keys_pushed + new.keys_pulled - old.keys_pushed - old.keys_pulled,
        }
        for server in after
        if (old := first.get(server.name)) is not None
        and (new := server.load).uptime_s > old.uptime_s
        and new.busy_s >= old.busy_s
    }


def diagnose(workers: Accounts, servers: Accounts) -> Diagnosis:
    seconds = {name: sum(account[_field(name)] for account in workers.values()) for name in ACTIVITIES}
    total_s = sum(seconds.values())
    shares = {name: taken_s / (total_s or 1) for name, taken_s in seconds.items()}
    parts = ", ".join(f"{share:.0%} {name}" for name, share in shares.items())
    lines = [f"Workers' time: {parts} for other workers"] if total_s else []
    straggler, hot_server = _straggler(workers), _hot_server(servers)
    findings = [finding[1] for finding in (straggler, hot_server) if finding]
    lines += findings or ["No straggler and no hot server"]
    return Diagnosis(
        shares, straggler[0] if straggler else None, hot_server[0] if hot_server else None, lines
    )


def _straggler(workers: Accounts) -> tuple[str, str] | None:
    """Compared by the row, since slow workers are dealt fewer."""
    working = ACTIVITIES[:-1]
    paces = {
        worker: {name: account[_field(name)] / account["examples"] for name in working}
        for worker, account in workers.items()
        if account["examples"]
    }
    if not (found := _outlier({worker: sum(pace.values()) for worker, pace in paces.items()})):
        return None
    worker, ratio = found
    pace, account = paces.pop(worker), workers[worker]
    excess_s = sum(pace.values()) * account["examples"] * (1 - 1 / ratio)
    if not _matters(excess_s, sum(account[_field(name)] for name in ACTIVITIES)):
        return None
    cause = max(working, key=lambda name: pace[name] - median(other[name] for other in paces.values()))
    check = {
        "reading": "disk and processor",
        "computing": "processor",
        "communicating": "network and processor",
    }
    return worker, (
        f"Straggler: {worker} took {ratio:.1f} times as long a row as the others, mostly {cause}; "
        f"check its {check[cause]}"
    )


def _hot_server(servers: Accounts) -> tuple[str, str] | None:
    if not (found := _outlier({server: account["busy_s"] for server, account in servers.items()})):
        return None
    server, ratio = found
    account = servers[server]
    if not _matters(account["busy_s"] * (1 - 1 / ratio), account["seconds"]):
        return None
    keys = account["keys"] / max(median(servers[other]["keys"] for other in servers if other != server), 1)
    return server, (
        f"Hot server: {server} was busy {account['busy_s'] / account['seconds']:.0%} of the time, "
        f"{ratio:.1f} times as long as the others, with {keys:.1f} times their keys; "
        "check its machine, and what else uses it"
    )


def _outlier(costs: Mapping[str, float]) -> tuple[str, float] | None:
    """The costliest, and its cost over the median of the others', if that is large."""
    if len(costs) < 2:
        return None
    *others, worst = sorted(costs, key=costs.__getitem__)
    ratio = costs[worst] / max(median(costs[name] for name in others), 1e-12)
    return (worst, ratio) if ratio >= _SLOWER else None


def _matters(excess_s: float, length_s: float) -> bool:
    return excess_s >= max(_LEAST_S, _LEAST_SHARE * length_s)


def _field(activity: str) -> str:
    return f"{activity}_s"
