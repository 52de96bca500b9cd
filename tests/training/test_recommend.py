"""Recommendations, from ratings and from pairs alone."""

from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import psrpc
from psrpc.cli import recommend
from psrpc.data import Examples, Schema
from psrpc.training import ranking
from psrpc.training.ranking import Pairs, Ranker

FIXTURES = Path(__file__).parents[1] / "fixtures"


def as_block(pairs):
    ones = np.ones(2 * len(pairs), np.float32)
    return Examples(ones[::2], np.arange(0, len(ones) + 1, 2), np.array(pairs, np.uint64).ravel(), ones)


@pytest.fixture(scope="module")
def ratings():
    return psrpc.load_model(FIXTURES / "model-2")


@pytest.fixture(scope="module")
def tastes(tmp_path_factory):
    """Each of 200 users has seen 12 of the 20 items of one genre, of 6. Two of those are for the test."""
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("tastes")
    seen = {f"u{user}": [f"Item {user % 6}-{n}" for n in random.permutation(20)[:12]] for user in range(200)}
    for name, some in (("train", slice(10)), ("test", slice(10, 12))):
        lines = [f"{user},{item}\n" for user, items in seen.items() for item in items[some]]
        (folder / f"{name}.csv").write_text("user,item\n" + "".join(lines))
    return folder / "train.csv", folder / "test.csv", seen


@pytest.fixture(scope="module")
def implicit(on_cluster, tastes):
    return psrpc.train(*tastes[:2], task="implicit", epochs=5, validation=0.05, **on_cluster)


def test_items_are_ranked_by_unclipped_scores_under_their_own_ids(ratings):
    ranked = ratings.recommend("ann", 100)
    items, scores = zip(*ranked, strict=True)
    assert sorted(items) == sorted(["007", "Amélie", "Heat, 1995", "Up", "42"])
    assert list(scores) == sorted(scores, reverse=True) and scores[0] > 5
    predicted = ratings.predict([{"user": "ann", "item": item} for item in items])
    np.testing.assert_allclose(np.clip(scores, 1, 5), predicted, rtol=1e-5)
    assert ratings.recommend("ann", 2) == ranked[:2]
    assert ratings.recommend("ann", exclude=[42, "Up", "unknown"]) == [
        p for p in ranked if p[0] not in ("42", "Up")
    ]


def test_embeddings_explain_the_scores(ratings):
    items = [item for item, _ in ratings.recommend("ann")]
    users, factors = ratings.embeddings("user", ["ann", "bob", "nobody"]), ratings.embeddings("item", items)
    assert factors.shape == (5, 2) and not users[2].any()
    ann, bob = ([dict(ratings.recommend(user))[item] for item in items] for user in ("ann", "bob"))
    rest = np.subtract(ann, bob) - ratings._schema.label_std * factors @ (users[0] - users[1])
    assert np.ptp(rest) < 1e-4


def test_unknown_ids_are_warned_of(ratings, caplog):
    ratings = psrpc.load_model(FIXTURES / "model-2")
    ratings.predict([{"user": "ann", "item": "new"}])
    assert not caplog.text
    ratings.predict([{"user": "ann", "item": "new"}] * 100)
    assert "no item id" in caplog.text
    ratings.predict([{"user": "new", "item": "new"}])
    assert "no id in these rows was ever seen" in caplog.text
    assert len(ratings.recommend("new", 3)) == 3 and "user 'new'" in caplog.text


def test_a_model_that_cannot_recommend_says_why(ratings):
    with pytest.raises(psrpc.InvalidArgumentError, match="--model mf"):
        psrpc.load_model(FIXTURES / "model-1").recommend("ann")
    rows = {name: ratings._arrays[name] for name in ("keys", "weights", "factors")}
    with pytest.raises(psrpc.InvalidArgumentError, match="version 1"):
        psrpc.Model("mf", ratings._schema, rows).recommend("ann")


def test_the_command_prints_csv(ratings):
    arguments = [str(FIXTURES / "model-2"), "ann", "bob", "-k", "4", "--exclude", "Up"]
    lines = CliRunner().invoke(recommend.command, arguments, catch_exceptions=False).stdout.splitlines()
    assert [line[:3] for line in lines] == ["ann"] * 4 + ["bob"] * 4
    assert any(line.startswith('ann,"Heat, 1995",') for line in lines) and "Up" not in "".join(lines)


def test_pairs_alone_teach_tastes_and_the_metrics_are_of_unseen_items(implicit, tastes):
    assert implicit.test["recall_at_10"] > 0.9
    assert implicit.validation.keys() == {"recall_at_10", "ndcg_at_10"}
    recalls, ndcgs = [], []
    for user, items in tastes[2].items():
        hits = np.array(
            [item in items[10:] for item, _ in implicit.model.recommend(user, exclude=items[:10])]
        )
        gains = 1 / np.log2(np.arange(2, 12))
        recalls.append(hits.sum() / 2)
        ndcgs.append(gains @ hits / gains[:2].sum())
    assert implicit.test == pytest.approx(
        {"recall_at_10": np.mean(recalls), "ndcg_at_10": np.mean(ndcgs)}, abs=1e-3
    )


def test_an_implicit_model_is_saved_whole_and_goes_on(on_cluster, implicit, tastes, tmp_path):
    implicit.model.save(tmp_path / "model")
    assert psrpc.load_model(tmp_path / "model").evaluate(tastes[1]) == pytest.approx(implicit.test, abs=1e-3)
    (today := tmp_path / "today.csv").write_text("user,item\n" + "u0,Item 0-new\nu1,Item 1-new\n" * 9)
    model = psrpc.train(today, init_from=tmp_path / "model", epochs=1, **on_cluster).model
    assert len(model.recommend("u7", 1000)) == 122
    assert model.evaluate(tastes[1])["recall_at_10"] > 0.8
    assert model.evaluate(tastes[0]) == model.evaluate(today) == {}


def test_too_many_pairs_leave_all_the_pairs_of_fewer_users(monkeypatch):
    monkeypatch.setattr(ranking, "MOST_PAIRS", 500)
    blocks = (as_block([(user, item) for user in range(1000)]) for item in (1, 2, 3, 2))
    pairs = Pairs(Pairs().add(blocks).to_arrays())
    assert 200 < len(pairs.sorted()) <= 500
    assert set(np.unique(pairs.sorted()[:, 0], return_counts=True)[1]) == {3}

    # Item 4 is the least common, so it is found only for users whose seen items are known.
    counts = {**dict.fromkeys(range(1, 4), 9), **dict.fromkeys(range(5, 14), 5), 4: 1}

    def look_up(keys):
        return [
            np.array([[counts.get(key, 0)] for key in keys.tolist()], np.float32),
            np.zeros((len(keys), 1)),
        ]

    ranker = Ranker(Schema("table", "implicit"), np.arange(1, 14, dtype=np.uint64), look_up)
    wanted = Pairs().add([as_block([(user, item) for user in range(200) for item in (1, 4, 99)])])
    assert ranker.metrics(pairs, wanted)["recall_at_10"] == 0.5
