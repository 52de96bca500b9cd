"""Checkpoints as files. Only `parts`, `merge` and `reader` import the store, so the scheduler can use the rest."""
