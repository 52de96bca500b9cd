import pytest

from psrpc.training.diagnosis import WorkerLedger, diagnose, server_accounts
from psrpc.v1 import job_pb2 as pb
from psrpc.v1.scheduler_pb2 import ServerStatus


def worker(examples=1000, reading_s=1, computing_s=2, communicating_s=1, waiting_s=0):
    return locals()


def server(busy_s=2, keys=100, seconds=10):
    return locals()


def finished(name, **timing):
    return pb.TrainResponse(report={"worker": name, "examples": 10, "finished": True, "timing": timing})


def test_a_balanced_job_names_nobody():
    found = diagnose({"a": worker(), "b": worker(waiting_s=2)}, {"s": server(), "t": server(3)})
    assert found.shares == {"reading": 0.2, "computing": 0.4, "communicating": 0.2, "waiting": 0.2}
    assert (found.straggler, found.hot_server) == (None, None)
    assert "20% reading, 40% computing, 20% communicating, 20% waiting" in str(found)


@pytest.mark.parametrize("cause", ["reading", "computing", "communicating"])
def test_a_straggler_is_named_with_its_cause(cause):
    found = diagnose({"a": worker(), "b": worker(**{f"{cause}_s": 10}), "c": worker()}, {})
    assert found.straggler == "b"
    assert f"mostly {cause}" in str(found)


def test_a_straggler_that_was_dealt_fewer_rows_is_named_and_a_late_joiner_is_not():
    assert diagnose({"a": worker(), "b": worker(examples=300)}, {}).straggler == "b"
    assert diagnose({"a": worker(), "b": worker(250, 0.25, 0.5, 0.25)}, {}).straggler is None


def test_differences_too_small_to_matter_name_nobody():
    workers = {"a": worker(10, 0, 0.01, 0), "b": worker(10, 0, 0.2, 0)}
    found = diagnose(workers, {"s": server(0.1), "t": server(0.9)})
    assert (found.straggler, found.hot_server) == (None, None)


def test_nothing_to_compare():
    assert diagnose({"a": worker(), "b": worker(examples=0)}, {"s": server(9)}).lines[1].startswith("No ")
    assert sum(diagnose({}, {}).shares.values()) == 0


def test_a_hot_server_is_named():
    found = diagnose({}, {"s": server(), "t": server(8, keys=300), "u": server()})
    assert found.hot_server == "t"
    assert "80% of the time, 4.0 times as long as the others, with 3.0 times their keys" in str(found)


def test_only_the_jobs_own_stretch_of_a_servers_life_counts():
    def reading(name, uptime_s, busy_s):
        return ServerStatus(name=name, load={"uptime_s": uptime_s, "busy_s": busy_s, "keys_pulled": busy_s})

    before = [reading("old", 100, 90), reading("restarted", 100, 5), reading("silent", 100, 5)]
    after = [
        reading("old", 110, 91),
        reading("restarted", 3, 1),
        ServerStatus(name="silent"),
        reading("new", 5, 1),
    ]
    assert server_accounts(before, after) == {"old": server(1, keys=1)}


def test_waiting_is_time_held_by_servers_and_idle_at_the_end_of_a_pass():
    ledger = WorkerLedger()
    ledger.note(finished("a", computing_s=1, communicating_s=5), 100)
    ledger.note(pb.TrainResponse(held={"worker": "a", "seconds": 4}), 100)
    ledger.note(finished("lost", computing_s=1), 101)
    ledger.note(pb.TrainResponse(lost={"worker": "lost"}), 101)
    ledger.note(finished("b", computing_s=8), 102)
    ledger.end_pass()
    ledger.note(finished("b", computing_s=1), 200)
    ledger.end_pass()
    assert ledger.accounts() == {
        "a": worker(10, 0, 1, 1, 6),
        "b": worker(20, 0, 9, 0, 0),
        "lost": worker(10, 0, 1, 0, 0),
    }
