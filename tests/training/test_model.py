"""Saved models. The fixture is an fm trained on a generated table; its predictions must never change."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from psrpc.errors import DataLostError, InvalidArgumentError
from psrpc.training.model import load_model

FIXTURE = Path(__file__).parents[1] / "fixtures" / "model-1"
ROWS = FIXTURE / "rows.csv"
SECOND = FIXTURE.with_name("model-2")


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(FIXTURE, tmp_path / "model"))


def test_a_version_1_model_predicts_as_it_did(tmp_path):
    expected = np.loadtxt(FIXTURE / "predictions.txt")
    model = load_model(FIXTURE)
    assert (model.kind, model.task, model.classes) == ("fm", "binary", ("no", "yes"))
    np.testing.assert_allclose(model.predict(ROWS), expected, rtol=1e-5)
    np.testing.assert_allclose(model.probabilities(ROWS), np.c_[1 - expected, expected], atol=1e-6)
    model.save(tmp_path)
    np.testing.assert_array_equal(load_model(tmp_path).predict(ROWS), model.predict(ROWS))


def test_a_newer_model_is_refused(folder):
    settings = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(settings | {"version": 3}))
    with pytest.raises(InvalidArgumentError, match="version 3"):
        load_model(folder)


@pytest.mark.parametrize("name", ["model.json", "model.safetensors"])
@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:-1] + b"\x01"], ids=["cut", "changed"]
)
def test_a_damaged_model_is_refused(folder, name, damage):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(DataLostError, match="damaged"):
        load_model(folder)


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(InvalidArgumentError, match="no model in"):
        load_model(tmp_path)


def test_a_failed_save_spares_the_earlier_model(folder, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr(Path, "write_text", fail)
    with pytest.raises(InvalidArgumentError, match="No space"):
        load_model(folder).save(folder)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_a_version_2_model_predicts_as_it_did_and_keeps_its_state(tmp_path):
    model, rows = load_model(SECOND), SECOND / "rows.csv"
    np.testing.assert_allclose(model.predict(rows), np.loadtxt(SECOND / "predictions.txt"), rtol=1e-5)
    model.save(tmp_path)
    assert (tmp_path / "state.safetensors").read_bytes() == (SECOND / "state.safetensors").read_bytes()
    assert load_model(tmp_path).recommend("ann") == model.recommend("ann")


def test_the_state_may_be_left_behind_but_not_damaged(tmp_path):
    state = Path(shutil.copytree(SECOND, tmp_path / "model"), "state.safetensors")
    state.write_bytes(state.read_bytes()[:-1] + b"\x01")
    with pytest.raises(DataLostError, match=r"state\.safetensors"):
        load_model(state.parent)
    state.unlink()
    assert load_model(state.parent).recommend("ann") == load_model(SECOND).recommend("ann")


def test_a_url_is_never_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = load_model(SECOND)
    model.save("memory://bucket/model")
    assert load_model("memory://bucket/model").recommend("ann") == model.recommend("ann")
    for location in ("nowhere://bucket/model", Path("s3://bucket/model")):
        with pytest.raises(InvalidArgumentError, match="bucket/model"):
            model.save(location)
    assert not list(tmp_path.iterdir())
