"""The optimizers as kernels. Start at `steps.py`, which `update.py` runs. `custom.py` runs plugins."""
