"""The checkpoint that `psrpc train -` saves is also a model, which later releases must open."""

from pathlib import Path

import numpy as np

import psrpc

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_a_stream_s_checkpoint_gives_the_predictions_that_it_gave():
    found = psrpc.load_model(FIXTURES / "checkpoint-2-model").predict(FIXTURES / "model-1/rows.csv")
    np.testing.assert_allclose(found, np.loadtxt(FIXTURES / "checkpoint-2-model/predictions.txt"), rtol=1e-5)
