"""`psrpc.train` on real processes."""

import itertools
import threading

import fsspec
import numpy as np
import pyarrow.csv
import pytest
from sklearn import metrics

import psrpc
from psrpc.training import opening
from psrpc.training.feed import feed
from psrpc.training.inputs import Inputs
from psrpc.training.journal import Journal
from psrpc.training.losses import loss_for
from psrpc.training.passes import Passes
from psrpc.training.plan import Plan
from psrpc.transport.security import Security


def write_csv(path, header, *columns):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in zip(*columns, strict=True)), ""]))
    return path


def tables_on(cluster):
    passes = Passes(cluster.address, Security.from_environment(), 30)
    try:
        return passes.tables()
    finally:
        passes.close()


@pytest.mark.parametrize("consistency", ["async", "bounded", "sync"])
def test_each_mode_trains_every_row_once_an_epoch(on_cluster, training_cluster, click_log, consistency):
    train, test, best = click_log
    before = tables_on(training_cluster)
    result = psrpc.train(train, test, epochs=2, batch_size=400, consistency=consistency, **on_cluster)
    assert result.examples == 2 * 8000
    assert len(result.workers) == 2
    assert best < result.test["logloss"] < best + 0.05
    assert result.model.evaluate(test) == pytest.approx(result.test)
    assert tables_on(training_cluster) == before


def test_sync_is_minibatch_adagrad_on_one_machine(on_cluster, tmp_path):
    random = np.random.default_rng(0)
    path = tmp_path / "rows.svm"
    path.write_text("".join(f"{random.integers(2)} {random.integers(5)}:1 7:1\n" for _ in range(300)))
    options = {"epochs": 2, "batch_size": 16, "lr": 0.1, "consistency": "sync"}
    model = psrpc.train(path, **options, **on_cluster).model

    inputs = Inputs.inspect(path, None, **options)
    loss, (weights, squares) = loss_for(inputs.schema), np.zeros((2, 9))
    for epoch in (1, 2):
        plan = Plan(inputs.schema, inputs.recipe, [], "all", epoch)
        feeds = [feed(plan, [task], threading.Event()) for task in inputs.train.training_tasks(2, 0, epoch)]
        for items in itertools.zip_longest(*feeds):
            gradient = np.zeros(9)
            for batch in (item.content for item in items if item and item.content is not None):
                keys = np.c_[batch.keys[batch.slots].reshape(-1, 2).astype(int), np.full(len(batch), 8)]
                np.add.at(gradient, keys, loss.evaluate(weights[keys].sum(axis=1)[:, None], batch.labels)[1])
            squares += gradient**2
            weights -= 0.1 * gradient / (np.sqrt(squares) + 1)
    path.write_text("".join(f"0 {key}:1 7:1\n" for key in range(5)))
    expected = loss.predict((weights[:5] + weights[7] + weights[8])[:, None])
    np.testing.assert_allclose(model.predict(path), expected, atol=1e-6)


@pytest.mark.slow
def test_sync_repeats_bit_for_bit_and_the_test_file_steers_nothing(on_cluster, click_log):
    train, test, _ = click_log
    options = {"model": "fm", "consistency": "sync", "epochs": 2, "validation": 0.1}
    here = psrpc.train(train, test, **options, **on_cluster)
    there = psrpc.train(train, servers=1, **options)
    assert here.model.predict(test).tobytes() == there.model.predict(test).tobytes()


def test_fm_learns_an_interaction_that_linear_cannot(on_cluster, tmp_path):
    a, b = np.random.default_rng(0).integers(2, size=(2, 2000))
    path = write_csv(tmp_path / "xor.csv", "a,b,label", np.where(a, "x", "y"), np.where(b, "x", "y"), a ^ b)
    assert psrpc.train(path, path, model="fm", epochs=4, **on_cluster).test["accuracy"] == 1
    assert psrpc.train(path, path, epochs=1, **on_cluster).test["logloss"] > 0.68


@pytest.mark.slow
def test_mf_recovers_a_low_rank_matrix(on_cluster, tmp_path):
    random = np.random.default_rng(0)
    users, items = random.integers(60, size=(2, 12_000))
    ratings = 3 + (random.normal(size=(60, 2))[users] * random.normal(size=(60, 2))[items]).sum(axis=1)
    columns = np.array([users, items, ratings.round(2)], object)
    train = write_csv(tmp_path / "train.csv", "user,item,rating", *columns[:, :10_000])
    test = write_csv(tmp_path / "test.csv", "user,item,rating", *columns[:, 10_000:])
    result = psrpc.train(train, test, model="mf", epochs=6, **on_cluster)
    assert result.test["rmse"] < 0.25 * ratings.std()
    rmse = metrics.root_mean_squared_error(columns[2, 10_000:], result.model.predict(test))
    assert rmse == pytest.approx(result.test["rmse"], rel=1e-4)


def test_classes_that_are_words_in_a_sorted_file(on_cluster, tmp_path):
    kinds = np.repeat([0, 1, 2], 300)
    sizes = (1e6 * (kinds + np.random.default_rng(0).normal(0, 0.1, 900))).round(1)
    names = np.array(["ant", "bee", "cat"])[kinds]
    path = write_csv(tmp_path / "sorted.csv", "kind,size", names, sizes)
    model = psrpc.train(path, label="kind", epochs=5, **on_cluster).model
    assert (model.predict(path) == names).mean() > 0.95


@pytest.mark.slow
def test_l1_gives_a_sparse_model(on_cluster, click_log):
    train, test, _ = click_log
    dense, sparse = (psrpc.train(train, test, epochs=2, l1=l1, **on_cluster) for l1 in (0, 2))
    assert sparse.model.size < dense.model.size / 5
    assert sparse.test["logloss"] < dense.test["logloss"] + 0.01


@pytest.mark.parametrize("validation", [0.2, 0.05], ids=["refit", "best kept"])
def test_overfitting_stops_training(on_cluster, tmp_path, validation):
    random = np.random.default_rng(0)
    path = tmp_path / "noise.svm"
    path.write_text("".join(f"{random.integers(2)} {random.integers(1500)}:1\n" for _ in range(4000)))
    options = {"validation": validation, "lr": 1.0, "batch_size": 500, "consistency": "sync", **on_cluster}
    result = psrpc.train(path, path, **options)
    first = [epoch for epoch in result.history if not epoch.refit]
    assert (result.epochs, len(first)) == (1, 4)
    assert result.validation == first[0].validation
    if validation == 0.2:
        assert [epoch.examples for epoch in result.history[4:]] == [4000, 4000]
    else:
        assert result.test == psrpc.train(path, path, epochs=1, **options).test


def test_a_bad_row_that_a_worker_finds_is_named_and_the_cluster_lives(on_cluster, training_cluster, tmp_path):
    good, bad = tmp_path / "good.svm", tmp_path / "bad.svm"
    good.write_text("1 1:1\n0 2:1\n" * 50)
    bad.write_text("1 1:1\n0 2:1\n" * 100_000 + "1 3:oops\n")
    before = tables_on(training_cluster)
    with pytest.raises(psrpc.InvalidArgumentError, match=r"bad\.svm.*200,?001.*worker-"):
        psrpc.train(good, bad, epochs=1, **on_cluster)
    with psrpc.connect(training_cluster.address) as ps:
        for name in set(tables_on(training_cluster)) - set(before):
            ps.drop_table(name)
    assert psrpc.train(good, good, epochs=1, **on_cluster).test["accuracy"] == 1


def test_only_one_job_can_claim_a_name(training_cluster):
    with psrpc.connect(training_cluster.address) as ps:
        assert Journal.claim(ps, "claimed", 5)
        assert Journal.claim(ps, "claimed", 6) is None
        assert Journal(ps, "claimed").fingerprint == 5
        ps.drop_table("claimed/journal-1")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resume": True}, "--checkpoint-dir"),
        ({"out": ""}, "--out is empty"),
        ({"workers": 0}, "workers"),
        ({"scheduler": "localhost:1", "checkpoint_dir": "."}, "give it to the scheduler"),
        ({"out": f"{__file__}/model"}, "cannot write the model"),
    ],
)
def test_bad_options_are_refused_before_any_work(options, message):
    with pytest.raises(psrpc.InvalidArgumentError, match=message):
        psrpc.train("absent.csv", **options)


def test_a_jobs_own_cluster_refuses_other_users(click_log, monkeypatch):
    def try_as_another_user(inputs, address, watcher, token, **options):
        psrpc.connect(address, token=token).close()
        psrpc.connect(address)

    monkeypatch.setattr(opening, "open_job", try_as_another_user)
    with pytest.raises(psrpc.PermissionDeniedError, match="token"):
        psrpc.train(click_log[0], servers=1, workers=1)


def test_a_table_in_memory_gives_the_model_and_predictions_of_its_file(
    on_cluster, click_log, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    path, options = click_log[1], {"epochs": 1, "consistency": "sync", **on_cluster}
    table, from_file = pyarrow.csv.read_csv(path), psrpc.train(path, path, **options)
    for frame in (table, table.to_pylist()):
        result = psrpc.train(frame, frame, **options)
        assert result.test == pytest.approx(from_file.test)
        np.testing.assert_allclose(result.model.predict(frame), from_file.model.predict(path), rtol=1e-6)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_weights_in_any_unit_decide_the_probability_and_the_metrics(on_cluster, tmp_path, unit):
    kinds, labels = np.tile(["a", "a", "b", "b"], 500), np.tile([1, 0], 1000)
    weights = unit * np.tile([9, 1, 1, 4], 500)
    path = write_csv(tmp_path / "rows.csv", "kind,count,label", kinds, weights, labels)
    result = psrpc.train(path, path, weight="count", epochs=3, **on_cluster)
    likely = result.model.predict(path)
    assert likely[[0, 2]] == pytest.approx([0.9, 0.2], abs=0.04)
    assert result.test["logloss"] == pytest.approx(metrics.log_loss(labels, likely, sample_weight=weights))
    assert result.history[-1].loss == pytest.approx(result.test["logloss"], abs=0.02)


def test_the_result_goes_to_a_url(on_cluster, click_log):
    result = psrpc.train(click_log[1], epochs=1, out="memory://bucket/out", **on_cluster)
    assert psrpc.load_model("memory://bucket/out").size == result.model.size
    names = {path.rpartition("/")[2] for path in fsspec.filesystem("memory").ls("/bucket/out", detail=False)}
    assert names == {"curves.png", "metrics.json", "model.json", "model.safetensors", "state.safetensors"}
