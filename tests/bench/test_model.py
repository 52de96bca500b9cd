import pytest

from benchmarks import model
from benchmarks.costs import TERMS, Shape, counts, fit, step_s

CLIENT_S = {"call": 10e-6, "table": 2e-6, "message": 30e-6, "part": 1e-6, "row": 20e-9}
SERVER_S = {"message": 40e-6, "part": 10e-6, "row": 25e-9}


def test_the_measured_steps_tell_every_cost_apart():
    measured_s = {shape: step_s(CLIENT_S, shape) for shape in model.MEASURED}
    assert fit(TERMS["client"], measured_s) == pytest.approx(CLIENT_S)


def test_no_cost_is_negative():
    measured_s = {shape: step_s(SERVER_S | {"part": -1e-7}, shape) for shape in model.MEASURED}
    assert fit(TERMS["server"], measured_s)["part"] == 0


def test_a_server_that_gets_no_row_gets_no_message():
    assert counts(Shape(servers=100, tables=1, rows=1))["message"] == pytest.approx(2)


def test_the_prediction_follows_the_measurements():
    turns = {
        model.name_of(shape): [
            {"client_cpu_s": step_s(CLIENT_S, shape), "server_cpu_s": step_s(SERVER_S, shape)}
        ]
        for shape in model.MEASURED
    }
    text = model.report({"tcp": turns})
    # 2 x 1,000 x (50 µs + 81.92 x 25 ns) is 104 ms, for 8,192,000 rows.
    assert "104 ms" in text
    assert "78.7 million" in text
    assert "2,000 rows" in text
