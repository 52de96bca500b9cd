import itertools
import json
import os
import signal
import subprocess
from unittest import mock

import numpy as np
import psutil
import pytest

import psrpc
from psrpc.chaos import plan
from psrpc.chaos.checkpoints import Checkpoints
from psrpc.chaos.faults import inflict
from psrpc.chaos.ledger import COUNTERS, DIM, KEYS, WORKERS, BrokenPromiseError, Ledger, Push
from psrpc.chaos.load import Load, check_counters
from tests.failure.tools import PATIENCE_S, eventually, python

SERVERS = ["server-0", "server-1", "server-2"]


def first_faults(seed, count, servers=SERVERS):
    return list(itertools.islice(plan.faults(seed, servers), count))


def seed_that_begins_with(kind, servers=SERVERS):
    return next(seed for seed in itertools.count() if first_faults(seed, 1, servers)[0].kind == kind)


@pytest.mark.parametrize("replicas", [1, 2, 3])
def test_a_plan_repeats_covers_every_kind_and_keeps_within_the_replicas(replicas):
    servers, pairs = [f"server-{number}" for number in range(replicas + 1)], set()
    for seed in range(100):
        faults, live = first_faults(seed, 60, servers), set(servers)
        assert faults == first_faults(seed, 60, servers) != first_faults(seed + 1, 60, servers)
        assert {fault.kind for fault in faults[:24]} == set(plan.KINDS)
        for fault in faults:
            parts = fault.parts or [fault]
            for part in parts:
                assert (part.target in live) == (part.kind in (*plan.CRASHES, *plan.REMOVALS))
                live ^= {part.target} if part.kind in ("join", *plan.REMOVALS) else set()
                assert len(live) <= replicas + 2
            assert len(live - {part.target for part in parts if part.kind == "freeze"}) >= replicas
            if fault.parts:
                assert parts[0].target != parts[1].target
                pairs.add(tuple(part.kind for part in parts))
    assert max(sum(kind in plan.CRASHES for kind in pair) for pair in pairs) == replicas - 1
    assert {("checkpoint", "scheduler"), ("restore", "scheduler"), ("drain", "stop")} <= pairs


def check_save(mode, times):
    """Each rank makes three pushes: one acknowledged before a save, one in flight, and one after it began."""
    ledger, random = Ledger(mode), np.random.default_rng(0)
    rounds = [[Push.of(rank, KEYS[[1, 1, 2]], random) for rank in range(WORKERS)] for _ in range(3)]
    ledger.send(rounds[0] + rounds[1])
    ledger.acknowledge(rounds[0])
    ledger.begin_save()
    ledger.acknowledge(rounds[1])
    ledger.send(rounds[2])
    rows = np.zeros((len(KEYS), DIM), np.int64)
    for number, pushes in enumerate(rounds):
        for push in pushes:
            for key, row in zip(push.keys, push.values, strict=True):
                rows[key] += row * times(push.rank, key)[number]
    ledger.check_saved(rows)


@pytest.mark.parametrize("mode", ["async", "sync"])
def test_a_checkpoint_that_lacks_or_doubles_a_push_is_noticed(mode):
    for right in ((1, 0, 0), (1, 1, 0), (1, 1, 1)):
        check_save(mode, lambda rank, key, right=right: right)
    for wrong in ((0, 0, 0), (0, 1, 0), (2, 0, 0), (1, 2, 0), (1, 0, 1), (1, 1, 2)):
        with pytest.raises(BrokenPromiseError, match=f"1 rows of the saved {mode} table .* key 2 "):
            check_save(mode, lambda *cell, wrong=wrong: wrong if cell == (1, 2) else (1, 1, 0))


@pytest.mark.parametrize("is_ahead", [lambda rank, key: key == 2, lambda rank, key: rank == 1])
def test_only_a_sync_table_must_be_saved_at_one_round(is_ahead):
    check_save("async", lambda *cell: (1, is_ahead(*cell), 0))
    with pytest.raises(BrokenPromiseError, match="saved sync table"):
        check_save("sync", lambda *cell: (1, is_ahead(*cell), 0))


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


def test_the_load_uses_every_lane_that_it_reports():
    lanes = ["grpc", "tcp", "rdma", "shm"]
    with (
        mock.patch("psrpc.chaos.load.connect") as connect,
        mock.patch.object(Load, "_run"),
        Load("unused", lanes=lanes),
    ):
        assert {call.kwargs["transport"] for call in connect.call_args_list} == set(lanes)


def test_one_stray_push_is_noticed(cluster, ps):
    try:
        with Load(cluster.address) as load:
            ps.table("async").push([17], np.eye(1, DIM, dtype=np.int64))
            with pytest.raises(BrokenPromiseError, match=r"1 rows of the async table .* key 17 "):
                load.finish()
    finally:
        for mode in ("async", "bounded", "sync"):
            ps.drop_table(mode)


@pytest.mark.slow
def test_a_short_run_passes(run_psrpc, tmp_path):
    seed = seed_that_begins_with("kill")
    run = run_psrpc("chaos", "--seed", seed, "--seconds=1", "--json", env={"TMPDIR": str(tmp_path)})
    report = json.loads(run.stdout)
    assert (run.returncode, report["ok"], report["faults"][0]["kind"]) == (0, True, "kill"), run.stderr
    assert report["pushes"] and report["rows_checked"] and report["longest_pause_s"]["kill"] > 0
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_restore_goes_on_from_its_checkpoint_and_a_wrong_one_is_noticed(tmp_path):
    with (
        psrpc.LocalCluster(1, scheduler_args=[f"--checkpoint-dir={tmp_path}"]) as cluster,
        Load(cluster.address) as load,
    ):
        checkpoints, restore = Checkpoints(cluster.address, load), plan.Fault("restore", "tables", 0)
        inflict(restore, cluster, load, checkpoints)
        checkpoints.rows["sync"] = checkpoints.rows["sync"] + (KEYS == 17)[:, None]
        with pytest.raises(BrokenPromiseError, match=r"1 rows of the sync table .* key 17 "):
            inflict(restore, cluster, load, checkpoints)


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
    with python("-m", "psrpc", "chaos", "--seed", seed_that_begins_with("freeze"), **options) as run:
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
