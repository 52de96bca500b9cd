"""The default settings, on public data sets."""

import json
import os
import subprocess
import sys

import pytest

import psrpc

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("percent_dropped", ["0", "10"])
@pytest.mark.parametrize("consistency", ["async", "bounded", "sync"])
def test_a9a(public_data, consistency, percent_dropped):
    files = [public_data / "a9a/a9a", "--test", public_data / "a9a/a9a.t"]
    done = subprocess.run(
        [sys.executable, "-m", "psrpc", "train", *files, "--consistency", consistency, "--json"],
        env=os.environ | {"PS_DROP_MSG": percent_dropped},
        capture_output=True,
    )
    assert done.returncode == 0, done.stderr.decode()
    test = json.loads(done.stdout)["test"]
    assert test["logloss"] <= 0.327 and test["auc"] >= 0.900


@pytest.mark.parametrize(
    ("files", "options", "metric", "target"),
    [
        ("criteo/{}.tsv", {}, "auc", 0.72),
        ("criteo/{}.parquet", {}, "auc", 0.72),
        ("criteo/{}.tsv", {"model": "fm"}, "auc", 0.72),
        ("criteo/{}.parquet", {"model": "fm"}, "auc", 0.72),
        ("avazu/{}.csv", {"label": "click"}, "auc", 0.715),
        ("rcv1/{}.svm.gz", {}, "auc", 0.945),
        ("news20/{}.svm.gz", {}, "accuracy", 0.65),
        ("mnist5k/{}.svm.gz", {}, "accuracy", 0.89),
        ("movielens_small/{}.csv", {"model": "mf"}, "rmse", 0.86),
        ("movietweetings/{}.dat", {"model": "mf"}, "rmse", 1.56),
        ("movielens_small/{}.csv", {"task": "implicit"}, "recall_at_10", 0.15),
    ],
    ids=str,
)
def test_targets(public_data, on_cluster, files, options, metric, target):
    train, test = (public_data / files.format(part) for part in ("train", "test"))
    result = psrpc.train(train, test, **options, **on_cluster)
    assert result.test[metric] <= target if metric == "rmse" else result.test[metric] >= target
    assert result.model.evaluate(test) == pytest.approx(result.test)


@pytest.mark.parametrize("with_state", [True, False])
def test_day_two_is_no_worse(public_data, on_cluster, tmp_path, with_state):
    header, *rows = (public_data / "avazu/train.csv").read_text().splitlines(keepends=True)
    days, test = [tmp_path / "1.csv", tmp_path / "2.csv"], public_data / "avazu/test.csv"
    days[0].write_text("".join([header, *rows[:4000]]))
    days[1].write_text("".join([header, *rows[4000:]]))
    options = {"label": "click", "consistency": "sync", **on_cluster}
    first = psrpc.train(days[0], test, **options)
    first.model.save(tmp_path / "model")
    if not with_state:
        (tmp_path / "model/state.safetensors").unlink()
    second = psrpc.train(days[1], test, init_from=tmp_path / "model", **options)
    assert second.test["logloss"] <= first.test["logloss"] and second.test["auc"] >= first.test["auc"]
