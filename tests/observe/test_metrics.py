"""Every role's metrics port, on one real cluster. The last test kills a server."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import psrpc
from psrpc.client import meter
from psrpc.observe import metrics
from tests.failure.tools import eventually
from tests.observe.scrapes import fetch, read, reserve_port

ROOT = Path(__file__).parents[2]
KEYS = np.arange(1000)
needs_promtool = pytest.mark.skipif(
    not shutil.which("promtool"), reason="promtool is not installed; it comes with Prometheus"
)


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metrics")
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("PS_HEARTBEAT_TIMEOUT", "120")  # A frozen replica must stay in its chain.
        scheduler, first, second, worker, follower = (reserve_port(stack) for _ in range(5))
        server_args = ["--max-memory=1GiB", f"--metrics-port={first}"]
        cluster = psrpc.LocalCluster(
            servers=1,
            workers=1,
            state_dir=folder / "state",
            scheduler_args=[
                f"--metrics-port={scheduler}",
                "--servers=2",
                "--replicas=2",
                f"--checkpoint-dir={folder / 'saved'}",
                "--checkpoint-every=3600",
            ],
            server_args=server_args,
            worker_args=[f"--metrics-port={worker}"],
            wait=False,
        )
        stack.enter_context(cluster)
        spilling = [f"--spill-dir={folder / 'spill'}", "--max-memory=1GiB", "--max-disk=1GiB"]
        cluster._server_args = [f"--metrics-port={second}", *spilling]
        follow = [f"--follow={folder / 'saved'}", f"--metrics-port={follower}"]
        following = stack.enter_context(psrpc.LocalCluster(servers=1, scheduler_args=follow, wait=False))
        cluster.add_server()
        following.wait_until_ready()
        ps = stack.enter_context(psrpc.connect(cluster.address))
        yield SimpleNamespace(
            cluster=cluster,
            ps=ps,
            scheduler=scheduler,
            servers=[first, second],
            worker=worker,
            follower=follower,
            following=following,
        )


def total(watched, name, **labels):
    return sum(read(port, name, **labels) for port in watched.servers)


def pair(stack, watched, group):
    address = watched.cluster.address
    return [stack.enter_context(psrpc.connect(address, rank=r, workers=2, group=group)) for r in (0, 1)]


def test_rows_keys_and_bytes_are_exact_and_replicas_count_apart(watched, name):
    handled = total(watched, "psrpc_message_seconds_count")
    table = watched.ps.table(name, dim=4)
    table.push(KEYS, np.ones((1000, 4)))
    table.pull(KEYS[:300])
    assert total(watched, "psrpc_rows", table=name) == 1000
    assert total(watched, "psrpc_replica_rows", table=name) == 1000
    assert total(watched, "psrpc_memory_bytes", table=name) > 2 * 1000 * 24
    for direction, keys in (("push", 1000), ("pull", 300)):
        assert total(watched, "psrpc_keys_total", table=name, direction=direction) == keys
        assert total(watched, "psrpc_bytes_total", table=name, direction=direction) == keys * 24
    assert total(watched, "psrpc_message_seconds_count") >= handled + 6
    assert [read(port, "psrpc_memory_limit_bytes") for port in watched.servers] == [2**30, 7 * 2**27]
    watched.ps.drop_table(name)
    eventually(lambda: read(watched.servers[0], "psrpc_rows", table=name) is None)


def test_evicted_rows_and_those_kept_add_up(watched, name):
    table = watched.ps.table(name, max_rows=512)
    for start in range(0, 3000, 1000):
        table.push(KEYS + start, np.ones(1000))
    evicted = total(watched, "psrpc_evicted_rows_total", table=name)
    assert evicted > 0 and evicted + total(watched, "psrpc_rows", table=name) == 3000


def test_staleness_of_a_push_counts_only_others_pushes(watched, name):
    mine, port = watched.ps.table(name), watched.servers[0]
    with psrpc.connect(watched.cluster.address) as other:
        mine.pull(KEYS)
        for table in (other.table(name), mine, other.table(name), mine):
            table.push(KEYS, np.ones(1000))
    assert read(port, "psrpc_staleness_pushes_count", table=name) == 2
    assert read(port, "psrpc_staleness_pushes_sum", table=name) == 1 + 2


def test_a_rank_that_runs_ahead_is_seen_to_lead_and_to_wait(watched, name):
    def waited(rank):
        return read(watched.servers[0], "psrpc_round_wait_seconds_total", group=name, rank=rank)

    with ExitStack() as stack:
        fast, slow = (
            ps.table(name, consistency="bounded", max_staleness=2) for ps in pair(stack, watched, name)
        )
        for _ in range(3):
            fast.push(KEYS, np.ones(1000))
        pulling = fast.pull_async(KEYS)
        assert read(watched.servers[0], "psrpc_staleness_steps", table=name) == 3
        eventually(lambda: waited("0") > 0.05)
        slow.push(KEYS, np.ones(1000))
        pulling.result()
        assert read(watched.servers[0], "psrpc_staleness_steps", table=name) == 2
        assert waited("0") == waited("0") > waited("1") == 0


def test_time_in_a_barrier_goes_to_the_rank_that_waits(watched, name):
    def waited(rank):
        return read(watched.scheduler, "psrpc_barrier_wait_seconds_total", group=name, rank=rank)

    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        early, late = pair(stack, watched, name)
        passing = pool.submit(early.barrier)
        eventually(lambda: waited("0") > 0.05)
        assert waited("1") == 0
        late.barrier()
        passing.result()
        assert waited("0") == waited("0")


def test_lost_acks_show_as_resends_and_duplicates(watched, name, monkeypatch):
    def resends():
        return next(metric.values for metric in meter.report() if metric.name == "resends_total")

    monkeypatch.setenv("PS_DROP_MSG", "30")
    monkeypatch.setattr(metrics, "is_on", True)
    before = resends(), total(watched, "psrpc_duplicates_total")
    with psrpc.connect(watched.cluster.address) as lossy:
        table = lossy.table(name)
        for _ in range(30):
            table.push(KEYS, np.ones(1000))
    assert resends() - before[0] >= total(watched, "psrpc_duplicates_total") - before[1] > 0


def test_a_frozen_replica_shows_as_lag(watched, name):
    table, port = watched.ps.table(name), watched.servers[0]
    table.push(KEYS, np.ones(1000))
    assert read(port, "psrpc_replica_lag_seconds") == 0
    os.kill(pid := watched.cluster.servers["server-1"].pid, signal.SIGSTOP)
    try:
        started_s, pushing = time.monotonic(), table.push_async(KEYS, np.ones(1000))
        eventually(lambda: read(port, "psrpc_replica_lag_seconds") > 0.05)
        assert read(port, "psrpc_replica_lag_seconds") < time.monotonic() - started_s
        assert read(port, "psrpc_replica_lag_writes") == 1
    finally:
        os.kill(pid, signal.SIGCONT)
    pushing.result()
    assert read(port, "psrpc_replica_lag_writes") == 0


def test_a_job_on_a_running_cluster_is_measured_and_traced(watched, tmp_path, run_psrpc):
    (data := tmp_path / "rows.csv").write_text(
        "label,a\n" + "".join(f"{n % 2},v{n % 10}\n" for n in range(400))
    )
    flags = [f"--scheduler={watched.cluster.address}", "--epochs=1", f"--trace={tmp_path / 'trace.json'}"]
    done = run_psrpc("train", data, *flags)
    assert done.returncode == 0, done.stderr
    assert read(watched.worker, "psrpc_call_seconds_count") > 0
    assert read(watched.worker, "psrpc_failed_calls_total") == 0
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    processes = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    spans = {(processes[event["pid"]].split(" rank")[0], event["name"]) for event in events}
    assert spans >= {
        ("server server-0", "apply"),
        ("server server-1", "apply"),
        ("worker worker-0", "compute"),
    }


def test_a_follower_reports_its_age_and_a_checkpoint_that_it_cannot_load(watched, name, run_psrpc):
    def follower():
        return json.loads(run_psrpc("status", "--json", f"--scheduler={watched.following.address}").stdout)[
            "follower"
        ]

    def age_s():
        return read(watched.follower, "psrpc_follower_age_seconds")

    watched.ps.table(name).push(KEYS, np.ones(1000))
    started_s, good = time.time(), watched.ps.checkpoint("good")
    eventually(lambda: age_s() < time.time() - started_s)
    assert read(watched.follower, "psrpc_follower_failing") == 0
    assert read(watched.scheduler, "psrpc_follower_age_seconds") is None

    os.kill(pid := watched.following.scheduler.pid, signal.SIGSTOP)
    try:
        started_s = time.time()
        watched.ps.table(name).push(KEYS, np.ones(1000))
        for part in Path(watched.ps.checkpoint("damaged")).rglob("*.safetensors"):
            part.write_bytes(bytes(part.stat().st_size))
    finally:
        os.kill(pid, signal.SIGCONT)
    eventually(lambda: read(watched.follower, "psrpc_follower_failing") == 1)
    assert time.time() - started_s < age_s()
    shown = follower()
    assert shown["checkpoint"] == good and "damaged" in shown["problem"]

    watched.ps.checkpoint("mended")
    eventually(lambda: read(watched.follower, "psrpc_follower_failing") == 0)


def test_the_page_lists_every_metric_and_the_alerts_use_no_other(watched, name):
    watched.ps.table(name)
    text = "".join(map(fetch, [watched.scheduler, watched.follower, watched.worker, *watched.servers]))
    served = set(re.findall(r"^# TYPE (psrpc_\w+)", text, re.MULTILINE))
    served.add("psrpc_leading")  # Only with etcd.
    assert served == set(re.findall(r"`(psrpc_\w+)`", (ROOT / "docs/metrics.md").read_text()))
    used = re.findall(r"psrpc_\w+", (ROOT / "deploy/prometheus/alerts.yml").read_text())
    assert {metric.removesuffix("_sum") for metric in used} <= served


@needs_promtool
def test_promtool_accepts_each_role_and_the_alerts_fire_as_meant(watched):
    for port in (watched.scheduler, watched.follower, watched.worker, watched.servers[0]):
        subprocess.run(["promtool", "check", "metrics"], input=fetch(port).encode(), check=True)
    rules = ROOT / "deploy/prometheus"
    subprocess.run(["promtool", "check", "rules", rules / "alerts.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", rules / "alerts_test.yml"], check=True)


def test_the_port_is_only_on_the_host_that_the_service_listens_on(watched):
    with pytest.raises(OSError):
        socket.create_connection(("127.0.0.2", watched.scheduler), 1).close()


def test_a_taken_port_is_one_clear_error(watched, run_psrpc):
    done = run_psrpc("scheduler", "--listen=127.0.0.1:0", f"--metrics-port={watched.scheduler}")
    assert done.returncode == 1 and "--metrics-port" in done.stderr and "Traceback" not in done.stderr


def test_a_checkpoint_keeps_its_age_across_a_restart(watched, name):
    watched.ps.table(name)
    started = time.time()
    watched.ps.checkpoint("aged")
    saved = time.time()
    assert read(watched.scheduler, "psrpc_checkpoint_age_seconds") <= time.time() - started
    watched.cluster.restart_scheduler()
    eventually(lambda: time.time() - saved <= (read(watched.scheduler, "psrpc_checkpoint_age_seconds") or 0))


def test_a_killed_server_is_one_failover(watched, name):
    table, port = watched.ps.table(name), watched.scheduler
    table.push(KEYS, np.ones(1000))
    assert [read(port, f"psrpc_{metric}") for metric in ("healthy", "failovers_total")] == [1, 0]
    watched.cluster.servers["server-1"].kill()
    table.push(KEYS, np.ones(1000))
    names = ("healthy", "failovers_total", "server_failures_total", "unavailable_shards")
    assert [read(port, f"psrpc_{metric}") for metric in names] == [0, 1, 1, 0]
    assert read(watched.servers[0], "psrpc_rows", table=name) == 1000
    watched.cluster.servers["server-0"].kill()
    eventually(lambda: read(port, "psrpc_unavailable_shards") == 256)
    assert [read(port, f"psrpc_{metric}") for metric in names] == [0, 1, 2, 256]
