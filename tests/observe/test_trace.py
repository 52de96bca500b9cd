import json
import os
import signal
import subprocess
import sys

import pytest

import psrpc
from psrpc.client import timeline
from psrpc.errors import Error, InvalidArgumentError
from psrpc.observe import trace
from psrpc.runtime import tracing
from psrpc.runtime.handlers import Place
from tests.failure.tools import eventually


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.json"


def spans(path):
    return [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] != "M"]


def test_a_clients_calls_and_a_running_clusters_work_share_one_clock(cluster, name, path):
    with psrpc.connect(cluster.address, rank=0, workers=1, group=name) as ps:
        table = ps.table(name)
        with timeline.collect(path, cluster.address):
            table.push([1], [1.0])
            table.pull([1])
            ps.barrier()
    found = {(span["name"], span["args"].get("replica")): span for span in spans(path)}
    push, head, replica = found["push", None], found["apply", False], found["apply", True]
    assert len({push["pid"], head["pid"], replica["pid"]}) == 3
    slack_us = 1000
    assert push["ts"] - slack_us < head["ts"] < push["ts"] + push["dur"] + slack_us
    assert found["pull", None]["args"]["tables"] == name and found["lookup", False]["args"]["keys"] == 1
    assert found["wait", None]["args"] == {"cause": "barrier"}


def test_a_killed_child_loses_nothing_and_an_error_still_writes_the_file(path):
    code = "import os; from psrpc.observe import trace; trace.add('last', 1, 3); os.kill(os.getpid(), 9)"
    with pytest.raises(KeyError), trace.collect(path):
        assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
        raise KeyError
    assert [(span["name"], span["dur"]) for span in spans(path)] == [("last", 2_000_000)]
    assert not trace.is_on and trace.FOLDER_VARIABLE not in os.environ


def test_when_off_a_span_is_one_shared_object():
    assert trace.span("a") is trace.span("b", rows=1)


def test_a_full_trace_says_so(path, monkeypatch):
    monkeypatch.setattr(trace, "MAX_SPANS", 3)
    with trace.collect(path):
        for _ in range(10):
            with trace.span("step"):
                pass
    assert [span["name"] for span in spans(path)] == ["step"] * 3 + ["full"]


def test_spans_that_overlap_share_no_track(path):
    with trace.collect(path):
        for start in range(20):
            trace.add("push", start, start + 30, overlaps=True)
    tracks = [span["tid"] for span in spans(path) if span["ph"] == "X"]
    assert len(set(tracks)) == len(tracks) and len(tracks) + sum(s["ph"] == "b" for s in spans(path)) == 20


def test_a_line_cut_short_does_not_spoil_the_file(path):
    with trace.collect(path):
        trace.add("whole", 1, 2)
        trace.include(b'[{"name":"cut","ts[{"name":"next","ph":"X"}]\n[{"name":"cut again"')
    assert [span["name"] for span in spans(path)] == ["whole"]


def test_a_bad_path_fails_before_the_work(tmp_path):
    with (
        pytest.raises(InvalidArgumentError, match="cannot write the trace"),
        trace.collect(tmp_path / "no/file"),
    ):
        pytest.fail("the work began")


def test_a_service_serves_one_collector_and_stops_when_that_vanishes(monkeypatch):
    def poll(trace_id):
        return recording(
            Place("a", "server", ""), json.dumps({"id": trace_id, "limit": 1, "stop": False}).encode()
        )

    recording = tracing.Recording()
    poll("first")
    trace.add("one", 1, 2)
    trace.add("two", 1, 2)
    with pytest.raises(Error, match="another trace"):
        poll("second")
    monkeypatch.setattr(tracing, "LEASE_S", 0.01)
    assert json.loads(poll("first"))[-1]["name"] == "one"
    eventually(lambda: not trace.is_on)
