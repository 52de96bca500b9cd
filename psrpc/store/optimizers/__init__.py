"""The optimizers as kernels: the built-in ones in `steps.py`, and plugins in `custom.py`."""
