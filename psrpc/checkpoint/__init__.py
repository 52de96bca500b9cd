"""Checkpoints as files. Only `parts` and `reader` import the store, so the scheduler can use the rest."""
