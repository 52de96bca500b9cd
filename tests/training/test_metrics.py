import numpy as np
import pytest
from sklearn import metrics

from psrpc.training.losses import Logistic, Softmax, Squared
from psrpc.training.metrics import Tally


def merged(loss, scores, labels, weights=None):
    """The metrics, by way of three workers' tallies."""
    total = Tally(loss)
    for rows in np.array_split(np.arange(len(labels)), 3):
        part = Tally(loss)
        part.add(
            scores[rows].astype(np.float32),
            labels[rows].astype(np.float32),
            None if weights is None else weights[rows],
        )
        total.merge(part.to_bytes())
    return total.metrics()


@pytest.mark.parametrize("share", [0.5, 0.002])
@pytest.mark.parametrize("decimals", [0, 6], ids=["ties", "no ties"])
def test_binary_metrics_match_scikit_learn(share, decimals):
    random = np.random.default_rng(0)
    loss = Logistic(np.array([1 - share, share]))
    scores = random.normal(0.1, 2, (20_000, 1)).round(decimals)
    likely = loss.predict(scores)
    labels = random.random(len(scores)) < likely
    assert merged(loss, scores, labels) == pytest.approx(
        {
            "logloss": metrics.log_loss(labels, likely),
            "auc": metrics.roc_auc_score(labels, likely),
            "accuracy": metrics.accuracy_score(labels, likely > 0.5),
        },
        abs=1e-5,
    )


def test_multiclass_metrics_match_scikit_learn():
    random = np.random.default_rng(0)
    loss = Softmax(np.array([0.1, 0.2, 0.3, 0.4]))
    scores, labels = random.normal(size=(500, 4)), random.integers(4, size=500)
    likely = loss.predict(scores)
    assert merged(loss, scores, labels) == pytest.approx(
        {
            "logloss": metrics.log_loss(labels, likely),
            "accuracy": metrics.accuracy_score(labels, likely.argmax(axis=1)),
        }
    )


def test_rmse_is_of_the_clipped_predictions_in_the_labels_units():
    random = np.random.default_rng(0)
    scores, labels = random.normal(size=(500, 1)), random.integers(1, 6, 500)
    expected = metrics.root_mean_squared_error(labels, np.clip(3 + 2 * scores[:, 0], 1, 5))
    assert merged(Squared(3, 2, (1, 5)), scores, labels) == pytest.approx({"rmse": expected})


def test_one_class_has_no_auc():
    assert merged(Logistic(np.array([0.5, 0.5])), np.ones((9, 1)), np.ones(9)).keys() == {
        "logloss",
        "accuracy",
    }


def test_weighted_metrics_match_scikit_learn():
    random = np.random.default_rng(0)
    weights = (random.random(900) * random.integers(3, size=900)).astype(np.float32)
    scores, labels = random.normal(size=(900, 3)), random.integers(2, size=900)
    binary, classes = Logistic(np.array([0.5, 0.5])), Softmax(np.array([0.2, 0.3, 0.5]))
    likely = binary.predict(scores)
    assert merged(binary, scores[:, :1], labels, weights) == pytest.approx(
        {
            "logloss": metrics.log_loss(labels, likely, sample_weight=weights),
            "auc": metrics.roc_auc_score(labels, likely, sample_weight=weights),
            "accuracy": metrics.accuracy_score(labels, likely > 0.5, sample_weight=weights),
        },
        abs=1e-4,
    )
    likely = classes.predict(scores)
    assert merged(classes, scores, labels, weights) == pytest.approx(
        {
            "logloss": metrics.log_loss(labels, likely, sample_weight=weights, labels=[0, 1, 2]),
            "accuracy": metrics.accuracy_score(labels, likely.argmax(axis=1), sample_weight=weights),
        }
    )
    rmse = metrics.root_mean_squared_error(labels, scores[:, 0], sample_weight=weights)
    assert merged(Squared(0, 1), scores[:, :1], labels, weights) == pytest.approx({"rmse": rmse})
