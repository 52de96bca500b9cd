"""When to stop training."""

from collections.abc import Sequence

MOST_EPOCHS = 50
# Of the loss of a constant guess.
_WORTHWHILE_GAIN = 5e-4


def best_epoch(losses: Sequence[float]) -> int:
    """Counted from 1."""
    return losses.index(min(losses)) + 1


def should_stop(losses: Sequence[float], baseline: float, rows: int) -> bool:
    """Whether the validation losses have stopped falling. Small data is noisy, and cheap to wait for."""
    patience = 3 if rows < 200_000 else 1
    if len(losses) <= patience:
        return False
    gain = min(losses[:-patience]) - min(losses[-patience:])
    return gain < patience * _WORTHWHILE_GAIN * baseline
