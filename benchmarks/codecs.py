"""What each codec saves, and what it costs a model. This runs as one job."""

import numpy as np

import psrpc
from psrpc.codecs import RowCodec

CODECS = (None, "fp16", "bf16", "int8", "topk:0.25", "topk:0.1")
FEATURES, CLASSES, ACTIVE, BATCH_ROWS, STEPS, TEST_ROWS = 2000, 32, 20, 256, 400, 20_000


def _examples(truth: np.ndarray, rows: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    keys = rng.integers(0, FEATURES, (rows, ACTIVE))
    return keys, (truth[keys].sum(axis=1) + rng.gumbel(size=(rows, CLASSES))).argmax(axis=1)


def _probabilities(table: psrpc.Table, keys: np.ndarray) -> np.ndarray:
    logits = table.pull(keys.ravel()).reshape(*keys.shape, CLASSES).sum(axis=1)
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))
    return odds / odds.sum(axis=1, keepdims=True)


def measure(shrink: int) -> dict[str, dict[str, float]]:
    """Train one softmax model on the same generated examples under each codec."""
    results = {}
    with psrpc.LocalCluster(servers=1) as cluster, psrpc.connect(cluster.address) as ps:
        for index, codec in enumerate(CODECS):
            rng = np.random.default_rng(0)
            truth = rng.normal(0, 0.7, (FEATURES, CLASSES))
            table = ps.table(f"codec-{index}", CLASSES, optimizer=psrpc.optim.Adagrad(lr=0.1), codec=codec)
            for _ in range(max(STEPS // shrink, 1)):
                keys, labels = _examples(truth, BATCH_ROWS, rng)
                errors = _probabilities(table, keys) - np.eye(CLASSES)[labels]
                table.push(keys.ravel(), np.repeat(errors, ACTIVE, axis=0))
            keys, labels = _examples(truth, TEST_ROWS, rng)
            predicted = _probabilities(table, keys)
            results[codec or "none"] = {
                "row_bytes": 8 + (RowCodec(codec, CLASSES, "float32").width if codec else 4 * CLASSES),
                "logloss": float(-np.log(predicted[np.arange(TEST_ROWS), labels]).mean()),
                "accuracy": float((predicted.argmax(axis=1) == labels).mean()),
            }
    return results
