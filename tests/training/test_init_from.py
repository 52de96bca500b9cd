"""Going on from a saved model."""

from pathlib import Path

import numpy as np
import pytest

import psrpc
from psrpc.client.records import read_records, write_records
from psrpc.training import tables, warm
from psrpc.training.inputs import Inputs
from psrpc.training.model import read_model
from psrpc.training.plan import Plan

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "model-1"


@pytest.fixture(scope="module")
def yesterday(on_cluster, click_log, tmp_path_factory):
    folder = tmp_path_factory.mktemp("yesterday")
    psrpc.train(click_log[0], model="fm", rank=3, l1=0.5, lr=0.07, epochs=1, **on_cluster).model.save(folder)
    return folder


def test_rows_are_read_and_written_with_their_state(training_cluster):
    with psrpc.connect(training_cluster.address) as ps:
        optimizer = psrpc.optim.RowwiseAdagrad(0.5)
        first, second = (ps.table(name, 2, optimizer=optimizer) for name in ("first", "second"))
        keys, gradients = np.arange(999), np.random.default_rng(0).normal(size=(999, 2))
        first.push(keys, gradients)
        for some, records in read_records(first):
            np.testing.assert_allclose(records["sum"], np.square(gradients[some]).mean(axis=1), rtol=1e-5)
            write_records(second, some, records)
        ps.push_many({first: (keys, gradients), second: (keys, gradients)})
        assert first.pull(keys).tobytes() == second.pull(keys).tobytes()
        ps.drop_table("first")
        ps.drop_table("second")


def test_the_servers_get_back_the_weights_the_state_and_the_settings(training_cluster, click_log, yesterday):
    inputs = Inputs.inspect(click_log[1], None, init_from=yesterday, consistency="sync")
    recipe, saved = inputs.recipe, inputs.start
    assert (recipe.model, recipe.rank, recipe.l1, recipe.lr, recipe.epochs) == ("fm", 3, 0.5, 0.07, 1)
    assert len(saved.state["weights.keys"]) > len(saved.arrays["keys"]) and saved.state["weights.z"].any()
    with psrpc.connect(training_cluster.address) as ps:
        copy = tables.ModelTables(ps, recipe.tables(inputs.schema, "copy"))
        copy.upload(saved)
        arrays, state = copy.download()
        copy.drop()
    np.testing.assert_equal(arrays, saved.arrays)
    for name in ("weights.keys", "weights.sum", "weights.z"):
        np.testing.assert_array_equal(state[name], saved.state[name])
    places = saved.state["factors.keys"].searchsorted(state["factors.keys"][state["factors.sum"] > 0])
    assert len(places) > 100
    np.testing.assert_array_equal(
        state["factors.sum"][state["factors.sum"] > 0], saved.state["factors.sum"][places]
    )


def test_today_improves_on_yesterday_and_adds_to_its_state(on_cluster, click_log, yesterday):
    today, before = click_log[1], psrpc.load_model(yesterday)
    result = psrpc.train(today, today, init_from=yesterday, label="click", model="fm", **on_cluster)
    assert result.examples == 2000
    assert result.test["logloss"] < before.evaluate(today)["logloss"]
    old, new = before._saved.state, result.model._saved.state
    assert (
        new["weights.sum"][new["weights.keys"].searchsorted(old["weights.keys"])] >= old["weights.sum"]
    ).all()


def test_a_version_1_model_goes_on_with_estimated_state(on_cluster):
    rows, start = VERSION_1 / "rows.csv", psrpc.load_model(VERSION_1)
    inputs = Inputs.inspect(rows, None, init_from=VERSION_1)
    state = warm.with_state(inputs.start, inputs.recipe, inputs.reader().read(rows)).state
    assert state["weights.sum"].max() > 10 and state["factors.sum"].any()
    result = psrpc.train(rows, rows, init_from=VERSION_1, **on_cluster)
    assert result.test["logloss"] < start.evaluate(rows)["logloss"]
    assert result.model.size >= start.size and warm.has_state(result.model._saved)


def test_a_server_too_old_to_send_state_still_gives_a_model(on_cluster, click_log, monkeypatch, caplog):
    monkeypatch.setattr(
        tables, "read_records", lambda table: ((keys, None) for keys, _ in read_records(table))
    )
    with caplog.at_level("INFO", "psrpc.training"):
        result = psrpc.train(click_log[1], click_log[1], epochs=1, **on_cluster)
    assert result.model.evaluate(click_log[1]) == pytest.approx(result.test)
    assert not result.model._saved.state and "optimizer state" in caplog.text


@pytest.mark.parametrize(
    "option",
    [
        {"model": "linear"},
        {"rank": 99},
        {"task": "regression"},
        {"label": "colour"},
        {"weight": "size"},
        {"numeric": "colour"},
        {"categorical": ["colour", "size"]},
        {"ignore": "note"},
        {"positive": "no"},
        {"classes": ["yes", "maybe"]},
    ],
    ids=str,
)
def test_a_flag_that_contradicts_the_model_is_named(option):
    with pytest.raises(psrpc.InvalidArgumentError, match=f"--{next(iter(option))} .* contradicts"):
        Inputs.inspect(VERSION_1 / "rows.csv", None, init_from=VERSION_1, **option)


def test_yesterdays_flags_may_be_repeated_and_its_rates_changed():
    flags = {"model": "fm", "label": "sold", "numeric": "size", "positive": "yes", "classes": ["no", "yes"]}
    inputs = Inputs.inspect(VERSION_1 / "rows.csv", None, init_from=VERSION_1, lr=0.01, **flags)
    assert inputs.recipe.lr == 0.01
    assert inputs.schema.columns == read_model(VERSION_1, with_state=False).schema.columns


def test_linear_given_from_python_is_not_taken_for_the_default(on_cluster):
    with pytest.raises(psrpc.InvalidArgumentError, match="--model linear contradicts"):
        psrpc.train(VERSION_1 / "rows.csv", init_from=VERSION_1, model="linear", **on_cluster)


def test_the_pace_fades_only_in_the_last_tasks():
    plan = Plan(None, None, [], "all", 1, pace=2.0, fading_task=4, task_rows=100)
    assert [plan.pace_at(*at) for at in [(3, 99), (4, 0), (4, 50), (5, 500)]] == [2, 2, 1, 0.1]
