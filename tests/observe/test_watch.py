import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from rich.console import Console

import psrpc
from psrpc.cli import status
from psrpc.cli.dashboard import draw
from psrpc.errors import UnavailableError
from psrpc.observe import rates
from psrpc.v1.scheduler_pb2 import GetStatusResponse


def reading(seconds, *, incarnation="a"):
    """A cluster whose second server does three times the work, and whose rank 1 holds up rank 0."""
    found = GetStatusResponse(healthy=True)
    for share, name in ((1, "cool"), (3, "hot")):
        found.view.servers.add(name=name, incarnation=incarnation)
        load = {"uptime_s": seconds, "busy_s": 0.25 * share * seconds, "keys_pushed": 1000 * share * seconds}
        found.servers.add(name=name, rows=50, load=load)
    found.workers.add(name="[red]w\x1b[2J", address="a:1", state="working", examples=500 * seconds)
    found.ranks.add(session=5, group="g", rank=0, pushes=10 * seconds, waited_s=0.8 * seconds)
    found.ranks.add(session=6, group="g", rank=1, pushes=10 * seconds)
    return found


def test_the_view_fits_80_columns_and_shows_names_as_text():
    console = Console(width=80)
    with console.capture() as captured:
        console.print(draw(status._with_rates(reading(1), reading(3), 2)))
    lines = [" ".join(line.split()) for line in captured.get().splitlines()]
    assert "balance: the largest share is 1.00x the mean rows, 1.50x the mean traffic" in lines
    assert "slowest rank: 1 of group g (100.0 ms of work a push)" in lines
    assert "hot 50 - 0 3000 0 0.0 75%" in lines
    assert "[red]w\\x1b[2J a:1 working 1,500 500" in lines


@pytest.mark.parametrize(
    ("follower", "lines"),
    [
        (None, []),
        ({}, ["has loaded nothing from /saved for 0.0 s"]),
        ({"checkpoint": "/saved/a", "age_s": 1.26}, ["serves /saved/a, age 1.3 s"]),
        (
            {"checkpoint": "/saved/a", "age_s": 9000, "problem": "/saved/b is damaged\x1b"},
            ["serves /saved/a, age 2.5 h", "cannot load: /saved/b is damaged\\x1b"],
        ),
    ],
)
def test_a_follower_shows_its_age_and_its_problem(follower, lines):
    found = GetStatusResponse(healthy=True, view={"following": "/saved"}, follower=follower)
    console = Console(width=80)
    with console.capture() as captured:
        console.print(draw(status.summarize(found)))
    assert captured.get().splitlines() == ["healthy", *(f"follower: {line}" for line in lines)]


def test_a_half_precision_table_shows_its_storage():
    found, console = reading(1), Console(width=80)
    for name, storage in (("whole", ""), ("half", "bfloat16")):
        found.view.tables.add(spec={"name": name, "dtype": "float32", "storage": storage})
        with console.capture() as captured:
            console.print(draw(summary := status.summarize(found)))
        assert ("storage" in captured.get()) == bool(storage)
    assert [table["storage"] for table in summary["tables"]] == ["float32", "bfloat16"]


def test_a_restarted_server_has_no_rate():
    assert rates.server_rates(reading(1), reading(3, incarnation="b")) == {}


@pytest.mark.parametrize(
    ("ranks", "slowest"),
    [
        pytest.param([(100, 0), (20, 0), (90, 0)], [1], id="async: the fewest pushes"),
        pytest.param([(10, 0.7), (10, 0.6), (10, 0.1)], [2], id="sync: the least waiting"),
        pytest.param([(0, 1), (0, 0), (0, 1)], [1], id="stuck: the one that is waited for"),
        pytest.param([(0, 0.6), (50, 0)], [1], id="not one that has reached the barrier"),
        pytest.param([(0, 0), (0, 0)], [], id="idle"),
        pytest.param([(5, 0)], [], id="alone"),
    ],
)
def test_the_slowest_rank(ranks, slowest):
    rows = [{"group": "g", "rank": n, "pushes_per_s": p, "waiting": w} for n, (p, w) in enumerate(ranks)]
    assert [rank["rank"] for rank in rates.slowest_ranks(rows)] == slowest


def test_a_watch_outlives_the_scheduler(monkeypatch):
    answers = iter([reading(1), UnavailableError("it is away"), reading(2), reading(3)])

    def read(_):
        if isinstance(answer := next(answers), Exception):
            raise answer
        return answer

    monkeypatch.setattr(status, "_read", read)
    frames = status._watch("", 0)
    _, away, back, later = (next(frames) for _ in range(4))
    assert not away["healthy"] and away["problems"] == ["it is away"]
    assert [frame["servers"][0]["busy"] for frame in (back, later)] == [None, 0.25]


def test_a_planted_straggler_is_named(cluster, name):
    stopping, keys = threading.Event(), np.arange(100)

    def work(rank):
        with psrpc.connect(cluster.address, rank=rank, workers=2, group=name) as ps:
            table = ps.table(name, consistency="sync")
            while not stopping.is_set():
                table.pull(keys)
                time.sleep(0.2 * rank)
                table.push(keys, np.ones(100))

    command = [sys.executable, "-m", "psrpc", "status", "--watch", "--json", "--interval=0.5"]
    with (
        ThreadPoolExecutor(2) as pool,
        subprocess.Popen([*command, "--scheduler", cluster.address], stdout=subprocess.PIPE) as watcher,
    ):
        workers = [pool.submit(work, rank) for rank in (0, 1)]
        try:
            for frame in map(json.loads, watcher.stdout):
                assert not any(worker.done() for worker in workers)
                ranks = [rank for rank in frame["ranks"] if rank["group"] == name and rank["pushes_per_s"]]
                if len(ranks) == 2 and any(rank["waiting"] > 0.7 for rank in ranks):
                    break
        finally:
            stopping.set()
            watcher.terminate()
    assert [rank["rank"] for rank in frame["slowest_ranks"] if rank["group"] == name] == [1]
    assert all(server["keys_pushed_per_s"] > 0 and server["busy"] > 0 for server in frame["servers"])
