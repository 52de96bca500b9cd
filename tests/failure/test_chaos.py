import itertools
import json
import os
import signal
import subprocess

import numpy as np
import psutil
import pytest

from psrpc.chaos import plan
from psrpc.chaos.load import COUNTERS, DIM, BrokenPromiseError, Load, check_counters
from tests.failure.tools import PATIENCE_S, eventually, python

SERVERS = ["server-0", "server-1", "server-2"]


def first_faults(seed, count, servers=SERVERS):
    return list(itertools.islice(plan.faults(seed, servers), count))


def seed_that_begins_with(kind, servers=SERVERS):
    return next(seed for seed in itertools.count() if first_faults(seed, 1, servers)[0].kind == kind)


def test_a_plan_repeats_covers_every_kind_and_keeps_enough_servers():
    for seed in range(200):
        faults, live = first_faults(seed, 40), set(SERVERS)
        assert faults == first_faults(seed, 40) != first_faults(seed + 1, 40)
        assert {fault.kind for fault in faults[:10]} == set(plan.KINDS)
        for fault in faults:
            assert (fault.target in live) == (fault.kind not in ("join", "scheduler"))
            if fault.kind in ("join", "kill", "drain", "stop"):
                live ^= {fault.target}
            assert 2 <= len(live) <= 4


@pytest.mark.parametrize(
    ("mode", "right", "wrong"),
    [
        ("async", [5, 0, 9], [4, 5, 5]),
        ("async", [5, 0, 9], [6, 5, 5]),
        ("bounded", [5, 3, 9], [5, 2, 5]),
        ("sync", [5, 5, 5], [5, 5, 4]),
        ("sync", [5, 5, 5], [5, 6, 5]),
    ],
)
def test_one_wrong_counter_is_noticed(mode, right, wrong):
    counters = np.tile(right, (len(COUNTERS), 1))
    check_counters(counters, mode, 0, 5)
    counters[7] = wrong
    with pytest.raises(BrokenPromiseError, match=f"key {COUNTERS[7]}"):
        check_counters(counters, mode, 0, 5)


def test_one_stray_push_is_noticed(cluster, ps):
    try:
        with Load(cluster.address) as load:
            ps.table("async").push([17], np.eye(1, DIM, dtype=np.int64))
            with pytest.raises(BrokenPromiseError, match=r"1 rows of the async table .* key 17 "):
                load.finish()
    finally:
        for mode in ("async", "bounded", "sync"):
            ps.drop_table(mode)


def test_a_short_run_passes(run_psrpc, tmp_path):
    seed = seed_that_begins_with("kill")
    run = run_psrpc("chaos", "--seed", seed, "--seconds=1", "--json", env={"TMPDIR": str(tmp_path)})
    report = json.loads(run.stdout)
    assert (run.returncode, report["ok"], report["faults"][0]["kind"]) == (0, True, "kill"), run.stderr
    assert report["pushes"] and report["rows_checked"] and report["longest_pause_s"]["kill"] > 0
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_run_with_one_replica_fails(run_psrpc):
    run = run_psrpc("chaos", "--seed", seed_that_begins_with("kill", SERVERS[:2]), "--replicas=1")
    assert run.returncode == 1
    assert "DataLostError" in run.stderr and "Traceback" not in run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing_even_in_a_freeze(number, tmp_path):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    options = {
        "env": os.environ | {"TMPDIR": str(tmp_path)},
        "stderr": subprocess.PIPE,
        "start_new_session": True,
    }
    # A shell's background jobs inherit an ignored SIGINT.
    start = "import signal, psrpc.cli.main as m; signal.signal(2, signal.default_int_handler); m.main()"
    with python("-c", start, "chaos", "--seed", seed_that_begins_with("freeze"), **options) as run:
        children = psutil.Process(run.pid).children
        eventually(lambda: any(child.status() == psutil.STATUS_STOPPED for child in children()))
        started = children()
        run.send_signal(number)
        assert "Traceback" not in run.communicate(timeout=PATIENCE_S)[1]
    eventually(lambda: all(map(has_ended, started)))
    if number != signal.SIGKILL:
        assert (run.returncode, list(tmp_path.iterdir())) == (128 + number, [])


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize(("seed", "replicas"), [(1, 2), (2, 3)])
def test_a_whole_run_passes(seed, replicas):
    with python("-m", "psrpc", "chaos", f"--seed={seed}", f"--replicas={replicas}") as run:
        assert "rows equal the sum" in run.communicate()[0]
    assert run.returncode == 0
