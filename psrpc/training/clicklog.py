"""A generated click log whose true click probabilities are known, for the demo."""

from pathlib import Path

import numpy as np

# Each column's number of values, and the spread of their effects on the logit.
_COLUMNS = {
    "site": (2000, 0.7),
    "ad": (5000, 0.7),
    "user": (20000, 0.4),
    "city": (500, 0.3),
    "hour": (24, 0.3),
    "device": (8, 0.4),
}
_BASE_LOGIT = -2.0


def write_click_log(train: Path, test: Path, train_rows: int, test_rows: int, seed: int) -> float:
    """Write two CSV files. Returns the test file's log-loss under the true probabilities."""
    random = np.random.default_rng(seed)
    rows = train_rows + test_rows
    logits = np.full(rows, _BASE_LOGIT)
    cells = []
    for name, (size, spread) in _COLUMNS.items():
        # As in real logs, a few values are common and most are rare.
        popularity = 1 / np.arange(1, size + 1)
        values = random.choice(size, rows, p=popularity / popularity.sum())
        logits += random.normal(0, spread, size)[values]
        cells.append(np.array([f"{name}-{value}" for value in range(size)], object)[values].tolist())
    clicks = random.random(rows) < 1 / (1 + np.exp(-logits))
    lines = list(map(",".join, zip(np.where(clicks, "1", "0").tolist(), *cells, strict=True)))
    header = ",".join(["click", *_COLUMNS])
    train.write_text("\n".join([header, *lines[:train_rows], ""]))
    test.write_text("\n".join([header, *lines[train_rows:], ""]))
    return float((np.logaddexp(0, logits) - clicks * logits)[train_rows:].mean())
